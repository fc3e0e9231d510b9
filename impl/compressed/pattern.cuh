// Reads a pattern, 32 slots to a word of bits. The pattern is the input itself, or the marks of its blocks.
//
// A thread block takes a few lines and one segment of their slots, and steps through it a tile at a time, one word for
// each thread. Threads *own* words in line order, so that a warp's kept slots come out in the order of the result.
// They *read* words in the order that suits memory.
//
// The launcher defines ELEMENT, the bytes in one element of the pattern, and ACROSS: whether neighbouring lines are
// closer in memory than neighbouring slots.
#pragma once

#include "grid.cuh"

struct Pattern {
  Grid grid;
  u64 all_lines;
  u64 word_bits;  // a tile is 2^word_bits words wide, at most 32
  u64 line_groups, segments, segment_slots;
};

// One word's place in each tile of a thread block.
struct Place {
  u64 line;
  unsigned word;
};

struct Tiles {
  const Pattern& pattern;
  unsigned words, lines;
  u64 segment, first_slot, end_slot;
  Place owned, read;

  __device__ Tiles(const Pattern& pattern, unsigned block) : pattern(pattern) {
    words = 1 << pattern.word_bits;
    lines = THREADS >> pattern.word_bits;
    const unsigned groups = pattern.line_groups, segments = pattern.segments;
    const u64 first_line = u64(ACROSS ? block % groups : block / segments) * lines;
    segment = ACROSS ? block / groups : block % segments;
    first_slot = segment * pattern.segment_slots;
    end_slot = min(first_slot + pattern.segment_slots, pattern.grid.slots);
    owned = {first_line + (threadIdx.x >> pattern.word_bits), threadIdx.x & (words - 1)};
    read = ACROSS ? Place{first_line + (threadIdx.x & (lines - 1)), threadIdx.x / lines} : owned;
  }

  __device__ bool exists(Place place) const { return place.line < pattern.all_lines; }

  // Where this segment of a line comes among all segments, in the order of the result.
  __device__ u64 rank(Place place) const { return place.line * pattern.segments + segment; }

  // Passes a value from the reader of each word to its owner. The whole block must call it.
  template <class T>
  __device__ T hand_over(T value) const {
    if (!ACROSS) return value;
    __shared__ T passed[THREADS];
    __syncthreads();
    passed[(threadIdx.x & (lines - 1)) * words + read.word] = value;
    __syncthreads();
    return passed[threadIdx.x];
  }

  // Which of the slots that this thread reads in the tile at `tile_slot` are kept. `line` points to its line.
  __device__ unsigned read_word(const char* line, u64 tile_slot) const {
    const u64 slot = tile_slot + 32 * read.word, slots = pattern.grid.slots;
    if (slot >= slots) return 0;
    const i64 stride = pattern.grid.slot_stride;
    const char* address = line + slot * stride;

    if (!ACROSS && stride == ELEMENT) {
      // Aligned 16-byte loads serve a misaligned word too, as long as they stay within its line.
      constexpr int PER_LOAD = 16 / ELEMENT;
      const unsigned early = reinterpret_cast<u64>(address) % 16 / ELEMENT;
      if (slot >= early && slot - early + 32 + (early ? PER_LOAD : 0) <= slots) {
        address -= early * ELEMENT;
        unsigned word = 0;
#pragma unroll
        for (int i = 0; i < 32 / PER_LOAD; ++i) word |= bits_of(load<16>(address + 16 * i)) << i * PER_LOAD;
        return early ? word >> early | bits_of(load<16>(address + 32 * ELEMENT)) << (32 - early) : word;
      }
    }

    const auto bit = [&](int i) { return unsigned(any_nonzero(load<ELEMENT>(address + i * stride))) << i; };
    unsigned word = 0;
    if (slot + 32 <= slots) {
#pragma unroll
      for (int i = 0; i < 32; ++i) word |= bit(i);
    } else {
#pragma unroll 8
      for (int i = 0; i < int(slots - slot); ++i) word |= bit(i);
    }
    return word;
  }

  static __device__ unsigned bits_of(const Bytes<16>& elements) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 16 / ELEMENT; ++i) bits |= unsigned(any_nonzero(elements, i * ELEMENT, ELEMENT)) << i;
    return bits;
  }
};
