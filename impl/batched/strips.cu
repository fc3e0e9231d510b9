// The second kernel of a large product. A block multiplies some rows of one matrix by a narrow strip of its dense
// matrix. If STAGED, it first copies the whole strip to shared memory, which is several times faster to read than L2.
//
// The launcher defines STAGED, and the strip's width: LANES neighbouring threads take a row, with VECTORS vectors each.

#include "lists.cuh"

constexpr int STRIP = LANES * VECTORS;
constexpr int HELD = LANES < 8 ? 8 / LANES : 1;           // entries that a thread fetches at once
constexpr int BATCH = HELD * LANES;                       // and that a row does
constexpr int IN_FLIGHT = VECTORS < 4 ? 4 / VECTORS : 1;  // entries whose dense rows load together

// Every field has 8 bytes, in the order in which cuda.py and plan.py pack them.
struct Problem {
  Dense dense;
  Vector* out;
  const Range* ranges;
  const Entry* entries;
  i64 rows, depth, vectors;  // M, K and N / WIDTH
  i64 strips, chunks, chunk_rows;
  i64 long_row;  // the first kernel has multiplied the rows with more entries
};

// The entries of a row. A negative `count` marks one that is not this block's to store.
struct Row {
  int begin, count;

  __device__ Row(const Problem& p, Range range) : begin(range.begin), count(range.end - range.begin) {
    if (count > p.long_row) count = -1;
  }
};

// A thread's share of BATCH entries of a row. The others come from its neighbours, which spares a load for each.
struct Batch {
  Entry held[HELD];

  __device__ Batch(const Problem& p, Row row, int done) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int position = done + i * LANES + threadIdx.x % LANES;
      held[i] = position < row.count ? p.entries[row.begin + position] : Entry{};
    }
  }

  __device__ Entry operator[](int i) const {
    const Entry& mine = held[i / LANES];
    return {__shfl_sync(~0u, mine.column, i % LANES, LANES), __shfl_sync(~0u, mine.value, i % LANES, LANES)};
  }
};

// The block's strip of the dense matrix. Vectors past the end of a row repeat its last, and are never stored.
struct Strip {
  const Problem& p;
  i64 matrix, first_vector;

  __device__ static Vector* staged() {
    extern __shared__ __align__(16) char memory[];
    return reinterpret_cast<Vector*>(memory);
  }

  __device__ Vector in_global(int row, int vector) const {
    return p.dense(matrix, row, min(first_vector + vector, p.vectors - 1));
  }

  __device__ void stage() const {
#pragma unroll 8
    for (int row = threadIdx.x / STRIP; row < int(p.depth); row += blockDim.x / STRIP)
      staged()[row * STRIP + threadIdx.x % STRIP] = in_global(row, threadIdx.x % STRIP);
    __syncthreads();
  }

  __device__ Vector operator()(int row, int vector) const {
    return STAGED ? staged()[row * STRIP + vector] : in_global(row, vector);
  }
};

// Adds the first `count` entries of a batch. The rows of a warp go in step, since they shuffle together.
__device__ void accumulate(const Strip& strip, const Batch& batch, int count, Sum (&sums)[VECTORS][WIDTH]) {
#pragma unroll
  for (int first = 0; first < BATCH; first += IN_FLIGHT) {
    if (first % 4 == 0 && first > 0 && __all_sync(~0u, first >= count)) return;
    Sum values[IN_FLIGHT];
    Vector loaded[IN_FLIGHT][VECTORS] = {};
#pragma unroll
    for (int e = 0; e < IN_FLIGHT; ++e) {
      const Entry entry = batch[first + e];
      values[e] = entry.value;
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        if (first + e < count) loaded[e][v] = strip(entry.column, v * LANES + threadIdx.x % LANES);
    }
#pragma unroll
    for (int e = 0; e < IN_FLIGHT; ++e) {
#pragma unroll
      for (int i = 0; i < VECTORS * WIDTH; ++i)
        sums[i / WIDTH][i % WIDTH] += values[e] * Sum(loaded[e][i / WIDTH].at[i % WIDTH]);
    }
  }
}

__device__ void store(const Strip& strip, int row, const Sum (&sums)[VECTORS][WIDTH]) {
  const Problem& p = strip.p;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const i64 vector = strip.first_vector + v * LANES + threadIdx.x % LANES;
    if (vector < p.vectors) p.out[(strip.matrix * p.rows + row) * p.vectors + vector] = rounded(sums[v]);
  }
}

extern "C" __global__ void __launch_bounds__(1024, 1) multiply_strips(const __grid_constant__ Problem p) {
  const unsigned chunk = blockIdx.x % unsigned(p.chunks), strip_index = blockIdx.x / unsigned(p.chunks);
  const Strip strip{p, strip_index / unsigned(p.strips), strip_index % unsigned(p.strips) * i64(STRIP)};
  const int step = blockDim.x / LANES, end_row = min((chunk + 1) * p.chunk_rows, p.rows);
  const auto range_of = [&](int row) { return row < end_row ? p.ranges[strip.matrix * p.rows + row] : Range{1, 0}; };

  // A row's range is loaded two turns ahead and its first entries one, so that no turn waits for either.
  int row = chunk * p.chunk_rows + threadIdx.x / LANES;
  Row current(p, range_of(row));
  Range next_range = range_of(row + step);
  Batch batch(p, current, 0);
  if (STAGED) strip.stage();

  for (; __any_sync(~0u, row < end_row); row += step) {
    const Range later_range = range_of(row + 2 * step);
    const Row next(p, next_range);
    const Batch next_rows_batch(p, next, 0);
    Sum sums[VECTORS][WIDTH] = {};
    for (int done = 0; __any_sync(~0u, done < current.count); done += BATCH) {
      const Batch following(p, current, done + BATCH);
      accumulate(strip, batch, current.count - done, sums);
      batch = following;
    }
    if (current.count >= 0) store(strip, row, sums);
    current = next, next_range = later_range, batch = next_rows_batch;
  }
}
