"""Measuring real models against plain streaming and against other systems."""
