// What both product kernels share: the number types, the sizes of the packed form (see tiles.py), and the epilogue.
// Defined by the launcher: DTYPE, of both operands; RESULT; and PROMOTES.
//
// Tensor cores keep only about 14 bits of a float8 sum, so a large sum swallows small terms. If PROMOTES, they make
// only short sums, which the kernel adds up in float32.
#pragma once
#include "../../cuda/overlap.cuh"
#include "../../cuda/warp.cuh"
#include "numbers.cuh"

#if DTYPE == INT8
using Sum = int;
#define SUM_CONSTRAINT "+r"
#else
using Sum = float;
#define SUM_CONSTRAINT "+f"
#endif

using Result = RESULT;
using Fragment = FragmentOf<Sum>;  // 16 features by 8 rows of the output

constexpr bool HAS_BYTE_OPERANDS = DTYPE == INT8 || DTYPE == FLOAT8;
constexpr int TILE_DEPTH_BYTES = 128;  // of each row of x that one tile multiplies
constexpr int TILE_COLUMNS = HAS_BYTE_OPERANDS ? 128 : 64;
constexpr int STRIP_VALUE_BYTES = 1024, STEP_VALUE_BYTES = 256;
constexpr int STRIP_METADATA_BYTES = 2 * TILE_COLUMNS;
constexpr int TILE_VALUE_BYTES = 4 * STRIP_VALUE_BYTES;
constexpr int TILE_METADATA_BYTES = 4 * STRIP_METADATA_BYTES;

enum Activation { IDENTITY, RELU, GELU, SILU };

// A thread's metadata for the two steps of a strip. For halves one word serves both: in step s, the tensor core
// reads it from the threads 2s and 2s + 1 of each four.
struct alignas(STRIP_METADATA_BYTES / 32) Metadata {
  unsigned words[STRIP_METADATA_BYTES / 128];
  __device__ unsigned word(int step) const { return words[HAS_BYTE_OPERANDS ? step : 0]; }
  __device__ static constexpr int selector(int step) { return HAS_BYTE_OPERANDS ? 0 : step; }
};

__device__ inline void load_matrices(unsigned (&to)[4], const char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// Where in a strip's values a lane points `load_matrices`, for the first step. The second's lie STEP_VALUE_BYTES on.
__device__ inline int place_in_strip() {
  return threadIdx.x / 8 % 2 * 512 + threadIdx.x / 16 % 2 * 128 + threadIdx.x % 8 * 16;
}

struct alignas(2 * sizeof(Result)) ResultPair {
  Result first, second;
};

// Hides a value from the optimizer, which would otherwise copy a whole loop for each way that a test of it can go.
__device__ inline int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// What float8 sums are multiplied by: a factor for each row of x, and one for each feature. A step of 0 repeats one.
struct Scales {
  const float *x, *weight;
  int x_step, weight_step;
};

// What a thread needs to finish a strip of COUNT fragments. A kernel can load it before it multiplies.
template <int COUNT>
struct Terms {
  Result biases[2];
  float of_feature[2];
  float of_row[ceil_div(COUNT, 4)];  // each lane holds the scale of one row in 32
};

// The contiguous (rows, features) result. A warp finishes one strip at a time, and every lane takes part: 16 features
// from `first_feature`, by 8 * COUNT rows from `first_row`.
struct Output {
  Result* y;
  const Result* bias;  // or null
  long long bias_stride;
  int rows, features;
  float alpha;
  int activation;
  Scales scales;

  template <int COUNT>
  __device__ Terms<COUNT> load_terms(int first_feature, int first_row) const {
    const int lane = threadIdx.x % 32;
    Terms<COUNT> terms = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int feature = min(first_feature + lane / 4 * 2 + i, features - 1);
      if (bias) terms.biases[i] = bias[feature * bias_stride];
      if constexpr (DTYPE == FLOAT8) terms.of_feature[i] = scales.weight[feature * scales.weight_step];
    }
#pragma unroll
    for (int i = 0; i < ceil_div(COUNT, 4); ++i)
      if constexpr (DTYPE == FLOAT8)
        terms.of_row[i] = scales.x[min(first_row + 32 * i + lane, rows - 1) * scales.x_step];
    return terms;
  }

  template <int COUNT>
  __device__ void scale_and_bias(Fragment (&fragments)[COUNT], const Terms<COUNT>& terms, int first = 0,
                                 int end = COUNT) const {
#pragma unroll
    for (int i = 2 * first; i < 2 * end; ++i) {
      Sum factor = DTYPE == INT8 ? Sum(1) : Sum(alpha);
      const int holder = i % 8 / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if constexpr (DTYPE == FLOAT8) factor = __shfl_sync(~0u, alpha * terms.of_row[i / 8], holder);
#pragma unroll
      for (int feature = 0; feature < 2; ++feature) {
        Sum& sum = fragments[i / 2].sums[i % 2 + 2 * feature];
        if constexpr (DTYPE == FLOAT8) sum *= terms.of_feature[feature];
        sum = factor * sum + widen(terms.biases[feature]);
      }
    }
  }

  template <int COUNT>
  __device__ void finish_and_store(Fragment (&fragments)[COUNT], int first_feature, int first_row) const {
    scale_and_bias(fragments, load_terms<COUNT>(first_feature, first_row));
    store(fragments, first_feature, first_row);
  }

  // Applies the activation too.
  template <int COUNT>
  __device__ void store(Fragment (&fragments)[COUNT], int first_feature, int first_row) const {
    const int lane = threadIdx.x % 32;
    const int feature = first_feature + lane / 4 * 2, row = first_row + lane % 4 * 2;
    if (feature >= features) return;
    const bool has_second = feature + 1 < features;

    // Registers cannot be indexed, and unrolling the activations for every one takes seconds to compile. So the loop
    // always works on the first few fragments, and moves the others up.
    constexpr int RUN = COUNT % 4 == 0 ? 4 : COUNT % 2 == 0 ? 2 : 1;
    Result* place = y + (long long)row * features + feature;
#pragma unroll 1
    for (int left = min(rows - row, 8 * COUNT); left > 0; left -= 8 * RUN, place += 8LL * RUN * features) {
      activate<RUN>(fragments);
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
    const int lane = threadIdx.x % 32;
    Result* const corner = y + (long long)(first_row + lane % 4 * 2) * features + first_feature + lane / 4 * 2;
    const unsigned stride = opaque(features);  // or the compiler would keep every row's offset in registers
    for_each_pair<COUNT>(fragments, [&](int row, ResultPair pair) {
      store_pair(corner + (unsigned long long)row * stride, pair.first, pair.second);
    });
  }

  // Rounds the thread's two features of each row, and calls `put` with the row's distance from the thread's first.
  template <int COUNT, class Put>
  __device__ static void for_each_pair(const Fragment* fragments, Put put) {
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) {
      const Sum(&sums)[4] = fragments[i / 2].sums;
      ResultPair pair;
      narrow(sums[i % 2], sums[i % 2 + 2], pair.first, pair.second);
      put(i / 2 * 8 + i % 2, pair);
    }
  }

  template <int COUNT>
  __device__ void activate(Fragment* fragments) const {
    const auto apply = [&](auto function) {
#pragma unroll
      for (int i = 0; i < 4 * COUNT; ++i) fragments[i / 4].sums[i % 4] = function(fragments[i / 4].sums[i % 4]);
    };
    const int kind = opaque(activation);
    if (kind == IDENTITY) return;
    if (kind == RELU) apply([](Sum sum) { return sum < 0 ? Sum(0) : sum; });  // keeps a NaN
#if DTYPE != INT8
    else if (kind == GELU) apply([](Sum sum) { return 0.5f * sum * (1 + erff(sum * 0.70710678f)); });
    else apply([](Sum sum) { return __fdividef(sum, 1 + __expf(-sum)); });
#endif
  }

  template <int COUNT>
  __device__ void write(const Fragment* fragments, Result* corner, int rows_left, bool has_second) const {
    const auto place = [&](int row) { return corner + (long long)row * features; };
    if (opaque(features) % 2 == 0 && rows_left >= 8 * COUNT - 6) {
      for_each_pair<COUNT>(fragments, [&](int row, ResultPair pair) { *(ResultPair*)place(row) = pair; });
    } else {
      for_each_pair<COUNT>(fragments, [&](int row, ResultPair pair) {
        if (row < rows_left) place(row)[0] = pair.first;
        if (row < rows_left && has_second) place(row)[1] = pair.second;
      });
    }
  }
};
