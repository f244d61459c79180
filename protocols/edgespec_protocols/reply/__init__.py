"""How a model marks up its reply, and reading a reply by that as it streams."""
