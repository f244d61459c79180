"""The CUDA path: Triton kernels that serve all sequences at once, and graphs that replay them."""
