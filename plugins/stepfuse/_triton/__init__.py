"""The Triton driver: writes kernels from the rules, and knows no algorithm."""
