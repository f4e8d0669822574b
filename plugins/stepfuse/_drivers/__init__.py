"""The ways to run a rule on many tensors. They know no algorithm."""
