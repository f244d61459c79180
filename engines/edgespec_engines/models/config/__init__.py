"""Reading a model's config.json: what it asks for, and which engines can give that."""

DELTA_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
"""Those with Gated DeltaNet, whose configs are spelled alike."""
