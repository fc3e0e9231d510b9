// Expands some tiles of a packed weight into a contiguous dense matrix. A block takes one tile.
#include "tiles.h"

constexpr int THREAD_ROWS = 4, ROW_STEP = TILE_ROWS / THREAD_ROWS;

template <int COUNT>
struct alignas(COUNT * ITEMSIZE < 16 ? COUNT * ITEMSIZE : 16) Vector {
  Bits at[COUNT];
};

__device__ inline Vector<8> expand(const Vector<4>& kept, unsigned positions) {
  Vector<8> dense;
#pragma unroll
  for (int column = 0; column < 8; ++column) {
    const int group = column / 4, first = positions >> 4 * group & 3, second = positions >> 4 * group + 2 & 3;
    dense.at[column] = column % 4 == first ? kept.at[2 * group] : column % 4 == second ? kept.at[2 * group + 1] : 0;
  }
  return dense;
}

// `values` and `metadata` start at the first wanted tile. A panel has `depth` tiles, of which `width` are wanted.
extern "C" __global__ void __launch_bounds__(ROW_STEP* ROW_RUNS)
    sparse_unpack(const Vector<4>* __restrict__ values, const unsigned char* __restrict__ metadata,
                  Vector<8>* __restrict__ dense, int depth, int width) {
  const long long panel = blockIdx.x / width, tile = blockIdx.x % width, start = (panel * depth + tile) * TILE_RUNS;
  const unsigned first_row = threadIdx.x / ROW_RUNS, run = threadIdx.x % ROW_RUNS;
  Vector<4> kept[THREAD_ROWS];
  unsigned positions[THREAD_ROWS];
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    kept[i] = values[start + values_index(first_row + i * ROW_STEP, run)];
    positions[i] = metadata[start + metadata_index(first_row + i * ROW_STEP, run)];
  }
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    const long long row = panel * TILE_ROWS + first_row + i * ROW_STEP;
    dense[(row * width + tile) * ROW_RUNS + run] = expand(kept[i], positions[i]);
  }
}
