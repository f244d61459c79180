"""Splitting a reply, as it streams, into reasoning, text and tool calls."""
