"""The sources of drafts that need a model or its vocabulary. Either side can run them."""
