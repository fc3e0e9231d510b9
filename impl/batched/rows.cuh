// Where the entries of each row are, for the three kinds of sparse operand. Rows are numbered through the whole batch.
//
// Each kind offers:
//   prepare(p)          Run by every block. The first blocks of the grid check the indices, and group them if need
//                       be; they get a negative result. The others get their number among the multiplying blocks.
//                       If LISTING, the first blocks also write the lists of lists.cuh.
//   find(p, row)        The positions that hold the row's entries; for CSR, counted within its matrix.
//   row_at(p, position) The row that holds a position, counted through the whole batch.
//   may_be_long(p, position)  False if that row surely has at most `long_row` entries. It is cheaper than `find`.
//   entry(p, position)  Where the column and value for a position are stored.
// A failed assertion does not stop other threads at once, so all of these are safe on any indices.
#pragma once

#include "lists.cuh"

constexpr int THREADS = 256;

// Every field has 8 bytes, in the order in which cuda.py and plan.py pack them.
struct Problem {
  Strided2<Index> row_indices;  // COO: (matrix or row, entry). CSR: (matrix, row)
  Strided2<Index> columns;      // (matrix, entry); for COO the first stride is 0
  Strided2<Scalar> values;      // likewise
  Dense dense;
  Vector* out;
  int* workspace;  // zeroed
  Range* ranges;   // these two only for a large product
  Entry* entries;
  i64 batch, rows, depth, vectors;  // B, M, K and N / WIDTH
  i64 nnz, nnz_each;                // of the whole batch; of one CSR matrix, or 0 for COO
  i64 entry_blocks, row_blocks;     // how many blocks make a preparing pass over the entries, and over the rows
  i64 long_row, long_row_groups, strips;
  i64 partials_at, arrivals_at;  // in the workspace, for rows that go in pieces; both 0 if none may
  i64 tile_rows, tile_lanes, tiles_across;
};

struct Span {
  i64 matrix, begin, end;
};

#define FOR_SHARE(index, count, block, blocks) \
  for (i64 index = (block) * i64(THREADS) + threadIdx.x; index < (count); index += (blocks) * THREADS)

struct Coo {
  static __device__ i64 row_of(const Problem& p, i64 entry) {
    return u64(p.row_indices(0, entry)) * p.rows + p.row_indices(1, entry);
  }

  static __device__ bool is_valid(const Problem& p, i64 entry) {
    return in_range(p.row_indices(0, entry), p.batch) & in_range(p.row_indices(1, entry), p.rows) &
           in_range(p.columns(0, entry), p.depth);
  }

  static __device__ Entry listed(const Problem& p, i64 entry) { return {int(p.columns(0, entry)), p.values(0, entry)}; }
};

struct SortedCoo : Coo {
  static __device__ i64 prepare(const Problem& p) {
    if (blockIdx.x >= p.entry_blocks) return blockIdx.x - p.entry_blocks;
    // The last row ends at a position past the entries. Warps stay whole, for `list_border`.
    FOR_SHARE(entry, p.nnz ? (p.nnz + 32) / 32 * 32 : 0, blockIdx.x, p.entry_blocks) {
      // Reading a neighbour at each end, instead of branching, lets all these loads be in flight together.
      const i64 own = min(entry, p.nnz - 1), previous = max(min(entry, p.nnz) - 1, 0LL), all_rows = p.batch * p.rows;
      const i64 own_row = row_of(p, own), previous_row = row_of(p, previous);
      const bool valid = is_valid(p, own), both_valid = valid & is_valid(p, previous);
      if (LISTING) {
        const Entry mine = listed(p, own);
        if (entry < p.nnz) p.entries[entry] = mine;
        const i64 before = entry == 0 ? -1 : previous_row, after = entry >= p.nnz ? all_rows : own_row;
        list_border(p, entry, before, both_valid && entry <= p.nnz ? after : before);
      }
      assert(valid && "impl.bmm: an index is out of range");
      const bool sorted = !both_valid || previous_row <= own_row;
      assert(sorted && "impl.bmm: the sparse operand is marked as coalesced, but its entries are not sorted");
    }
    return -1;
  }

  // Row `before` ends at this entry and row `after` begins, unless they are the same. The rows between are empty.
  static __device__ void list_border(const Problem& p, int entry, int before, int after) {
    constexpr int SHORT_GAP = 32;
    const bool is_border = before < after, is_long_gap = is_border && after - before > SHORT_GAP;
    if (is_border && before >= 0) p.ranges[before].end = entry;
    if (is_border && after < p.batch * p.rows) p.ranges[after].begin = entry;
    for (int row = before + 1; is_border && !is_long_gap && row < after; ++row) p.ranges[row] = {};
    for (unsigned lanes = __ballot_sync(~0u, is_long_gap); lanes; lanes &= lanes - 1) {
      const int owner = __ffs(lanes) - 1, end = __shfl_sync(~0u, after, owner);
      for (int row = __shfl_sync(~0u, before, owner) + 1 + threadIdx.x % 32; row < end; row += 32) p.ranges[row] = {};
    }
  }

  // A long row reaches at least half of `long_row` to one side.
  static __device__ bool may_be_long(const Problem& p, i64 position) {
    const i64 row = row_of(p, position), reach = p.long_row / 2;
    const i64 earlier = position >= reach ? row_of(p, position - reach) : -1;
    const i64 later = position + reach < p.nnz ? row_of(p, position + reach) : -1;
    return earlier == row || later == row;
  }

  static __device__ Span find(const Problem& p, i64 row) {
    i64 begin = first_reaching(p, row, 0, p.nnz);
    i64 reach = 1;  // most rows are short, so look for the end nearby first
    while (begin + reach < p.nnz && row_of(p, begin + reach) <= row) reach *= 4;
    return {row / p.rows, begin, first_reaching(p, row + 1, begin, min(begin + reach, p.nnz))};
  }

  static __device__ i64 row_at(const Problem& p, i64 position) { return row_of(p, position); }
  static __device__ i64 entry(const Problem&, i64 position) { return position; }

  static __device__ i64 first_reaching(const Problem& p, i64 row, i64 low, i64 high) {
    while (low < high) {
      i64 middle = (low + high) >> 1;
      if (row_of(p, middle) < row) low = middle + 1;
      else high = middle;
    }
    return low;
  }
};

// A counting sort by row, in three passes that precede the product within its launch. Blocks take their jobs in the
// order in which they start, so a block only ever waits for blocks that are already running.
struct UnsortedCoo : Coo {
  // The start of the workspace. The counters lie 128 bytes apart, so that polling one does not hold up the others.
  static __device__ int* jobs_taken(const Problem& p) { return p.workspace; }
  static __device__ int* jobs_done(const Problem& p) { return p.workspace + 32; }
  static __device__ int* positions_taken(const Problem& p) { return p.workspace + 64; }
  static __device__ int* lengths(const Problem& p) { return p.workspace + 96; }
  static __device__ int* begins(const Problem& p) { return lengths(p) + p.batch * p.rows; }
  static __device__ int* ranks(const Problem& p) { return begins(p) + p.batch * p.rows; }
  static __device__ int* order(const Problem& p) { return ranks(p) + p.nnz; }

  static __device__ i64 prepare(const Problem& p) {
    const i64 counted = p.entry_blocks, reserved = counted + p.row_blocks, placed = reserved + p.entry_blocks;
    __shared__ int job;
    if (threadIdx.x == 0) {
      int taken = job = atomicAdd(jobs_taken(p), 1);
      i64 needed = taken < counted ? 0 : taken < reserved ? counted : taken < placed ? reserved : placed;
      while (needed && *static_cast<volatile int*>(jobs_done(p)) < needed) __nanosleep(100);
      __threadfence();
    }
    __syncthreads();
    if (job >= placed) return job - placed;

    bool valid = true;
    if (job < counted) count(p, job);
    else if (job < reserved) reserve(p, job - counted);
    else valid = place(p, job - reserved);

    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(jobs_done(p), 1);
    }
    assert(valid && "impl.bmm: an index is out of range");
    return -1;
  }

  static __device__ void count(const Problem& p, i64 block) {
    FOR_SHARE(entry, p.nnz, block, p.entry_blocks) {
      if (!is_valid(p, entry)) continue;
      // Threads that meet in one row share an atomic, or a long row would take its entries one at a time.
      const i64 row = row_of(p, entry);
      const unsigned active = __activemask(), peers = __match_any_sync(active, row);
      const int before = __popc(peers & ((1u << threadIdx.x % 32) - 1));
      const int first = before == 0 ? atomicAdd(lengths(p) + row, __popc(peers)) : 0;
      ranks(p)[entry] = __shfl_sync(active, first, __ffs(peers) - 1) + before;
    }
  }

  // Rows need not follow each other in memory, which spares a scan.
  static __device__ void reserve(const Problem& p, i64 block) {
    __shared__ int block_length, block_begin;
    if (threadIdx.x == 0) block_length = 0;
    __syncthreads();
    int length = 0;
    FOR_SHARE(row, p.batch * p.rows, block, p.row_blocks) length += lengths(p)[row];
    int begin = atomicAdd(&block_length, length);
    __syncthreads();
    if (threadIdx.x == 0) block_begin = atomicAdd(positions_taken(p), block_length);
    __syncthreads();
    FOR_SHARE(row, p.batch * p.rows, block, p.row_blocks) {
      begins(p)[row] = block_begin + begin;
      if (LISTING) p.ranges[row] = {block_begin + begin, block_begin + begin + lengths(p)[row]};
      begin += lengths(p)[row];
    }
  }

  static __device__ bool place(const Problem& p, i64 block) {
    bool valid = true;
    FOR_SHARE(entry, p.nnz, block, p.entry_blocks) {
      if (!is_valid(p, entry)) {
        valid = false;
        continue;
      }
      const int position = begins(p)[row_of(p, entry)] + ranks(p)[entry];
      order(p)[position] = entry;
      if (LISTING) p.entries[position] = listed(p, entry);
    }
    return valid;
  }

  static __device__ Span find(const Problem& p, i64 row) {
    i64 begin = begins(p)[row];
    return {row / p.rows, begin, begin + lengths(p)[row]};
  }

  static __device__ bool may_be_long(const Problem&, i64) { return true; }
  static __device__ i64 row_at(const Problem& p, i64 position) { return row_of(p, entry(p, position)); }
  static __device__ i64 entry(const Problem& p, i64 position) { return order(p)[position]; }
};

struct Csr {
  static __device__ i64 prepare(const Problem& p) {
    if (blockIdx.x < p.entry_blocks) {
      FOR_SHARE(position, p.nnz, blockIdx.x, p.entry_blocks) {
        const i64 matrix = position / p.nnz_each, entry = position % p.nnz_each, column = p.columns(matrix, entry);
        if (LISTING) p.entries[position] = {int(column), p.values(matrix, entry)};
        assert(in_range(column, p.depth) && "impl.bmm: a column index is out of range");
      }
    } else if (blockIdx.x < p.entry_blocks + p.row_blocks) {
      FOR_SHARE(index, p.batch * (p.rows + 1), blockIdx.x - p.entry_blocks, p.row_blocks) {
        i64 matrix = index / (p.rows + 1), row = index % (p.rows + 1), offset = p.row_indices(matrix, row);
        bool valid = (row == 0 ? offset == 0 : offset >= p.row_indices(matrix, row - 1)) &&
                     (row < p.rows || offset == p.nnz_each);
        if (LISTING && row < p.rows) {
          const i64 base = matrix * p.nnz_each;
          p.ranges[matrix * p.rows + row] = {int(base + offset), int(base + p.row_indices(matrix, row + 1))};
        }
        assert(valid && "impl.bmm: crow_indices are out of range: they must rise from 0 to nnz and never fall");
      }
    }
    return blockIdx.x - p.entry_blocks - p.row_blocks;
  }

  static __device__ Span find(const Problem& p, i64 row) {
    i64 matrix = row / p.rows, within = row % p.rows;
    i64 begin = p.row_indices(matrix, within), end = p.row_indices(matrix, within + 1);
    if (begin < 0 || end < begin || end > p.nnz_each) begin = end = 0;
    return {matrix, begin, end};
  }

  static __device__ i64 row_at(const Problem& p, i64 position) {
    i64 matrix = position / p.nnz_each, low = 0, high = p.rows - 1;
    while (low < high) {
      i64 middle = (low + high) >> 1;
      if (p.row_indices(matrix, middle + 1) <= position % p.nnz_each) low = middle + 1;
      else high = middle;
    }
    return matrix * p.rows + low;
  }

  static __device__ bool may_be_long(const Problem&, i64) { return true; }
  static __device__ i64 entry(const Problem&, i64 position) { return position; }
};
