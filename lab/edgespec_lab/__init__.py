"""Measuring edgespec against its baselines."""
