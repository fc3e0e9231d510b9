// out = sparse @ dense for halves on `mma` (sm_80 and later). A warp computes HEIGHT rows of a block row by 64 columns.
//
// Operands go straight to registers. Neighbouring warps take the same columns, so they share `dense` in L1.
// Where that gives too few warps, each block is a TEAM that shares out one list.
// The sides of a block are multiples of 16, and all rows are contiguous and aligned to 16 bytes.
#include "halves.cuh"
#include "product.cuh"

constexpr int STRIPS = HEIGHT / 16;

// The halves of this number in two vectors, side by side.
__device__ inline unsigned interleave(const uint4& first, const uint4& second, int number) {
  return __byte_perm((&first.x)[number / 2], (&second.x)[number / 2], number % 2 ? 0x7632 : 0x5410);
}

// Leaves the team's totals with its first member.
__device__ inline void add_up(Fragment (&fragments)[STRIPS][8], int member) {
#if TEAM > 1
  __shared__ Fragment partials[TEAM - 1][STRIPS * 8][32];
#pragma unroll
  for (int i = 0; i < STRIPS * 8; ++i)
    if (member > 0) partials[member - 1][i][threadIdx.x % 32] = fragments[i / 8][i % 8];
  __syncthreads();
  for (int other = 0; member == 0 && other < TEAM - 1; ++other) {
#pragma unroll
    for (int i = 0; i < STRIPS * 8; ++i) fragments[i / 8][i % 8] += partials[other][i][threadIdx.x];
  }
#endif
}

extern "C" __global__ void __launch_bounds__(128) blocks_product_mma(const Product p) {
  const Pattern& pattern = p.pattern;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  i64 index = (blockIdx.x * i64(blockDim.x) + threadIdx.x) / 32;
  const int member = split_off(index, TEAM);
  const i64 own_row = split_off(index, pattern.height / HEIGHT) * HEIGHT + g;
  const i64 block_row = split_off(index, pattern.block_rows);
  const i64 first_column = split_off(index, (p.columns + 63) / 64) * 64, matrix = index;
  if (matrix >= pattern.batch) return;

  // Column c of fragment j is column 8c + j of the 64, so that a thread loads and stores whole vectors.
  Fragment fragments[STRIPS][8] = {};
  const i64 row_stride = p.dense.strides[1], value_stride = p.value_strides[2];
  const Scalar* const dense = p.dense.data + matrix * p.dense.strides[0] + 4 * t * row_stride + first_column + 8 * g;
  const Span span = pattern.span(matrix, block_row);
  for (i64 position = span.begin + member; position < span.end; position += TEAM) {
    const Scalar* values = p.block(matrix, position) + own_row * value_stride + 4 * t;
    const Scalar* terms = dense + pattern.column(matrix, position) * pattern.width * row_stride;
#pragma unroll 2
    for (int left = pattern.width; left > 0; left -= 16, values += 16, terms += 16 * row_stride) {
      uint4 rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i] = load_if(first_column + 8 * g < p.columns, terms + i * row_stride);
      uint2 a[2 * STRIPS];
#pragma unroll
      for (int i = 0; i < 2 * STRIPS; ++i) a[i] = __ldg(reinterpret_cast<const uint2*>(values + 8 * i * value_stride));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const uint2 b{interleave(rows[0], rows[1], j), interleave(rows[2], rows[3], j)};
#pragma unroll
        for (int i = 0; i < STRIPS; ++i) multiply_add(fragments[i][j], a[2 * i], a[2 * i + 1], b);
      }
    }
  }
  add_up(fragments, member);
  if (member > 0) return;

#pragma unroll
  for (int i = 0; i < 4 * STRIPS; ++i) {
    const Fragment* const strip = fragments[i / 4];
    const auto pair = [&](int j) { return rounded_pair(strip[j].sums[i % 4], strip[j + 1].sums[i % 4]); };
    const i64 column = first_column + 8 * (2 * t + i % 2);
    Scalar* const place = p.out_row(matrix, block_row, own_row + i / 2 * 8) + column;
    if (column < p.columns) *reinterpret_cast<uint4*>(place) = {pair(0), pair(2), pair(4), pair(6)};
  }
}
