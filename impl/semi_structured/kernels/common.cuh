// What both kernels share: the element type, the sizes of the packed form (see tiles.py), and the epilogue.
// Defined by the launcher: DTYPE.
#pragma once

#define FLOAT16 0
#define BFLOAT16 1
#define INT8 2

#if DTYPE == INT8
using Sum = int;
using Result = int;
#define SUM_CONSTRAINT "+r"
#else
using Sum = float;
using Result = unsigned short;  // the bits of a half, so that no CUDA header is needed
#define SUM_CONSTRAINT "+f"
#endif

constexpr int TILE_DEPTH_BYTES = 128;  // of each row of x that one tile multiplies
constexpr int TILE_COLUMNS = DTYPE == INT8 ? 128 : 64;
constexpr int STRIP_VALUE_BYTES = 1024;
constexpr int STRIP_METADATA_BYTES = 2 * TILE_COLUMNS;
constexpr int TILE_VALUE_BYTES = 4 * STRIP_VALUE_BYTES;
constexpr int TILE_METADATA_BYTES = 4 * STRIP_METADATA_BYTES;

enum Activation { IDENTITY, RELU, GELU, SILU };

__device__ constexpr int ceil_div(int count, int size) { return count / size + (count % size != 0); }

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A thread's metadata for the two steps of a strip. For halves one word serves both: in step s, the tensor core
// reads it from the threads 2s and 2s + 1 of each four.
struct alignas(STRIP_METADATA_BYTES / 32) Metadata {
  unsigned words[STRIP_METADATA_BYTES / 128];
  __device__ unsigned word(int step) const { return words[DTYPE == INT8 ? step : 0]; }
  __device__ static constexpr int selector(int step) { return DTYPE == INT8 ? 0 : step; }
};

// On Hopper a kernel starts while the one before it in the stream drains. Until `await_earlier_kernels` it may only
// prefetch into L2, which stays right even if the earlier kernel is still writing those bytes.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void prefetch(const char* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

__device__ inline Sum widen(Result value) {
#if DTYPE == FLOAT16
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
#elif DTYPE == BFLOAT16
  return __uint_as_float(unsigned(value) << 16);
#else
  return value;
#endif
}

struct alignas(2 * sizeof(Result)) ResultPair {
  Result first, second;
};

__device__ inline ResultPair narrow(Sum first, Sum second) {
#if DTYPE == INT8
  return {first, second};
#else
  unsigned both;
#if DTYPE == FLOAT16
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(first), "f"(second));
#else
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(first), "f"(second));
#endif
  return reinterpret_cast<ResultPair&>(both);
#endif
}

// Hides a value from the optimizer, which would otherwise copy a whole loop for each way that a test of it can go.
__device__ inline int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A thread's share of 16 features by 8 rows of the output.
struct alignas(16) Fragment {
  Sum sums[4];

  __device__ void operator+=(const Fragment& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += other.sums[i];
  }
};

// The contiguous (rows, features) result.
struct Output {
  Result* y;
  const Result* bias;  // or null
  long long bias_stride;
  int rows, features;
  float alpha;
  int activation;

  // A warp finishes and stores one strip: 16 features from `first_feature`, 8 * COUNT rows from `first_row`.
  template <int COUNT>
  __device__ void store(Fragment (&fragments)[COUNT], int first_feature, int first_row) const {
    const int lane = threadIdx.x % 32;
    const int feature = first_feature + lane / 4 * 2, row = first_row + lane % 4 * 2;
    if (feature >= features) return;
    const bool has_second = feature + 1 < features;
    const Sum biases[2] = {bias ? widen(bias[feature * bias_stride]) : Sum(0),
                           bias && has_second ? widen(bias[(feature + 1) * bias_stride]) : Sum(0)};

    // Registers cannot be indexed, and unrolling the activations for every one takes seconds to compile. So the loop
    // always works on the first few fragments, and moves the others up.
    constexpr int RUN = COUNT % 4 == 0 ? 4 : COUNT % 2 == 0 ? 2 : 1;
    Result* place = y + (long long)row * features + feature;
#pragma unroll 1
    for (int left = min(rows - row, 8 * COUNT); left > 0; left -= 8 * RUN, place += 8LL * RUN * features) {
      finish<RUN>(fragments, biases);
      write<RUN>(fragments, place, left, opaque(has_second));
#pragma unroll
      for (int i = RUN; i < COUNT; ++i) fragments[i - RUN] = fragments[i];
    }
  }

  template <int COUNT>
  __device__ void finish(Fragment* fragments, const Sum (&biases)[2]) const {
    const auto apply = [&](auto function) {
#pragma unroll
      for (int i = 0; i < 4 * COUNT; ++i) {
        Sum& sum = fragments[i / 4].sums[i % 4];
        sum = function(sum, biases[i % 4 / 2]);
      }
    };
    apply([&](Sum sum, Sum bias) { return (DTYPE == INT8 ? Sum(1) : Sum(alpha)) * sum + bias; });
    const int kind = opaque(activation);
    if (kind == IDENTITY) return;
    if (kind == RELU) apply([](Sum sum, Sum) { return sum < 0 ? Sum(0) : sum; });  // keeps a NaN
#if DTYPE != INT8
    else if (kind == GELU) apply([](Sum sum, Sum) { return 0.5f * sum * (1 + erff(sum * 0.70710678f)); });
    else apply([](Sum sum, Sum) { return __fdividef(sum, 1 + __expf(-sum)); });
#endif
  }

  template <int COUNT>
  __device__ void write(const Fragment* fragments, Result* corner, int rows_left, bool has_second) const {
    const auto for_each_row = [&](auto put) {
#pragma unroll
      for (int i = 0; i < 2 * COUNT; ++i) {
        const int row = i / 2 * 8 + i % 2;
        const Sum(&sums)[4] = fragments[i / 2].sums;
        put(row, corner + (long long)row * features, narrow(sums[i % 2], sums[i % 2 + 2]));
      }
    };
    if (opaque(features) % 2 == 0 && rows_left >= 8 * COUNT - 6) {
      for_each_row([](int, Result* place, ResultPair pair) { *reinterpret_cast<ResultPair*>(place) = pair; });
    } else {
      for_each_row([&](int row, Result* place, ResultPair pair) {
        if (row < rows_left) place[0] = pair.first;
        if (row < rows_left && has_second) place[1] = pair.second;
      });
    }
  }
};
