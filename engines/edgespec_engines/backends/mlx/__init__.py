"""The MLX engine, for Apple silicon."""
