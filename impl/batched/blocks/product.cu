// out = sparse @ dense for any dtype, block size and strides. A thread computes one vector of up to HEIGHT rows.
#include "product.cuh"

extern "C" __global__ void blocks_product(const Product p) {
  const Pattern& pattern = p.pattern;
  i64 index = blockIdx.x * i64(blockDim.x) + threadIdx.x;
  const i64 vector = split_off(index, p.columns / WIDTH);
  const i64 first_row = split_off(index, (pattern.height + HEIGHT - 1) / HEIGHT) * HEIGHT;
  const i64 block_row = split_off(index, pattern.block_rows), matrix = index;
  if (matrix >= pattern.batch) return;

  i64 row_offsets[HEIGHT];  // rows past the end of the block repeat its last, and are not stored
#pragma unroll
  for (int i = 0; i < HEIGHT; ++i) row_offsets[i] = min(first_row + i, pattern.height - 1) * p.value_strides[2];

  Sum sums[HEIGHT][WIDTH] = {};
  const Span span = pattern.span(matrix, block_row);
  for (i64 position = span.begin; position < span.end; ++position) {
    const Scalar* const block = p.block(matrix, position);
    const i64 first_term = pattern.column(matrix, position) * pattern.width;
#pragma unroll 4
    for (i64 term = 0; term < pattern.width; ++term) {
      const Vector dense = p.dense(matrix, first_term + term, vector);
#pragma unroll
      for (int i = 0; i < HEIGHT; ++i) {
        const Sum value = Sum(block[row_offsets[i] + term * p.value_strides[3]]);
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) sums[i][j] += value * Sum(dense.at[j]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < HEIGHT; ++i)
    if (first_row + i < pattern.height)
      reinterpret_cast<Vector*>(p.out_row(matrix, block_row, first_row + i))[vector] = rounded(sums[i]);
}
