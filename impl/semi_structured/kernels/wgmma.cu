// y = x W^T on `wgmma.sp` (sm_90a), for many rows.
//
// One thread feeds a ring of stages through the copy engine, and CONSUMERS warpgroups multiply from it. Blocks are
// persistent, so the next patch of the output is loading while the last is stored.
//
// The launch's cluster shape gives two more options:
//   x = 2   two blocks work on neighbouring features of the same rows, and each fetches half of x for both;
//   y > 1   that many blocks share out the depth of one patch, and add up through each other's shared memory.
//           The grid then has a cluster for every patch.
//
// Defined by the launcher: a warpgroup computes PANELS panels by ROWS rows; CONSUMERS; STAGES.
#include "hopper.cuh"

constexpr int CONSUMER_THREADS = 128 * CONSUMERS;
constexpr int BLOCK_PANELS = CONSUMERS * PANELS;
constexpr int OCTETS = ROWS / 8;
constexpr int MAX_SPLIT = 8;

// Past 128 accumulators a consumer needs the registers of a whole producer warpgroup.
constexpr bool BORROWS_REGISTERS = PANELS * ROWS / 2 * CONSUMERS > 256;
constexpr int THREADS = CONSUMER_THREADS + (BORROWS_REGISTERS ? 128 : 32);

struct Ring {
  char x[STAGES][ROWS * TILE_DEPTH_BYTES];
  char values[STAGES][BLOCK_PANELS][TILE_VALUE_BYTES];
  Metadata metadata[STAGES][BLOCK_PANELS][128];
};
constexpr int STAGE_BYTES = sizeof(Ring) / STAGES;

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
  int pair, split, part, first_tile, end_tile, depth, panels, feature_steps, row_steps, band;

  __device__ Schedule(int rows, int features, int columns, int band) : band(band) {
    pair = __clusterDim().x, split = gridDim.y, part = blockIdx.y;
    depth = ceil_div(columns, TILE_COLUMNS), panels = ceil_div(features, 64);
    first_tile = depth * part / split, end_tile = depth * (part + 1) / split;
    feature_steps = ceil_div(panels, BLOCK_PANELS * pair), row_steps = ceil_div(rows, ROWS);
  }

  __device__ int side() const { return blockIdx.x & (pair - 1); }
  __device__ int block_at(int side, int part) const { return side + pair * part; }
  __device__ int first() const { return blockIdx.x >> (pair - 1); }
  __device__ int stride() const { return gridDim.x >> (pair - 1); }
  __device__ int count() const { return feature_steps * row_steps; }

  // Patches go down the rows within a band of features, so that those in flight share their operands in L2.
  __device__ Patch patch(int index) const {
    const int band_start = index / (band * row_steps) * band, within = index % (band * row_steps);
    const int width = min(band, feature_steps - band_start);
    return {((band_start + within % width) * pair + side()) * BLOCK_PANELS, within / width * ROWS};
  }

  // Panels past the end repeat the last one, so that their metadata is valid. They are never stored.
  __device__ long long tile_index(int panel, int tile) const { return (long long)min(panel, panels - 1) * depth + tile; }
};

__device__ void produce(Shared& shared, const Schedule& schedule, const TensorMap& x, const char* values,
                        const char* metadata, int trigger) {
  Cursor cursor;
  const int half = schedule.side() * (ROWS / 2);
  for (int index = schedule.first(); index < schedule.count(); index += schedule.stride()) {
    const Patch patch = schedule.patch(index);
    for (int tile = schedule.first_tile; tile < schedule.end_tile; ++tile, cursor.advance()) {
      Barrier& filled = shared.filled[cursor.stage];
      shared.emptied[cursor.stage].wait(cursor.parity ^ 1);
      filled.arrive_expecting(STAGE_BYTES);
#pragma unroll
      for (int panel = 0; panel < BLOCK_PANELS; ++panel) {
        const long long at = schedule.tile_index(patch.first_panel + panel, tile);
        copy_bytes(shared.ring.values[cursor.stage][panel], values + at * TILE_VALUE_BYTES, TILE_VALUE_BYTES, filled);
        copy_bytes(shared.ring.metadata[cursor.stage][panel], metadata + at * TILE_METADATA_BYTES, TILE_METADATA_BYTES,
                   filled);
      }
      char* const rows = shared.ring.x[cursor.stage];
      if (schedule.pair == 1) {
        copy_box(rows, x, patch.first_row, tile * TILE_COLUMNS, filled);
      } else {
        broadcast_box(rows + half * TILE_DEPTH_BYTES, x, patch.first_row + half, tile * TILE_COLUMNS, filled,
                      0b11 << schedule.block_at(0, schedule.part));
      }
    }
  }
}

using Accumulators = Fragment[PANELS][OCTETS];

__device__ void multiply(Accumulators& fragments, Shared& shared, const Schedule& schedule, Cursor& cursor,
                         int warp_panel) {
  const int lane = threadIdx.x % 32;
  const auto release = [&](int stage) {
    __syncwarp();
    if (lane < schedule.pair) shared.emptied[stage].arrive_in(schedule.block_at(lane, schedule.part));
  };
  const auto fetch = [&](Metadata (&positions)[PANELS]) {
    shared.filled[cursor.stage].wait(cursor.parity);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      positions[panel] = shared.ring.metadata[cursor.stage][warp_panel + panel][threadIdx.x % 128];
  };
  const auto start = [&](Metadata (&positions)[PANELS]) {
    const auto& values = shared.ring.values[cursor.stage];
    begin_steps();
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      start_step<0>(fragments[panel], values[warp_panel + panel], positions[panel], shared.ring.x[cursor.stage]);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      start_step<1>(fragments[panel], values[warp_panel + panel], positions[panel], shared.ring.x[cursor.stage]);
    commit_steps();
  };
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) pin(fragments[panel]);
#if OVERLAP == 0
  for (int tile = schedule.first_tile; tile < schedule.end_tile; ++tile, cursor.advance()) {
    Metadata positions[PANELS];
    fetch(positions);
    start(positions);
    await_steps<0>();
    release(cursor.stage);
  }
#else
  Metadata even[PANELS], odd[PANELS];
  int previous = -1;
  const auto run = [&](Metadata (&positions)[PANELS]) {
    fetch(positions);
    start(positions);
    await_steps<1>();
    if (previous >= 0) release(previous);
    previous = cursor.stage;
    cursor.advance();
  };
#pragma unroll 1
  for (int tile = schedule.first_tile; tile < schedule.end_tile; tile += 2) {
    run(even);
    if (tile + 1 == schedule.end_tile) break;
    run(odd);
  }
  await_steps<0>();
  if (previous >= 0) release(previous);
#endif
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) pin(fragments[panel]);
}

// Each block of a split owns a run of the fragments: it receives everyone's sums of those, and stores their totals.
__device__ void add_parts_and_store(Accumulators& fragments, Shared& shared, const Schedule& schedule,
                                    const Output& output, int first_feature, int first_row) {
  const int split = schedule.split;
  sync_cluster();  // every ring is now free
  int owner = 0, slot = schedule.part;
#pragma unroll
  for (int i = 0; i < PANELS * OCTETS; ++i) {
    send(schedule.block_at(schedule.side(), owner), &shared.partials[slot][threadIdx.x], fragments[i / OCTETS][i % OCTETS]);
    if (++owner == split) owner = 0, slot += split;
  }
  sync_cluster();
#pragma unroll 1
  for (int i = schedule.part; i < PANELS * OCTETS; i += split) {
    Fragment total[1] = {};
    for (int part = 0; part < split; ++part) total[0] += shared.partials[i - schedule.part + part][threadIdx.x];
    output.store(total, first_feature + i / OCTETS * 64, first_row + i % OCTETS * 8);
  }
}

__device__ void consume(Shared& shared, const Schedule& schedule, const Output& output, int trigger) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // shows the compiler that it is uniform
  const int warp_panel = warp / 4 * PANELS;
  Cursor cursor;
  for (int index = schedule.first(); index < schedule.count(); index += schedule.stride()) {
    const Patch patch = schedule.patch(index);
    const int first_feature = (patch.first_panel + warp_panel) * 64 + warp % 4 * 16;
    Accumulators fragments = {};
    multiply(fragments, shared, schedule, cursor, warp_panel);
    if (trigger == 1 && index + schedule.stride() >= schedule.count()) let_next_kernel_start();
    if (schedule.split > 1) {
      add_parts_and_store(fragments, shared, schedule, output, first_feature, patch.first_row);
    } else {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        output.store(fragments[panel], first_feature + 64 * panel, patch.first_row);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sparse_wgmma(const __grid_constant__ TensorMap x, const char* values, const char* metadata, Result* y,
                 const Result* bias, long long bias_stride, int rows, int features, int columns, float alpha,
                 int activation, int band, int prefetch_tiles, int trigger) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Schedule schedule(rows, features, columns, band);

  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(4 * CONSUMERS * schedule.pair);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (threadIdx.x == CONSUMER_THREADS) asm volatile("prefetch.tensormap [%0];" ::"l"(&x) : "memory");
  if (threadIdx.x >= 32 && threadIdx.x < 32 + BLOCK_PANELS && prefetch_tiles) {
    const Patch patch = schedule.patch(schedule.first());
    const long long at = schedule.tile_index(patch.first_panel + threadIdx.x - 32, schedule.first_tile);
    const int tiles = min(prefetch_tiles, schedule.end_tile - schedule.first_tile);
    if (patch.first_row == 0) {
      prefetch(values + at * TILE_VALUE_BYTES, tiles * TILE_VALUE_BYTES);
      prefetch(metadata + at * TILE_METADATA_BYTES, tiles * TILE_METADATA_BYTES);
    }
  }
  if (schedule.pair > 1) sync_cluster(); else __syncthreads();
  await_earlier_kernels();
  if (trigger == 0) let_next_kernel_start();

  if (threadIdx.x >= CONSUMER_THREADS) {
    if constexpr (BORROWS_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 40 : 32));
    if (threadIdx.x == CONSUMER_THREADS) produce(shared, schedule, x, values, metadata, trigger);
    __syncwarp();
    if (trigger == 2) let_next_kernel_start();
    if (schedule.split > 1) sync_cluster(), sync_cluster();
    else if (schedule.pair > 1) sync_cluster();
  } else {
    if constexpr (BORROWS_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 232 : 160));
    if (trigger == 2) let_next_kernel_start();
    consume(shared, schedule, {y, bias, bias_stride, rows, features, alpha, activation}, trigger);
    if (schedule.split == 1 && schedule.pair > 1) sync_cluster();  // the other block may still signal this one
  }
}
