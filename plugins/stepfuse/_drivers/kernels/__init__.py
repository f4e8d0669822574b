"""Lowers rules to kernels that update many tensors in one launch."""
