// The sampled product for any dtype, block size and strides. LANES neighbouring threads share out the sums of a tile.
#include "sampled.cuh"

constexpr int LANES = 8;

extern "C" __global__ void blocks_sampled(const Sampled p) {
  const Tile tile = p.tile((blockIdx.x * i64(blockDim.x) + threadIdx.x) / LANES);
  Sum sums[HEIGHT][BREADTH] = {};
  for (i64 vector = threadIdx.x % LANES; vector < (tile.rows ? p.vectors : 0); vector += LANES) {
    Vector left[HEIGHT], right[BREADTH];  // rows past the end of the block repeat its last, and are not stored
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i) left[i] = p.left(tile.matrix, tile.left_row + min(i, tile.rows - 1), vector);
#pragma unroll
    for (int j = 0; j < BREADTH; ++j)
      right[j] = p.right(tile.matrix, tile.right_row + min(j, tile.columns - 1), vector);
#pragma unroll
    for (int at = 0; at < HEIGHT * BREADTH * WIDTH; ++at) {
      const int i = at % HEIGHT, j = at / HEIGHT % BREADTH, term = at / (HEIGHT * BREADTH);
      sums[i][j] += Sum(left[i].at[term]) * Sum(right[j].at[term]);
    }
  }
#pragma unroll
  for (int at = 0; at < HEIGHT * BREADTH; ++at) {
    const int i = at / BREADTH, j = at % BREADTH;
    Sum sum = sums[i][j];
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (at % LANES == threadIdx.x % LANES && i < tile.rows && j < tile.columns)
      tile.out[i * p.pattern.width + j] = Scalar(sum);
  }
}
