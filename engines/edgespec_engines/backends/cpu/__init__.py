"""The engine of our own for CPUs. Its kernel is compiled on the machine that runs it."""
