// The sampled product for halves on `mma` (sm_80 and later). A warp computes a tile, straight from global memory.
// Tiles divide the blocks, and all rows are contiguous and aligned to 16 bytes.
#include "halves.cuh"
#include "sampled.cuh"

extern "C" __global__ void __launch_bounds__(128) blocks_sampled_mma(const Sampled p) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const Tile tile = p.tile((blockIdx.x * i64(blockDim.x) + threadIdx.x) / 32);
  if (!tile.rows) return;

  const i64 left_stride = p.left.strides[1], right_stride = p.right.strides[1];
  const Scalar* left = p.left.data + tile.matrix * p.left.strides[0] + (tile.left_row + g) * left_stride + 8 * t;
  const Scalar* right = p.right.data + tile.matrix * p.right.strides[0] + (tile.right_row + g) * right_stride + 8 * t;
  Fragment fragments[HEIGHT / 16][BREADTH / 8] = {};
#pragma unroll 2
  for (i64 vectors_left = p.vectors; vectors_left > 0; vectors_left -= 4, left += 32, right += 32) {
    uint4 a[HEIGHT / 8], b[BREADTH / 8];
#pragma unroll
    for (int i = 0; i < HEIGHT / 8; ++i) a[i] = load_if(t < vectors_left, left + 8 * i * left_stride);
#pragma unroll
    for (int j = 0; j < BREADTH / 8; ++j) b[j] = load_if(t < vectors_left, right + 8 * j * right_stride);
#pragma unroll
    for (int at = 0; at < HEIGHT / 16 * BREADTH / 8; ++at) {
      const int i = at / (BREADTH / 8), j = at % (BREADTH / 8);
      const uint4 upper = a[2 * i], lower = a[2 * i + 1];
      multiply_add(fragments[i][j], {upper.x, upper.y}, {lower.x, lower.y}, {b[j].x, b[j].y});
      multiply_add(fragments[i][j], {upper.z, upper.w}, {lower.z, lower.w}, {b[j].z, b[j].w});
    }
  }

#pragma unroll
  for (int at = 0; at < HEIGHT / 8 * BREADTH / 8; ++at) {
    const int octet = at / (BREADTH / 8), j = at % (BREADTH / 8);
    const float* const sums = fragments[octet / 2][j].sums + octet % 2 * 2;
    Scalar* const place = tile.out + (8 * octet + g) * p.pattern.width + 8 * j + 2 * t;
    *reinterpret_cast<unsigned*>(place) = rounded_pair(sums[0], sums[1]);
  }
}
