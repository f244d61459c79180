"""Exact trees over layers that have a state in place of keys and values."""
