// The 2:4 kernels of the CPU: a product for a few rows, and unpacking. GCC and Clang compile it.
// Defined by the launcher: ITEMSIZE, and EXPONENT_BITS of the weight's dtype (0 if it is only unpacked).
#include "tiles.h"

// Expands `panels` by `width` tiles into a contiguous dense matrix. A panel of the packed weight has `depth` tiles.
extern "C" void unpack(const Bits* values, const unsigned char* metadata, Bits* dense, long panels, long depth,
                       long width, int threads) {
#pragma omp parallel for num_threads(threads)
  for (long tile = 0; tile < panels * width; ++tile) {
    const long panel = tile / width, start = (panel * depth + tile % width) * TILE_RUNS;
    for (int row = 0; row < TILE_ROWS; ++row) {
      Bits* const columns = dense + ((panel * TILE_ROWS + row) * width + tile % width) * TILE_COLUMNS;
      for (int column = 0; column < TILE_COLUMNS; ++column) columns[column] = 0;
#pragma GCC unroll 16
      for (int run = 0; run < ROW_RUNS; ++run) {
        const Bits* const kept = values + 4 * (start + values_index(row, run));
        const unsigned positions = metadata[start + metadata_index(row, run)];
        for (int i = 0; i < 4; ++i) columns[8 * run + i / 2 * 4 + (positions >> 2 * i & 3)] = kept[i];
      }
    }
  }
}

#if EXPONENT_BITS
// Eight lanes hold the values that two runs keep. The alignment allows a load from any address of an element.
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int Integers __attribute__((vector_size(32)));
typedef Bits Stored __attribute__((vector_size(8 * ITEMSIZE), aligned(ITEMSIZE), may_alias));

constexpr int MOST_ROWS = 32;  // as in cpu.py
constexpr int ROW_VECTORS = ROW_RUNS / 2;

static inline Floats widen(Stored stored) {
  Integers bits;
  for (int lane = 0; lane < 8; ++lane) bits[lane] = stored[lane];
  if (EXPONENT_BITS == 8) return Floats(bits << (32 - 8 * ITEMSIZE));

  // float16 and e4m3. Subnormals are converted as integers, because arithmetic on subnormal floats is slow.
  constexpr int SIGN = 8 * ITEMSIZE - 1, MANTISSA_BITS = SIGN - EXPONENT_BITS, BIAS = (1 << (EXPONENT_BITS - 1)) - 1;
  constexpr int FIRST_NON_FINITE = ITEMSIZE == 1 ? 0x7f : 0x7c00;
  const Integers magnitude = bits & int((1u << SIGN) - 1);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * __builtin_ldexpf(1, 1 - BIAS - MANTISSA_BITS);
  Integers wide = (magnitude << (23 - MANTISSA_BITS)) + ((127 - BIAS) << 23);
  wide = magnitude >> MANTISSA_BITS == 0 ? Integers(subnormal) : wide;
  wide = magnitude >= FIRST_NON_FINITE ? wide | 0x7f800000 : wide;
  return Floats(wide | bits >> SIGN << 31);
}

// Picks eight of the 16 floats at `x`.
static inline Floats gather(const float* x, Integers columns) {
#ifdef __clang__
  Floats picked;
  for (int lane = 0; lane < 8; ++lane) picked[lane] = x[columns[lane]];
  return picked;
#else
  return __builtin_shuffle(*(const Floats*)x, *(const Floats*)(x + 8), columns);
#endif
}

// Adds one row of a tile, times each row of x, to that row's sums.
static inline void multiply_row(const Bits* values, const unsigned char* metadata, int row, const float* x,
                                long x_stride, long rows, Floats* sums) {
  Floats weights[ROW_VECTORS];
  Integers columns[ROW_VECTORS];
#pragma GCC unroll 8
  for (int i = 0; i < ROW_VECTORS; ++i) {
    const unsigned char* const two_runs = metadata + metadata_index(row, 2 * i);
    const Integers positions = Integers{} + (two_runs[0] | two_runs[1] << 8);
    columns[i] = (positions >> Integers{0, 2, 4, 6, 8, 10, 12, 14} & 3) | Integers{0, 0, 4, 4, 8, 8, 12, 12};
    weights[i] = widen(*(const Stored*)(values + 4 * values_index(row, 2 * i)));
  }
  for (long x_row = 0; x_row < rows; ++x_row, x += x_stride) {
    Floats sum = sums[x_row];
#pragma GCC unroll 8
    for (int i = 0; i < ROW_VECTORS; ++i) sum += weights[i] * gather(x + 16 * i, columns[i]);
    sums[x_row] = sum;
  }
}

// y = x W^T in float32. x is (rows, depth * TILE_COLUMNS) and y is (rows, features), both contiguous.
extern "C" void multiply(const Bits* values, const unsigned char* metadata, const float* x, float* y, long rows,
                         long features, long depth, int threads) {
#pragma omp parallel for num_threads(threads)
  for (long first_feature = 0; first_feature < features; first_feature += TILE_ROWS) {
    Floats sums[TILE_ROWS * MOST_ROWS];
    for (long i = 0; i < TILE_ROWS * rows; ++i) sums[i] = Floats{};
    for (long tile = 0; tile < depth; ++tile) {
      const long start = (first_feature / TILE_ROWS * depth + tile) * TILE_RUNS;
      for (int row = 0; row < TILE_ROWS; ++row) {
        // Rows are not read in the order of their addresses, which the processor's own prefetching needs.
        const char* const next_tile = (const char*)(values + 4 * (start + TILE_RUNS + row * ROW_RUNS));
        for (int line = 0; line < 4 * ROW_RUNS * ITEMSIZE; line += 64) __builtin_prefetch(next_tile + line);
        multiply_row(values + 4 * start, metadata + start, row, x + tile * TILE_COLUMNS, depth * TILE_COLUMNS, rows,
                     sums + row * rows);
      }
    }
    for (long row = 0; row < TILE_ROWS && first_feature + row < features; ++row) {
      for (long x_row = 0; x_row < rows; ++x_row) {
        float total = 0;
        for (int lane = 0; lane < 8; ++lane) total += sums[row * rows + x_row][lane];
        y[x_row * features + first_feature + row] = total;
      }
    }
  }
}
#endif
