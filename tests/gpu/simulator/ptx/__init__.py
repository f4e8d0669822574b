"""An emulator for the PTX that Triton makes of our kernels. A register is an array of threads."""
