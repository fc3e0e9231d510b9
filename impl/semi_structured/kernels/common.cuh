// What both product kernels share: the number types, the sizes of the packed form (see tiles.py), and the epilogue.
// Defined by the launcher: DTYPE, of both operands, and RESULT.
#pragma once
#include "numbers.cuh"
#include "overlap.cuh"

#if DTYPE == INT8
using Sum = int;
#define SUM_CONSTRAINT "+r"
#else
using Sum = float;
#define SUM_CONSTRAINT "+f"
#endif

using Result = RESULT;

constexpr bool HAS_BYTE_OPERANDS = DTYPE == INT8 || DTYPE == FLOAT8;
constexpr int TILE_DEPTH_BYTES = 128;  // of each row of x that one tile multiplies
constexpr int TILE_COLUMNS = HAS_BYTE_OPERANDS ? 128 : 64;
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
  __device__ unsigned word(int step) const { return words[HAS_BYTE_OPERANDS ? step : 0]; }
  __device__ static constexpr int selector(int step) { return HAS_BYTE_OPERANDS ? 0 : step; }
};

struct alignas(2 * sizeof(Result)) ResultPair {
  Result first, second;
};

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

// What float8 sums are multiplied by: a factor for each row of x, and one for each feature. A step of 0 repeats one.
struct Scales {
  const float *x, *weight;
  int x_step, weight_step;
};

// The contiguous (rows, features) result.
struct Output {
  Result* y;
  const Result* bias;  // or null
  long long bias_stride;
  int rows, features;
  float alpha;
  int activation;
  Scales scales;

  // A warp finishes and stores one strip: 16 features from `first_feature`, 8 * COUNT rows from `first_row`.
  template <int COUNT>
  __device__ void store(Fragment (&fragments)[COUNT], int first_feature, int first_row) const {
    const int lane = threadIdx.x % 32;
    const int feature = first_feature + lane / 4 * 2, row = first_row + lane % 4 * 2;
    if constexpr (DTYPE == FLOAT8) scale(fragments, feature, first_row);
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

  // Whether the output up to here needs no activation and no test of bounds.
  __device__ bool is_plain(int end_feature, int end_row) const {
    return activation == IDENTITY && features % 2 == 0 && end_feature <= features && end_row <= rows;
  }

  // `store` for a plain strip. It is unrolled, which spares the moves: they are most of the instructions of `store`.
  template <int COUNT>
  __device__ void store_plain(Fragment (&fragments)[COUNT], int first_feature, int first_row) const {
    const int lane = threadIdx.x % 32, feature = first_feature + lane / 4 * 2;
    const Sum biases[2] = {bias ? widen(bias[feature * bias_stride]) : Sum(0),
                           bias ? widen(bias[(feature + 1) * bias_stride]) : Sum(0)};
    if constexpr (DTYPE == FLOAT8) scale(fragments, feature, first_row);
    Result* const corner = y + (long long)(first_row + lane % 4 * 2) * features + feature;
    const unsigned stride = opaque(features);  // or the compiler would keep every row's offset in registers
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) {
      const Sum(&sums)[4] = fragments[i / 2].sums;
      Result first, second;
      narrow(biased(sums[i % 2], biases[0]), biased(sums[i % 2 + 2], biases[1]), first, second);
      store_pair(corner + (unsigned long long)(i / 2 * 8 + i % 2) * stride, first, second);
    }
  }

  __device__ Sum biased(Sum sum, Sum bias) const { return (DTYPE == INT8 ? Sum(1) : Sum(alpha)) * sum + bias; }

  // Each lane loads the scale of one row in 32 and hands it to the lanes that hold that row, so the whole warp calls.
  template <int COUNT>
  __device__ void scale(Fragment (&fragments)[COUNT], int feature, int first_row) const {
    const int lane = threadIdx.x % 32;
    float of_feature[2], of_row[ceil_div(COUNT, 4)];
#pragma unroll
    for (int i = 0; i < 2; ++i) of_feature[i] = scales.weight[min(feature + i, features - 1) * scales.weight_step];
#pragma unroll
    for (int i = 0; i < ceil_div(COUNT, 4); ++i)
      of_row[i] = scales.x[min(first_row + 32 * i + lane, rows - 1) * scales.x_step];
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) {
      const float factor = __shfl_sync(~0u, of_row[i / 8], i % 8 / 2 * 8 + lane % 4 * 2 + i % 2);
      Sum(&sums)[4] = fragments[i / 2].sums;
      sums[i % 2] = sums[i % 2] * of_feature[0] * factor;
      sums[i % 2 + 2] = sums[i % 2 + 2] * of_feature[1] * factor;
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
    apply([&](Sum sum, Sum bias) { return biased(sum, bias); });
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
        ResultPair pair;
        narrow(sums[i % 2], sums[i % 2 + 2], pair.first, pair.second);
        put(row, corner + (long long)row * features, pair);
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
