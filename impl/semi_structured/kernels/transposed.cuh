// One tile of y = x W, the input's gradient, for halves. The transpose of a 2:4 matrix is not 2:4, so each thread
// expands its share of the tile into registers, from which the dense `wgmma` takes it. No dense weight is written.
#pragma once
#include "steps.cuh"

#if TRANSPOSED
static_assert(!HAS_BYTE_OPERANDS, "the formulas here are those of the tiles of halves");

// All ones in each half of the word where that half of `codes` is `wanted`.
__device__ inline unsigned where_equal(unsigned codes, unsigned wanted) {
  unsigned mask;
  asm("set.eq.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(codes), "r"(wanted * 0x10001));
  return mask;
}

// The thread's two columns in a pair of the tile's rows. Each word has one column: the even row, then the odd one.
// A warp takes a block of 16 columns, and the thread the columns 2g and 2g + 1 of it, as the epilogue expects.
__device__ inline unsigned long long expand_rows(const char* values, const Metadata* metadata, int strip, int pair) {
  const unsigned block = threadIdx.x / 32 % 4, group = threadIdx.x % 32 / 8, column = threadIdx.x / 4 % 2 * 2;
  const unsigned* const kept = reinterpret_cast<const unsigned*>(values) + strip * 256 + block * 32 + pair * 4 + group;
  const unsigned even_row = kept[0], odd_row = kept[128];
  const unsigned firsts = __byte_perm(even_row, odd_row, 0x5410), seconds = __byte_perm(even_row, odd_row, 0x7632);
  const unsigned codes = metadata[(strip * 8 + pair) * 4 + block].words[0] >> 4 * group;
  const auto dense = [&](unsigned place) {
    return firsts & where_equal(codes & 0x30003, place) | seconds & where_equal(codes & 0xc000c, place << 2);
  };
  unsigned long long both;
  asm volatile("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(dense(column)), "r"(dense(column + 1)));
  return both;
}

#if DTYPE == FLOAT16
#define DENSE_DEPTH_AND_TYPES "k16.f32.f16.f16"
#else
#define DENSE_DEPTH_AND_TYPES "k16.f32.bf16.bf16"
#endif

// Each strip of the tile is one instruction: 64 features by ROWS rows, and 16 deep.
__device__ inline void start_transposed_tile(Fragment (&d)[ROWS / 8], const char* values, const Metadata* metadata,
                                             unsigned long long rows) {
  unsigned long long weights[4][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) weights[i / 2][i % 2] = expand_rows(values, metadata, i / 2, i % 2 * 4 + threadIdx.x % 4);
  begin_steps();
#pragma unroll
  for (int strip = 0; strip < 4; ++strip) {
    unsigned long long x = advanced(rows, strip * 32);
    asm volatile("{ .reg .b32 a<4>; mov.b64 {a0, a1}, %0; mov.b64 {a2, a3}, %1; "
                 "wgmma.mma_async.sync.aligned.m64n" TEXT(ROWS) DENSE_DEPTH_AND_TYPES
                 " {" JOIN(NAMES_, ROWS) "}, {a0, a1, a2, a3}, %2, 1, 1, 1, 0; }"
                 : "+l"(weights[strip][0]), "+l"(weights[strip][1]), "+l"(x), JOIN(SUMS_, ROWS)::"memory");
  }
}
#endif
