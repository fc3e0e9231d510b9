// y = x W^T on `wgmma.sp` (sm_90a), for many rows.
//
// A warpgroup of producers feeds a ring of stages through the copy engine, and CONSUMERS warpgroups multiply from it.
// Blocks are persistent, so the next patch of the output is loading while the last is stored.
//
// The launch's cluster shape may choose one of two options:
//   x = 2   two blocks work on neighbouring features of the same rows, and each fetches half of x for both;
//   y > 1   that many blocks share out the depth of one patch, and add up through each other's shared memory.
//           The grid then has a cluster for every patch.
//
// If TRANSPOSED, it computes y = x W instead (see transposed.cuh). A "panel" is then a column of the weight's tiles.
//
// Defined by the launcher: a warpgroup computes PANELS panels by ROWS rows; CONSUMERS; STAGES; TRANSPOSED; and
// RESIDENT, the blocks that a multiprocessor holds.
#include "hopper.cuh"
#include "transposed.cuh"

constexpr int CONSUMER_THREADS = 128 * CONSUMERS;
constexpr int BLOCK_PANELS = CONSUMERS * PANELS;
constexpr int OCTETS = ROWS / 8;

constexpr int THREADS = CONSUMER_THREADS + 128;
constexpr int PREFETCHED_TILES = 8;  // of each panel, while the kernel before this one ends

// Large patches take the producers' spare registers, and two consumers keep the tensor cores busy in turns. With small
// ones a consumer starts each tile before the last is done, at the price of holding one more stage.
constexpr bool IS_LARGE = CONSUMERS == 2 && PANELS * ROWS >= (DTYPE == FLOAT8 ? 192 : 256);
static_assert(BLOCK_PANELS <= 4, "each panel has a producer warp");

struct Ring {
  char x[STAGES][ROWS * TILE_DEPTH_BYTES];
  char values[STAGES][BLOCK_PANELS][TILE_VALUE_BYTES];
  Metadata metadata[STAGES][BLOCK_PANELS][128];
};

struct Shared {
  union {
    Ring ring;
    Fragment partials[sizeof(Ring) / sizeof(Fragment) / CONSUMER_THREADS][CONSUMER_THREADS];
  };
  Barrier filled[STAGES], emptied[STAGES];
};

struct Cursor {
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

struct Patch {
  int first_panel, first_row;
};

// Which patches of the output, and which part of the depth, fall to this block.
struct Schedule {
  int rows, band, pair, split, part, depth, panels, first_tile, end_tile, feature_steps, row_steps;

  __device__ Schedule(int rows, int features, int columns, int band) : rows(rows), band(band) {
    pair = __clusterDim().x, split = gridDim.y, part = blockIdx.y;
    depth = ceil_div(columns, TILE_COLUMNS), panels = ceil_div(features, 64);
    first_tile = depth * part / split, end_tile = depth * (part + 1) / split;
    feature_steps = ceil_div(panels, BLOCK_PANELS * pair), row_steps = ceil_div(rows, ROWS);
  }

  __device__ int side() const { return blockIdx.x & (pair - 1); }
  __device__ int first() const { return blockIdx.x >> (pair - 1); }
  __device__ int stride() const { return gridDim.x >> (pair - 1); }
  __device__ int count() const { return feature_steps * row_steps; }

  // Patches go down the rows within a band of features, so that those in flight share their operands in L2.
  __device__ Patch patch(int index) const {
    const unsigned band_patches = band * row_steps;
    const unsigned band_start = index / band_patches * band, within = index % band_patches;
    const unsigned width = min(band, feature_steps - band_start);
    const int feature_step = band_start + within % width, row_step = within / width;
    // The copy engine is slow on rows past the end, so the last patch moves back and stores some results again.
    return {(feature_step * pair + side()) * BLOCK_PANELS, max(0, min(row_step * ROWS, rows - ROWS))};
  }

  // Panels past the end repeat the last one, so that their metadata is valid. They are never stored.
  __device__ long long tile_index(int panel, int tile) const {
    return (long long)min(panel, panels - 1) * (TRANSPOSED ? 1 : depth) + (long long)tile * tile_step();
  }
  __device__ int tile_step() const { return TRANSPOSED ? panels : 1; }
};

__device__ void prefetch_weight(const Schedule& schedule, const char* values, const char* metadata, int panel) {
  const Patch patch = schedule.patch(schedule.first());
  const long long at = schedule.tile_index(patch.first_panel + panel, schedule.first_tile);
  const int tiles = min(PREFETCHED_TILES, schedule.end_tile - schedule.first_tile);
  if (TRANSPOSED || patch.first_row > 0 || tiles == 0) return;
  prefetch(values + at * TILE_VALUE_BYTES, tiles * TILE_VALUE_BYTES);
  prefetch(metadata + at * TILE_METADATA_BYTES, tiles * TILE_METADATA_BYTES);
}

// Loads one panel of each patch. The first panel's producer also loads x.
__device__ void produce(Shared& shared, const Schedule& schedule, const TensorMap& x, const char* values,
                        const char* metadata, int panel) {
  Cursor cursor;
  const int half = schedule.side() * (ROWS / 2), step = schedule.tile_step();
  const int x_bytes = panel == 0 ? min(ROWS, schedule.rows) * TILE_DEPTH_BYTES : 0;
#pragma unroll 1
  for (int index = schedule.first(); index < schedule.count(); index += schedule.stride()) {
    const Patch patch = schedule.patch(index);
    long long at = schedule.tile_index(patch.first_panel + panel, schedule.first_tile);
#pragma unroll 1
    for (int tile = schedule.first_tile; tile < schedule.end_tile; ++tile, at += step, cursor.advance()) {
      Barrier& filled = shared.filled[cursor.stage];
      shared.emptied[cursor.stage].wait(cursor.parity ^ 1);
      filled.arrive_expecting(TILE_VALUE_BYTES + TILE_METADATA_BYTES + x_bytes);
      copy_bytes(shared.ring.values[cursor.stage][panel], values + at * TILE_VALUE_BYTES, TILE_VALUE_BYTES, filled);
      copy_bytes(shared.ring.metadata[cursor.stage][panel], metadata + at * TILE_METADATA_BYTES, TILE_METADATA_BYTES,
                 filled);
      if (panel > 0) continue;
      char* const rows = shared.ring.x[cursor.stage];
      if (schedule.pair == 1) {
        copy_box(rows, x, patch.first_row, tile * TILE_COLUMNS, filled);
      } else {
        broadcast_box(rows + half * TILE_DEPTH_BYTES, x, patch.first_row + half, tile * TILE_COLUMNS, filled, 0b11);
      }
    }
  }
}

using Accumulators = Fragment[PANELS][OCTETS];

// Starts the tensor cores on the tile in one stage.
__device__ inline void start_tile(Accumulators& fragments, const Ring& ring, int stage, int warp_panel) {
  const auto* const values = ring.values[stage] + warp_panel;
  const auto* const metadata = ring.metadata[stage] + warp_panel;
#if TRANSPOSED
  static_assert(PANELS == 1, "a second panel's operands would not fit in the registers");
  start_transposed_tile(fragments[0], values[0], metadata[0], ring.x[stage]);
#else
  Metadata positions[PANELS];
#pragma unroll
  for (int i = 0; i < PANELS; ++i) positions[i] = metadata[i][threadIdx.x % 128];
  begin_steps();
#pragma unroll
  for (int i = 0; i < PANELS; ++i) start_step<0>(fragments[i], values[i], positions[i], ring.x[stage]);
#pragma unroll
  for (int i = 0; i < PANELS; ++i) start_step<1>(fragments[i], values[i], positions[i], ring.x[stage]);
#endif
  commit_steps();
}

__device__ void multiply(Accumulators& fragments, Shared& shared, const Schedule& schedule, Cursor& cursor,
                         int warp_panel, int tiles) {
  // Each thread has read metadata, and says so itself. The other block of a pair writes only x, which warps read whole.
  const bool signals_other_block = schedule.pair > 1 && threadIdx.x % 32 == 0;
  const auto release = [&](int stage) {
    shared.emptied[stage].arrive();
    if (signals_other_block) shared.emptied[stage].arrive_in(1 - schedule.side());
  };
  int running = -1;  // the stage that the tensor cores may still be reading
  const auto multiply_tile = [&] {
    shared.filled[cursor.stage].wait(cursor.parity);
    start_tile(fragments, shared.ring, cursor.stage, warp_panel);
    if constexpr (IS_LARGE) {
      await_steps<0>();
      release(cursor.stage);
    } else {
      await_steps<1>();
      if (running >= 0) release(running);
      running = cursor.stage;
    }
    cursor.advance();
  };

#pragma unroll
  for (int i = 0; i < PANELS; ++i) pin(fragments[i]);
  // Two tiles a turn, so that one still running keeps its operands in registers of their own.
#pragma unroll 1
  for (int left = tiles; left > 0; left -= 2) {
    multiply_tile();
    if (left == 1) break;
    multiply_tile();
  }
  await_steps<0>();
  if (running >= 0) release(running);
#pragma unroll
  for (int i = 0; i < PANELS; ++i) pin(fragments[i]);
}

// Adds or subtracts the two bfloat16 in `halves`. It is opaque so that the compiler keeps no widened copies of them.
__device__ inline void add_halves(Sum* pair, unsigned halves, int sign) {
  asm volatile("" : "+r"(halves));
  pair[0] += sign * __uint_as_float(halves << 16);
  pair[1] += sign * __uint_as_float(halves & 0xffff0000);
}

// Tensor cores keep only about 14 bits of a float8 sum, so a large sum swallows small terms. Every few tiles we move
// the leading 16 bits of each sum to a register that it shares with its neighbour, and only the remainder runs on.
// A second set of whole floats would not fit beside the largest patch.
__device__ void multiply_float8(Accumulators& fragments, Shared& shared, const Schedule& schedule, Cursor& cursor,
                                int warp_panel) {
  constexpr int PAIRS = PANELS * OCTETS * 2;
  const auto pair_at = [&](int i) { return fragments[i / 2 / OCTETS][i / 2 % OCTETS].sums + i % 2 * 2; };
  int left = schedule.end_tile - schedule.first_tile;
  // In a long sum the consumers pause at different tiles, so that one of them keeps the tensor cores busy.
  const bool pauses_early = left > 2 * EXACT_TILES && warp_panel > 0;
  const int first_tiles = min(left, pauses_early ? EXACT_TILES / 2 : EXACT_TILES);
  multiply(fragments, shared, schedule, cursor, warp_panel, first_tiles);
#pragma unroll 1
  for (left -= first_tiles; left > 0; left -= EXACT_TILES) {
    unsigned set_aside[PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      set_aside[i] = __byte_perm(__float_as_uint(pair_at(i)[0]), __float_as_uint(pair_at(i)[1]), 0x7632);
      add_halves(pair_at(i), set_aside[i], -1);
    }
    multiply(fragments, shared, schedule, cursor, warp_panel, min(left, EXACT_TILES));
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) add_halves(pair_at(i), set_aside[i], 1);
  }
}

// Each block of a split owns a run of the fragments: it receives everyone's sums of those, and stores their totals.
__device__ void add_parts_and_store(Accumulators& fragments, Shared& shared, const Schedule& schedule,
                                    const Output& output, int first_feature, int first_row) {
  const int split = schedule.split;
  meet_cluster();  // every ring is now free
  constexpr int RUN = 4, RUNS = PANELS * OCTETS / RUN;
  int owner = 0, slot = schedule.part;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
#pragma unroll
    for (int i = run * RUN; i < (run + 1) * RUN; ++i) {
      Fragment& place = shared.partials[slot * RUN + i % RUN][threadIdx.x];
      if (owner == schedule.part) place = fragments[i / OCTETS][i % OCTETS];
      else send(owner, &place, fragments[i / OCTETS][i % OCTETS]);
    }
    if (++owner == split) owner = 0, slot += split;
  }
  sync_cluster();
#pragma unroll 1
  for (int run = schedule.part; run < RUNS; run += split) {
    Fragment totals[RUN] = {};
#pragma unroll 2
    for (int part = 0; part < split; ++part) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) totals[i] += shared.partials[(run - schedule.part + part) * RUN + i][threadIdx.x];
    }
    output.store(totals, first_feature + run * RUN / OCTETS * 64, first_row + run * RUN % OCTETS * 8);
  }
}

__device__ void consume(Shared& shared, const Schedule& schedule, const Output& output, int warp) {
  const int warp_panel = warp / 4 * PANELS;
  Cursor cursor;
#pragma unroll 1
  for (int index = schedule.first(); index < schedule.count(); index += schedule.stride()) {
    const Patch patch = schedule.patch(index);
    const int first_feature = (patch.first_panel + warp_panel) * 64 + warp % 4 * 16;
    Accumulators fragments = {};
    if constexpr (DTYPE == FLOAT8) multiply_float8(fragments, shared, schedule, cursor, warp_panel);
    else multiply(fragments, shared, schedule, cursor, warp_panel, schedule.end_tile - schedule.first_tile);
    if (schedule.split > 1) {
      add_parts_and_store(fragments, shared, schedule, output, first_feature, patch.first_row);
      continue;
    }
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const int feature = first_feature + 64 * panel, row = patch.first_row;
      if (output.is_plain(feature + 16, row + ROWS)) output.store_plain(fragments[panel], feature, row);
      else output.store(fragments[panel], feature, row);
    }
  }
}

// `x` describes boxes of ROWS rows: half of that for a pair, and all the rows if there are fewer.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    sparse_wgmma(const __grid_constant__ TensorMap x, const char* values, const char* metadata, Result* y,
                 const Result* bias, long long bias_stride, int rows, int features, int columns, float alpha,
                 int activation, const float* x_scale, const float* weight_scale, int x_scale_step,
                 int weight_scale_step, int band) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Schedule schedule(rows, features, columns, band);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // shows the compiler that it is uniform
  const int producer = warp - 4 * CONSUMERS;

  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(BLOCK_PANELS);
    shared.emptied[threadIdx.x].init(CONSUMER_THREADS + (schedule.pair - 1) * CONSUMER_THREADS / 32);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (producer >= 0 && producer < BLOCK_PANELS && is_elected()) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&x) : "memory");
    prefetch_weight(schedule, values, metadata, producer);
  }
  __syncthreads();
  if (schedule.pair > 1) meet_cluster();
  await_earlier_kernels();

  if (producer >= 0) {
    if constexpr (IS_LARGE) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (producer < BLOCK_PANELS && is_elected()) produce(shared, schedule, x, values, metadata, producer);
    __syncwarp();
    if (producer == 0) let_next_kernel_start();
    if (schedule.split > 1) meet_cluster(), meet_cluster();  // as the consumers do while they add up
  } else {
    if constexpr (IS_LARGE) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const Scales scales{x_scale, weight_scale, x_scale_step, weight_scale_step};
    consume(shared, schedule, {y, bias, bias_stride, rows, features, alpha, activation, scales}, warp);
  }
  if (schedule.pair > 1) meet_cluster();  // the other block may still be signalling this one
}
