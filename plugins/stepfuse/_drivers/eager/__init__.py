"""Runs rules as torch operations on stacked tensors."""
