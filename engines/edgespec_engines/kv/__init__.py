"""The paged KV cache that the cpu and torch engines share."""
