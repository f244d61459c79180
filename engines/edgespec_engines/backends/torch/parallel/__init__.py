"""Tensor parallelism: one model in several processes, its *ranks*. See docs/parallel.md.

transformers splits the weights, and torch.distributed carries what the ranks exchange. Rank 0, the
*leader*, is the daemon. The *followers* repeat each call that it makes to its engine.
"""
