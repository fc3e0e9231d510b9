// What the kernels on tensor cores share, on any GPU.
#ifndef WARP_CUH  // NVRTC takes each spelling of a path for another file, so `#pragma once` would not do
#define WARP_CUH

__device__ constexpr int ceil_div(int count, int size) { return count / size + (count % size != 0); }

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A thread's share of 16 rows by 8 columns of a tensor core's result.
template <class Sum>
struct alignas(16) FragmentOf {
  Sum sums[4];

  __device__ void operator+=(const FragmentOf& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += other.sums[i];
  }
};
#endif
