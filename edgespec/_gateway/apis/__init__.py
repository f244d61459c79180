"""One adapter for each API: its routes, its requests and its responses."""
