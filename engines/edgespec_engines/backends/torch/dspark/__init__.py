"""The DSpark head (arXiv 2607.05147), which reads the target's hidden states."""
