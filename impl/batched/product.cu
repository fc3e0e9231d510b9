// out = sparse @ dense for a whole batch, with no atomics on the output.
//
// The grid has three parts: blocks that prepare the indices (rows.cuh), blocks that share out the rows with more than
// `long_row` entries, and blocks that each multiply a tile of the other rows. In a large product, where the launcher
// sets LISTING, `strips.cu` takes the place of the third part. It runs only if every index has passed its check.
//
// The launcher defines ROWS, the kind of operand, and how much a thread loads before it needs a result:
// VECTORS vectors from each of the dense rows that ENTRIES entries select.

#include "rows.cuh"

using Rows = ROWS;

constexpr int STRIP = 32 / sizeof(Vector) < 4 ? 32 / sizeof(Vector) : 4;  // vectors of a long row for one block
constexpr int SPLITS = THREADS / STRIP;
constexpr int PIECED_ROW = 8192;  // a longer row is shared among blocks, if there is a workspace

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
      for (int v = 0; v < Vectors; ++v) {
        loaded[e][v] = p.dense(span.matrix, column, min(first + v * spacing, p.vectors - 1));
      }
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
  if (vector < p.vectors) p.out[row * p.vectors + vector] = rounded(sum);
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

// Leaves the total over all splits, added in a fixed order, with the threads of split 0.
__device__ void add_splits(Sum (&sum)[WIDTH]) {
  __shared__ Sum parts[WIDTH][THREADS];
  const int split = threadIdx.x / STRIP;
  for (int half = SPLITS / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      if (split >= half && split < 2 * half) parts[i][threadIdx.x] = sum[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      if (split < half) sum[i] += parts[i][threadIdx.x + half * STRIP];
    }
  }
}

// Hands in the sum of one piece of a row. The block that hands in the last piece gets the row's total, and true.
__device__ bool add_pieces(const Problem& p, i64 piece, i64 first, i64 end, i64 strip, Sum (&sum)[WIDTH]) {
  const int split = threadIdx.x / STRIP;
  const auto partial = [&](i64 piece) {
    Sum* partials = reinterpret_cast<Sum*>(p.workspace + p.partials_at);
    return partials + ((piece * p.strips + strip) * STRIP + threadIdx.x % STRIP) * WIDTH;
  };
  if (split == 0) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) partial(piece)[i] = sum[i];
    __threadfence();
  }
  __syncthreads();
  int* arrivals = p.workspace + p.arrivals_at + first * p.strips + strip;
  if (!__syncthreads_count(threadIdx.x == 0 && atomicAdd(arrivals, 1) == end - first - 1)) return false;
  __threadfence();

#pragma unroll
  for (int i = 0; i < WIDTH; ++i) sum[i] = 0;
  for (i64 other = first + split; other < end; other += SPLITS) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sum[i] += partial(other)[i];
  }
  add_splits(sum);
  return true;
}

__device__ bool goes_in_pieces(const Problem& p, Span span) {
  return p.arrivals_at && span.end - span.begin > PIECED_ROW;
}

// The whole block multiplies one strip of a long row, or of the piece of it that starts at its probe.
__device__ void multiply_long_row(const Problem& p, i64 row, Span span, i64 probe, i64 strip) {
  const i64 base = span.matrix * p.nnz_each, vector = strip * STRIP + threadIdx.x % STRIP;
  const bool in_pieces = goes_in_pieces(p, span);
  i64 first_probe, end_probe;
  if (in_pieces) {
    first_probe = (base + span.begin + p.long_row - 1) / p.long_row;
    end_probe = (base + span.end + p.long_row - 1) / p.long_row;
    if (probe > first_probe) span.begin = probe * p.long_row - base;
    span.end = min(span.end, (probe + 1) * p.long_row - base);
  }
  Sum sums[1][WIDTH] = {};
  span.begin += threadIdx.x / STRIP;
  accumulate<1, 4>(p, span, SPLITS, vector, 0, sums);
  add_splits(sums[0]);
  if (in_pieces && !add_pieces(p, probe, first_probe, end_probe, strip, sums[0])) return;
  if (threadIdx.x < STRIP) store(p, row, vector, sums[0]);
}

// A long row must hold a position that is a multiple of `long_row`, so probing those finds them all. The first probe
// within a row takes it, unless it is so long that each takes a piece. Each group of blocks has some of the probes,
// and each block of a group one strip of columns.
__device__ void multiply_long_rows(const Problem& p, unsigned block, Span* spans) {
  __shared__ i64 rows[THREADS];
  const i64 group = block / unsigned(p.strips), strip = block % unsigned(p.strips);
  const i64 position = (group + threadIdx.x * p.long_row_groups) * p.long_row;
  const i64 row = position < p.nnz && Rows::may_be_long(p, position) ? Rows::row_at(p, position) : -1;
  bool taken = false;
  if (in_range(row, p.batch * p.rows)) {
    const Span span = spans[threadIdx.x] = Rows::find(p, row);
    const i64 length = span.end - span.begin, within = position - span.matrix * p.nnz_each - span.begin;
    taken = length > p.long_row && in_range(within, goes_in_pieces(p, span) ? length : p.long_row);
  }
  rows[threadIdx.x] = taken ? row : -1;

  for (int left = __syncthreads_count(taken), i = 0; left > 0; ++i) {
    if (rows[i] < 0) continue;
    multiply_long_row(p, rows[i], spans[i], group + i * p.long_row_groups, strip);
    --left;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) product(const Problem p) {
  __shared__ Span spans[THREADS];
  const i64 block = Rows::prepare(p), long_row_blocks = p.long_row_groups * p.strips;
  if (block < 0) return;
  if (block < long_row_blocks) multiply_long_rows(p, block, spans);
  else if (!LISTING) multiply_tile(p, block - long_row_blocks, spans);
}
