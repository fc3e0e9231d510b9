"""The kernels for GPUs and for the CPU, the rule that chooses among them, and their launch."""
