// Writes a byte for each block of the input: whether it is kept. This is the only full read of a blocked input.
//
// The launcher orders `grid` and `block` so that neighbouring threads read neighbouring memory, and defines UNIT,
// the bytes in one load.

#include "grid.cuh"

constexpr int ROWS_AT_ONCE = 8;

struct Problem {
  Grid grid;
  Block block;
  u64 blocks;
  u64 lane_bits;   // 2^lane_bits neighbours in x share the units of a block, and all of y shares its rows
  u64 transposed;  // whether the marks of a matrix are (slots, lines) of this grid
};

extern "C" __global__ void __launch_bounds__(THREADS) mark(const char* dense, bool* marks, const Problem p) {
  __shared__ bool kept[THREADS];
  const unsigned lanes = 1 << p.lane_bits, lane = threadIdx.x & (lanes - 1), local = threadIdx.x >> p.lane_bits;
  const u64 index = blockIdx.x * u64(blockDim.x >> p.lane_bits) + local;
  const u64 line = index / p.grid.slots, slot = index % p.grid.slots;
  const bool leader = lane == 0 && threadIdx.y == 0;
  if (leader) kept[local] = false;
  __syncthreads();

  if (index < p.blocks) {
    const char* corner = dense + p.grid.line_offset(line) + slot * p.grid.slot_stride;
    bool found = false;
    for (u64 unit = lane; unit < p.block.units && !found; unit += lanes) {
      const char* column = corner + unit * p.block.unit_stride;
      for (u64 first = threadIdx.y; first < p.block.rows && !found; first += ROWS_AT_ONCE * blockDim.y) {
        Bytes<UNIT> loaded[ROWS_AT_ONCE] = {};
#pragma unroll
        for (int r = 0; r < ROWS_AT_ONCE; ++r) {
          const u64 row = first + r * blockDim.y;
          if (row < p.block.rows) loaded[r] = load<UNIT>(column + row * p.block.row_stride);
        }
#pragma unroll
        for (int r = 0; r < ROWS_AT_ONCE; ++r) found |= any_nonzero(loaded[r]);
      }
    }
    if (found) kept[local] = true;
  }
  __syncthreads();

  if (leader && index < p.blocks) {
    const u64 within = line % p.grid.lines;
    marks[p.transposed ? (line - within) * p.grid.slots + slot * p.grid.lines + within : index] = kept[local];
  }
}
