// Tensor cores on halves. Defined by the launcher: HALF, which is f16 or bf16.
#pragma once
#include "../../cuda/warp.cuh"

using Fragment = FragmentOf<float>;

#define QUOTE_(a) #a
#define QUOTE(a) QUOTE_(a)
#define OPERAND_TYPES "." QUOTE(HALF) "." QUOTE(HALF)

__device__ inline unsigned rounded_pair(float first, float second) {
  unsigned pair;
  asm("cvt.rn." QUOTE(HALF) "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// d += a b, 16 deep. Lane 4g + t gives four terms of the rows g (`upper`) and g + 8 of a, and of the column g of b.
// Which four does not matter, as long as a and b agree. It gets the columns 2t and 2t + 1 of both rows.
__device__ inline void multiply_add(Fragment& d, uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32" OPERAND_TYPES
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d.sums[0]), "+f"(d.sums[1]), "+f"(d.sums[2]), "+f"(d.sums[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}

// Eight halves, or zeros.
__device__ inline uint4 load_if(bool wanted, const void* place) {
  return wanted ? __ldg(static_cast<const uint4*>(place)) : uint4{};
}
