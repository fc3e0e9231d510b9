// out[entry] = dot(left[matrix, row], right[matrix, column]): the gradient of a product for its stored values.

#include "numbers.cuh"

// Every field has 8 bytes, in the order in which cuda.py packs them.
struct Problem {
  Strided2<Index> indices;
  Dense left, right;
  Scalar* out;
  i64 batch, rows, depth, vectors, nnz;
  i64 lane_bits;  // 2^lane_bits neighbouring threads, at most a warp, share an entry
};

extern "C" __global__ void sampled(const Problem p) {
  const int lanes = 1 << p.lane_bits, lane = threadIdx.x & (lanes - 1);
  const i64 entry = (blockIdx.x * i64(blockDim.x) + threadIdx.x) >> p.lane_bits;
  Sum sum = 0;
  bool valid = true;
  if (entry < p.nnz) {
    const i64 matrix = p.indices(0, entry), row = p.indices(1, entry), column = p.indices(2, entry);
    valid = in_range(matrix, p.batch) && in_range(row, p.rows) && in_range(column, p.depth);
#pragma unroll 4
    for (i64 vector = lane; vector < (valid ? p.vectors : 0); vector += lanes) {
      const Vector left = p.left(matrix, row, vector), right = p.right(matrix, column, vector);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sum += Sum(left.at[i]) * Sum(right.at[i]);
    }
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (entry < p.nnz && lane == 0) p.out[entry] = Scalar(sum);
  assert(valid && "impl.bmm: an index is out of range");
}
