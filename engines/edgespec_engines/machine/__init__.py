"""What this machine has: cores, GPUs, installed libraries, and a cache on disk."""
