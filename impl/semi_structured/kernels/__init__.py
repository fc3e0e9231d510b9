"""The CUDA kernels, the rule that chooses among them, and their launch."""
