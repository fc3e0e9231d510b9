// Asserts that the indices are valid. The other kernels only keep a bad one within bounds: an `assert` is a function
// call, and the assembler lets no two `wgmma` overlap in a kernel that has one.
//
// It must be launched right after one of them. It then runs beside that one's end, and earlier kernels are done.
#include "../../cuda/overlap.cuh"
#include "pattern.cuh"

extern "C" __global__ void blocks_check(const Pattern pattern) {
  let_next_kernel_start();
  i64 index = blockIdx.x * i64(blockDim.x) + threadIdx.x;
  const i64 at = split_off(index, max(pattern.block_rows + 1, pattern.nnz)), matrix = index;
  if (matrix < pattern.batch && at <= pattern.block_rows) {
    const i64 start = pattern.crow(matrix, at);
    const bool rises = at == 0 ? start == 0 : start >= pattern.crow(matrix, at - 1);
    const bool valid = rises && (at < pattern.block_rows || start == pattern.nnz);
    assert(valid && "impl.bmm: crow_indices are out of range: they must rise from 0 to nnz");
  }
  if (matrix < pattern.batch && at < pattern.nnz)
    assert(in_range(pattern.col(matrix, at), pattern.block_columns) && "impl.bmm: a column index is out of range");
  await_earlier_kernels();  // the next kernel waits for this one alone
}
