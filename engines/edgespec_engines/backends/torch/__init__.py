"""The torch engine: transformers' model definitions, with our own KV cache and attention."""
