"""Several ranks, on torch's own engines: DDP, ZeroRedundancyOptimizer and FSDP."""
