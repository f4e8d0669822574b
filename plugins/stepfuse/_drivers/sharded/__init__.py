"""Runs rules on each rank's rows of sharded tensors."""
