// The number types of the 2:4 kernels. Halves are held as their bits, so that no CUDA header is needed.
#pragma once

// The values of DTYPE.
#define FLOAT16 0
#define BFLOAT16 1
#define INT8 2
#define FLOAT8 3

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

__device__ inline int widen(int value) { return value; }
__device__ inline float widen(float value) { return value; }
__device__ inline float widen(BFloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

__device__ inline float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Rounds two numbers, which takes one instruction.
template <class Wide>
__device__ void narrow(Wide a, Wide b, Wide& first, Wide& second) {
  first = a, second = b;
}

__device__ inline void narrow(float a, float b, Half& first, Half& second) {
  asm("{ .reg .b32 both; cvt.rn.f16x2.f32 both, %3, %2; mov.b32 {%0, %1}, both; }"
      : "=h"(first.bits), "=h"(second.bits)
      : "f"(a), "f"(b));
}

__device__ inline void narrow(float a, float b, BFloat16& first, BFloat16& second) {
  asm("{ .reg .b32 both; cvt.rn.bf16x2.f32 both, %3, %2; mov.b32 {%0, %1}, both; }"
      : "=h"(first.bits), "=h"(second.bits)
      : "f"(a), "f"(b));
}

// Stores two neighbours in one instruction. Left to itself, the compiler may use two.
template <class Number>
__device__ void store_pair(Number* place, Number first, Number second) {
  if constexpr (sizeof(Number) == 2) {
    asm volatile("{ .reg .b32 both; mov.b32 both, {%1, %2}; st.global.b32 [%0], both; }" ::"l"(place),
                 "h"(first.bits), "h"(second.bits));
  } else {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(place), "r"(reinterpret_cast<unsigned&>(first)),
                 "r"(reinterpret_cast<unsigned&>(second)));
  }
}
