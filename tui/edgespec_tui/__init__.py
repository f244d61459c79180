"""The terminal: the `edgespec` command."""
