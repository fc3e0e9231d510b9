// Where things lie in a tile of the packed form that tiles.py describes. Both CUDA and C++ include this.
// Defined by the launcher: ITEMSIZE, the bytes of a value.
#pragma once

// A *run* is 8 columns of a row: two groups, which keep 4 values, and one byte of metadata.
constexpr int TILE_ROWS = 64, TILE_COLUMNS = ITEMSIZE == 1 ? 128 : 64;
constexpr int ROW_RUNS = TILE_COLUMNS / 8, TILE_RUNS = TILE_ROWS * ROW_RUNS, BLOCK_RUNS = ROW_RUNS / 4;

// The place of a run's values among those of its tile, counted in runs.
constexpr unsigned values_index(unsigned row, unsigned run) {
  const unsigned strip = row / 16, pair = row % 16 / 2, parity = row % 2, block = run / BLOCK_RUNS;
  return (((strip * 2 + parity) * 4 + block) * 8 + pair) * BLOCK_RUNS + run % BLOCK_RUNS;
}

constexpr unsigned metadata_index(unsigned row, unsigned run) {
  const unsigned parity = row % 2, step = run / BLOCK_RUNS / 2, half = run / BLOCK_RUNS % 2;
  const unsigned within_pair = ITEMSIZE == 1 ? (half * 2 + parity) * 2 + step : (step * 2 + half) * 2 + parity;
  return (row / 2 * 8 + within_pair) * BLOCK_RUNS + run % BLOCK_RUNS;
}

// Values are only moved, so their bits will do.
#if ITEMSIZE == 1
using Bits = unsigned char;
#elif ITEMSIZE == 2
using Bits = unsigned short;
#elif ITEMSIZE == 4
using Bits = unsigned;
#else
using Bits = unsigned long long;
#endif
