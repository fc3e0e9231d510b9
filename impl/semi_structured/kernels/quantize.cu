// Rounds each row of x to e4m3, with a scale that takes its largest magnitude to 448. A block takes one row.
// It gives the bits that `quantize_rows` of format.py gives. Defined by the launcher: SCALAR, the type of x.
#include "../../cuda/overlap.cuh"
#include "numbers.cuh"

constexpr float LARGEST_FLOAT8 = 448, SMALLEST_SCALE = 0x1p-126f;

struct alignas(4 * sizeof(SCALAR)) Group {
  SCALAR at[4];
};

// Magnitudes are compared as their bits, among which a NaN is the largest.
__device__ float largest_magnitude(const Group* row, int groups) {
  __shared__ unsigned of_warp[32];
  unsigned largest = 0;
#pragma unroll 4
  for (int index = threadIdx.x; index < groups; index += blockDim.x) {
    const Group group = row[index];
#pragma unroll
    for (int i = 0; i < 4; ++i) largest = max(largest, __float_as_uint(widen(group.at[i])) & 0x7fffffff);
  }
  largest = __reduce_max_sync(~0u, largest);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(~0u, of_warp[threadIdx.x % 32 % (blockDim.x / 32)]));
}

__device__ inline unsigned round_pair(float first, float second) {
  unsigned short both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(both) : "f"(first), "f"(second));
  return both;
}

// A row has `groups` groups of four columns, and `x_stride` counts those. `rounded` is contiguous.
extern "C" __global__ void __launch_bounds__(1024)
    sparse_quantize(const Group* x, long long x_stride, unsigned* rounded, float* scales, int groups) {
  x += blockIdx.x * x_stride, rounded += blockIdx.x * (long long)groups;
  await_earlier_kernels();
  let_next_kernel_start();
  const float exact = largest_magnitude(x, groups) * (1 / LARGEST_FLOAT8);
  const float scale = exact < SMALLEST_SCALE ? SMALLEST_SCALE : exact;  // keeps a NaN
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
#pragma unroll 4
  for (int index = threadIdx.x; index < groups; index += blockDim.x) {
    const Group group = x[index];
    const auto scaled = [&](int i) { return widen(group.at[i]) / scale; };
    rounded[index] = round_pair(scaled(0), scaled(1)) | round_pair(scaled(2), scaled(3)) << 16;
  }
}
