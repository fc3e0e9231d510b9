// The `wgmma.sp` instruction. Defined by the launcher: ROWS.
#pragma once
#include "../../cuda/hopper.cuh"
#include "common.cuh"

// One instruction takes a *span* of the rows of x. A promoted sum needs registers beside its totals, and the largest
// patch leaves too few for all its rows. Its weight then goes to registers too, so that it is read once for all spans.
#if PROMOTES && ROWS > 192
#define SPAN 64
#define WEIGHT_OPERANDS "{%35, %36, %37, %38}, %0"  // what follows the 32 accumulators, and x
#define WEIGHT_INPUTS(step) "r"(values[step][0]), "r"(values[step][1]), "r"(values[step][2]), "r"(values[step][3])
#else
#define SPAN ROWS
#define WEIGHT_OPERANDS "%2, %0"
#define WEIGHT_INPUTS(step)
#endif

#if DTYPE == FLOAT16
#define DEPTH_AND_TYPES "k32.f32.f16.f16"
#define OPTIONS ", 1, 1, 0, 0"  // neither operand negated or transposed
#elif DTYPE == BFLOAT16
#define DEPTH_AND_TYPES "k32.f32.bf16.bf16"
#define OPTIONS ", 1, 1, 0, 0"
#elif DTYPE == FLOAT8
#define DEPTH_AND_TYPES "k64.f32.e4m3.e4m3"
#define OPTIONS ", 1, 1"
#else
#define DEPTH_AND_TYPES "k64.s32.s8.s8"
#define OPTIONS ""
#endif

#define WGMMA(selector, accumulates)                                                                      \
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" TEXT(SPAN) DEPTH_AND_TYPES " {" JOIN(NAMES_, SPAN) \
               "}, " WEIGHT_OPERANDS ", %1, " #selector ", " #accumulates OPTIONS ";"                     \
               : "+l"(x), "+r"(metadata), "+l"(weight), JOIN(SUMS_, SPAN)                                 \
               : WEIGHT_INPUTS(step)                                                                      \
               : "memory")

// One tile of a panel, as a thread hands it to the tensor cores.
struct Weight {
  Metadata positions;
  unsigned long long descriptor;  // of the values in shared memory
  unsigned values[2][4];          // for each step, if there are several spans

  // Starts one step: 64 features by SPAN rows of x, for a warpgroup. It adds to `d`, or else overwrites it.
  __device__ void start_step(int step, Fragment (&d)[SPAN / 8], unsigned long long x, bool accumulates = true) const {
    unsigned long long weight = advanced(descriptor, step * STEP_VALUE_BYTES);
    unsigned metadata = positions.word(step);
    x = advanced(x, step * TILE_DEPTH_BYTES / 2);
    if constexpr (HAS_BYTE_OPERANDS) {
      if (accumulates) WGMMA(0, 1);
      else WGMMA(0, 0);
    } else {  // only float8 is promoted, so halves always add
      if (Metadata::selector(step) == 0) WGMMA(0, 1);
      else WGMMA(1, 1);
    }
  }
};
