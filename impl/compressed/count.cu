// Counts the kept slots in each segment of each line. A leading zero makes the running sum of `counts` their offsets.

#include "pattern.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) count(const char* source, i64* counts, const Pattern pattern) {
  const Tiles tiles(pattern, blockIdx.x);
  i64 kept = 0;
  if (tiles.exists(tiles.read)) {
    const char* line = source + pattern.grid.line_offset(tiles.read.line);
    for (u64 slot = tiles.first_slot; slot < tiles.end_slot; slot += 32 * tiles.words) {
      kept += __popc(tiles.read_word(line, slot));
    }
  }
  kept = tiles.hand_over(kept);
  for (int distance = tiles.words / 2; distance > 0; distance /= 2) kept += __shfl_xor_sync(~0u, kept, distance);
  if (tiles.owned.word == 0 && tiles.exists(tiles.owned)) counts[1 + tiles.rank(tiles.owned)] = kept;
  if (blockIdx.x == 0 && threadIdx.x == 0) counts[0] = 0;
}
