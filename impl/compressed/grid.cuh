// What the conversion kernels share. They move bytes and never compute with them, so one source serves every dtype.
//
// The launcher defines BATCH_DIMENSIONS, and MAGNITUDE: the bits of any 8 bytes of elements that make one non-zero.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

constexpr int THREADS = 256;

// Every field of these structs and of the kernels' own has 8 bytes, in the order in which plan.py lists them.
// All strides are in bytes.

// Matrices of lines of slots. Lines are numbered through the whole batch.
struct Grid {
  u64 lines, slots;
  i64 line_stride, slot_stride;
  u64 batch_sizes[BATCH_DIMENSIONS];  // innermost first
  i64 batch_strides[BATCH_DIMENSIONS];

  __device__ i64 line_offset(u64 line) const {
    i64 offset = line % lines * line_stride;
    u64 matrix = line / lines;
#pragma unroll
    for (int d = 0; d < BATCH_DIMENSIONS - 1; ++d) {
      offset += matrix % batch_sizes[d] * batch_strides[d];
      matrix /= batch_sizes[d];
    }
    return offset + matrix * batch_strides[BATCH_DIMENSIONS - 1];
  }
};

// What a slot holds: `rows` runs of `units` loads each.
struct Block {
  u64 rows, units;
  i64 row_stride, unit_stride;
};

template <int Size>
struct alignas(Size) Bytes {
  unsigned words[Size / 4];
};
template <>
struct Bytes<2> {
  unsigned short words[1];
};
template <>
struct Bytes<1> {
  unsigned char words[1];
};

template <int Size>
__device__ Bytes<Size> load(const char* address) {
  return *reinterpret_cast<const Bytes<Size>*>(address);
}

// Whether any element among `count` bytes, from `first` on, differs from zero. Both are known at compile time.
template <int Size>
__device__ bool any_nonzero(const Bytes<Size>& bytes, int first = 0, int count = Size) {
  const unsigned chosen = count >= 4 ? ~0u : ((1u << 8 * count) - 1) << first % 4 * 8;
  unsigned found = 0;
#pragma unroll
  for (int w = first / 4; w <= (first + count - 1) / 4; ++w) {
    found |= bytes.words[w] & chosen & unsigned(u64(MAGNITUDE) >> w % 2 * 32);
  }
  return found;
}
