// Tells the host, in pinned memory, how many slots the first matrix keeps, and the first matrix that keeps another
// number (or 0) with its count. One block runs it.

using i64 = long long;

extern "C" __global__ void compare(const i64* offsets, i64 matrices, i64 segments_each, i64* verdict) {
  __shared__ i64 differing;
  const auto count = [&](i64 m) { return offsets[(m + 1) * segments_each] - offsets[m * segments_each]; };
  if (threadIdx.x == 0) differing = matrices;
  __syncthreads();

  const i64 first_count = count(0);
  i64 found = matrices;
#pragma unroll 4
  for (i64 matrix = threadIdx.x; matrix < matrices; matrix += blockDim.x) {
    if (count(matrix) != first_count) found = min(found, matrix);
  }
  if (found < matrices) atomicMin(&differing, found);
  __syncthreads();

  if (threadIdx.x == 0) {
    const i64 matrix = differing < matrices ? differing : 0;
    verdict[0] = first_count;
    verdict[1] = matrix;
    verdict[2] = count(matrix);
  }
}
