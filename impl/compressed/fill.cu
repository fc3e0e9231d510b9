// Writes the indices and values. Each warp lists the kept slots of its 32 words, and then copies them with
// neighbouring threads writing neighbouring memory, however the kept slots are spread.
//
// The launcher defines UNIT, the bytes in one copy, and BLOCKED: whether a slot may hold several units. Then the
// thread blocks along y make the same lists and share out the copying.

#include "pattern.cuh"

constexpr int COPIES_AT_ONCE = 4;

struct Tensors {
  const char* source;  // of the pattern
  const char* dense;
  const i64* offsets;
  i64* compressed;
  i64* plain;
  Bytes<UNIT>* values;
  i64 nnz, all_nnz;
};

struct Problem {
  Pattern pattern;
  Grid dense;
  Block block;
};

// The kept slots of one warp's words in one tile.
struct List {
  unsigned short slots[32 * 32];  // 32 * the owner's lane + the bit
  i64 origins[32];                // for each owner, where its word starts in the dense tensor
  i64 shifts[32];                 // for each owner, what turns a place in this list into a place in the result
};

__device__ unsigned inclusive_sum(unsigned value, unsigned lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned before = __shfl_up_sync(~0u, value, distance);
    if (lane >= distance) value += before;
  }
  return value;
}

__device__ void copy_out(const Tensors& t, const Problem& p, const List& list, unsigned length, u64 tile_slot) {
  const unsigned lane = threadIdx.x % 32, tile_mask = (32 << p.pattern.word_bits) - 1;
  const u64 units = BLOCKED ? p.block.rows * p.block.units : 1, items = length * units;
  const unsigned share = BLOCKED ? blockIdx.y : 0, shares = BLOCKED ? gridDim.y : 1;

  for (u64 first = share * 32 * COPIES_AT_ONCE + lane; first < items; first += shares * 32 * COPIES_AT_ONCE) {
    Bytes<UNIT> loaded[COPIES_AT_ONCE];
    i64 targets[COPIES_AT_ONCE];
#pragma unroll
    for (int c = 0; c < COPIES_AT_ONCE; ++c) {
      targets[c] = -1;
      const u64 item = first + 32 * c;
      if (item >= items) continue;
      const unsigned place = item / units, slot = list.slots[place];
      const i64 entry = list.shifts[slot / 32] + place;
      if (entry >= t.all_nnz) continue;  // only if another stream changed the input after it was counted
      const u64 unit = item % units;
      i64 origin = list.origins[slot / 32] + slot % 32 * p.dense.slot_stride;
      if (BLOCKED) origin += unit / p.block.units * p.block.row_stride + unit % p.block.units * p.block.unit_stride;
      loaded[c] = load<UNIT>(t.dense + origin);
      targets[c] = entry * units + unit;
      if (unit == 0) t.plain[entry] = tile_slot + (slot & tile_mask);
    }
#pragma unroll
    for (int c = 0; c < COPIES_AT_ONCE; ++c) {
      if (targets[c] >= 0) t.values[targets[c]] = loaded[c];
    }
  }
}

__device__ void write_compressed(const Tensors& t, u64 lines, u64 line, i64 offset) {
  const u64 matrix = line / lines;
  t.compressed[line + matrix] = offset - matrix * t.nnz;
  if (line % lines == lines - 1) t.compressed[line + matrix + 1] = t.nnz;
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) fill(const Tensors t, const Problem p) {
  __shared__ List lists[THREADS / 32];
  List& list = lists[threadIdx.x / 32];
  const unsigned lane = threadIdx.x % 32;
  const Tiles tiles(p.pattern, gridDim.x - 1 - blockIdx.x);  // backwards: what was counted last is still in cache
  const Place owned = tiles.owned, read = tiles.read;

  const bool worth_reading = tiles.exists(read) && t.offsets[tiles.rank(read)] < t.offsets[tiles.rank(read) + 1];
  const char* line = t.source + p.pattern.grid.line_offset(read.line);
  const i64 origin = p.dense.line_offset(owned.line);
  i64 next_entry = tiles.exists(owned) ? t.offsets[tiles.rank(owned)] : 0;
  if (tiles.exists(owned) && owned.word == 0 && tiles.segment == 0 && blockIdx.y == 0) {
    write_compressed(t, p.dense.lines, owned.line, next_entry);
  }

  for (u64 slot = tiles.first_slot; slot < tiles.end_slot; slot += 32 * tiles.words) {
    unsigned word = tiles.hand_over(worth_reading ? tiles.read_word(line, slot) : 0);
    const unsigned end = inclusive_sum(__popc(word), lane), begin = end - __popc(word);
    const unsigned line_begin = __shfl_sync(~0u, begin, lane & ~(tiles.words - 1));
    const unsigned line_end = __shfl_sync(~0u, end, lane | (tiles.words - 1));
    const unsigned length = __shfl_sync(~0u, end, 31);

    list.origins[lane] = origin + (slot + 32 * owned.word) * p.dense.slot_stride;
    list.shifts[lane] = next_entry - line_begin;
    next_entry += line_end - line_begin;
    for (unsigned place = begin; word; word &= word - 1) list.slots[place++] = 32 * lane + __ffs(word) - 1;
    __syncwarp();
    copy_out(t, p, list, length, slot);
    __syncwarp();
  }
}
