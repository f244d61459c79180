"""The heads' forward passes. Each is written once, for numpy, for torch, and for training."""
