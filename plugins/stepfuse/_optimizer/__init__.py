"""torch.optim's contract, and the step. It knows no algorithm and no host."""
