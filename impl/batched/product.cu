// out = sparse @ dense for a whole batch, in one launch and with no atomics on the output.
//
// The grid has three parts: blocks that prepare the indices (rows.cuh), blocks that share out the rows with more than
// `long_row` entries, and blocks that each multiply a tile of the other rows.
//
// The launcher defines ROWS, the kind of operand, and how much a thread loads before it needs a result:
// VECTORS vectors from each of the dense rows that ENTRIES entries select.

#include "rows.cuh"

using Rows = ROWS;

constexpr int STRIP = 32 / sizeof(Vector) < 4 ? 32 / sizeof(Vector) : 4;  // vectors of a long row for one block
constexpr int SPLITS = THREADS / STRIP;

// Adds every `step`th entry of `span` times the vectors first, first + spacing, ... of its dense row.
template <int Vectors, int Entries>
__device__ void accumulate(const Problem& p, Span span, int step, i64 first, int spacing, Sum (&sums)[Vectors][WIDTH]) {
  for (i64 position = span.begin; position < span.end; position += step * Entries) {
    i64 columns[Entries];
    Sum values[Entries];
#pragma unroll
    for (int e = 0; e < Entries; ++e) {
      // Loading the last entry again, instead of branching, lets all these loads be in flight together.
      i64 entry = Rows::entry(p, min(position + e * step, span.end - 1));
      columns[e] = p.columns(span.matrix, entry);
      values[e] = p.values(span.matrix, entry);
    }
    Vector loaded[Entries][Vectors];
#pragma unroll
    for (int e = 0; e < Entries; ++e) {
      i64 column = in_range(columns[e], p.depth) ? columns[e] : 0;
#pragma unroll
      for (int v = 0; v < Vectors; ++v) loaded[e][v] = p.dense(span.matrix, column, min(first + v * spacing, p.vectors - 1));
    }
#pragma unroll
    for (int e = 0; e < Entries; ++e) {
      if (position + e * step >= span.end) continue;
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) sums[v][i] += values[e] * Sum(loaded[e][v].at[i]);
      }
    }
  }
}

__device__ void store(const Problem& p, i64 row, i64 vector, const Sum (&sum)[WIDTH]) {
  Vector rounded;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) rounded.at[i] = Scalar(sum[i]);
  if (vector < p.vectors) p.out[row * p.vectors + vector] = rounded;
}

// One thread finds each row, and then `tile_lanes` threads multiply it.
__device__ void multiply_tile(const Problem& p, unsigned tile, Span* spans) {
  const i64 first_row = tile / unsigned(p.tiles_across) * p.tile_rows;
  const i64 first_vector = tile % unsigned(p.tiles_across) * p.tile_lanes * VECTORS;
  const unsigned rows = min(p.tile_rows, p.batch * p.rows - first_row), lanes = p.tile_lanes;
  if (threadIdx.x < rows) spans[threadIdx.x] = Rows::find(p, first_row + threadIdx.x);
  __syncthreads();

  for (unsigned item = threadIdx.x; item < rows * lanes; item += THREADS) {
    const unsigned row = item / lanes, lane = item % lanes;
    const Span span = spans[row];
    if (span.end - span.begin > p.long_row) continue;
    Sum sums[VECTORS][WIDTH] = {};
    accumulate<VECTORS, ENTRIES>(p, span, 1, first_vector + lane, lanes, sums);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) store(p, first_row + row, first_vector + lane + v * lanes, sums[v]);
  }
}

// The whole block splits the entries, and adds up its parts in a fixed order.
__device__ void multiply_long_row(const Problem& p, i64 row, Span span, i64 strip) {
  __shared__ Sum parts[WIDTH][THREADS];
  const int split = threadIdx.x / STRIP;
  const i64 vector = strip * STRIP + threadIdx.x % STRIP;
  Sum sums[1][WIDTH] = {};
  span.begin += split;
  accumulate<1, 4>(p, span, SPLITS, vector, 0, sums);

  for (int half = SPLITS / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      if (split >= half && split < 2 * half) parts[i][threadIdx.x] = sums[0][i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      if (split < half) sums[0][i] += parts[i][threadIdx.x + half * STRIP];
    }
  }
  if (split == 0) store(p, row, vector, sums[0]);
}

// A long row must hold a position that is a multiple of `long_row`, so probing those finds them all. The first probe
// within a row owns it. Each group of blocks takes some probes, and each block of a group one strip of columns.
__device__ void multiply_long_rows(const Problem& p, unsigned block, Span* spans) {
  __shared__ i64 rows[THREADS];
  const i64 group = block / unsigned(p.strips), strip = block % unsigned(p.strips);
  const i64 probe = (group + threadIdx.x * p.long_row_groups) * p.long_row;
  const i64 row = probe < p.nnz ? Rows::row_at(p, probe) : -1;
  bool owned = false;
  if (in_range(row, p.batch * p.rows)) {
    const Span span = spans[threadIdx.x] = Rows::find(p, row);
    owned = span.end - span.begin > p.long_row && probe - span.matrix * p.nnz_each - span.begin < p.long_row;
  }
  rows[threadIdx.x] = owned ? row : -1;

  for (int left = __syncthreads_count(owned), i = 0; left > 0; ++i) {
    if (rows[i] < 0) continue;
    multiply_long_row(p, rows[i], spans[i], strip);
    --left;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) product(const Problem p) {
  __shared__ Span spans[THREADS];
  const i64 block = Rows::prepare(p), long_row_blocks = p.long_row_groups * p.strips;
  if (block < 0) return;
  if (block < long_row_blocks) multiply_long_rows(p, block, spans);
  else multiply_tile(p, block - long_row_blocks, spans);
}
