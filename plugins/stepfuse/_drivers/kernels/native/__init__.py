"""All that is particular to CPU kernels: their LLVM text, its compiler, and their threads."""
