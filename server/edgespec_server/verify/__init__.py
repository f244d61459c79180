"""The loop of passes, and what it decides: who runs, what is cached, which nodes are scored."""
