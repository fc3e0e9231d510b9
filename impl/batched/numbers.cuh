// The number types of the batched kernels. The launcher defines SCALAR, INDEX, and WIDTH: the elements in one load.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

struct Half {
  unsigned short bits;

  Half() = default;
  __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  // Rounds to nearest even by hand: the instruction for it is missing before Ampere.
  __device__ explicit BFloat16(float value) {
    unsigned all = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

using Scalar = SCALAR;
using Index = INDEX;
using Sum = decltype(Scalar() * 1.0f);  // float, or double for double

struct alignas(sizeof(Scalar) * WIDTH) Vector {
  Scalar at[WIDTH];
};

__device__ inline Vector rounded(const Sum (&sum)[WIDTH]) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) vector.at[i] = Scalar(sum[i]);
  return vector;
}

template <class T>
struct Strided2 {
  const T* data;
  i64 strides[2];

  __device__ T operator()(i64 i, i64 j) const { return data[i * strides[0] + j * strides[1]]; }
};

// A batch of matrices whose rows are read in vectors. WIDTH > 1 means that rows are contiguous and aligned.
struct Dense {
  const Scalar* data;
  i64 strides[3];

  __device__ Vector operator()(i64 matrix, i64 row, i64 vector) const {
    i64 within_row = vector * (WIDTH > 1 ? WIDTH : strides[2]);
    return *reinterpret_cast<const Vector*>(data + matrix * strides[0] + row * strides[1] + within_row);
  }
};

__device__ inline bool in_range(i64 index, i64 size) { return u64(index) < u64(size); }
