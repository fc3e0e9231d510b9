// Lets consecutive kernels of a stream overlap.
#pragma once

// On Hopper a kernel starts while the one before it in the stream drains. Until `await_earlier_kernels` it may only
// prefetch into L2, which stays right even if the earlier kernel is still writing those bytes.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void prefetch(const char* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}
