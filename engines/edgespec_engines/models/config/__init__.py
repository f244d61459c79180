"""Reading a model's config.json: what it asks for, and which engines can give that."""
