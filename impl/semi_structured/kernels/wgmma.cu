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
// Defined by the launcher: a warpgroup computes PANELS panels by ROWS rows; CONSUMERS; STAGES; BOXES, in each
// consumer's outbox; TRANSPOSED; and RESIDENT, the blocks that a multiprocessor holds.
#include "steps.cuh"
#include "transposed.cuh"

constexpr int CONSUMER_THREADS = 128 * CONSUMERS;
constexpr int BLOCK_PANELS = CONSUMERS * PANELS;
constexpr int OCTETS = ROWS / 8;

constexpr int THREADS = CONSUMER_THREADS + 128;
constexpr int PREFETCHED_TILES = 8;  // of each panel, while the kernel before this one ends
constexpr int BOX_ROWS = 64;

// Large patches take the producers' spare registers.
constexpr bool IS_LARGE = CONSUMERS > 1 && (PANELS + PROMOTES) * ROWS >= 256;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : SPAN < ROWS ? 240 : 232;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : SPAN < ROWS ? 24 : 40;
static_assert(BLOCK_PANELS <= 4, "each panel has a producer warp");

struct Ring {
  char x[STAGES][ROWS * TILE_DEPTH_BYTES];
  char values[STAGES][BLOCK_PANELS][TILE_VALUE_BYTES];
  Metadata metadata[STAGES][BLOCK_PANELS][128];
};

struct Shared {
#if BOXES
  Outbox<BOX_ROWS, BOXES> outboxes[CONSUMERS];
#endif
  union {
    Ring ring;
    Fragment partials[sizeof(Ring) / sizeof(Fragment) / CONSUMER_THREADS][CONSUMER_THREADS];
  };
  Barrier filled[STAGES], emptied[STAGES];
};

using Cursor = RingCursor<STAGES>;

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
        copy_box(rows, x, {0, patch.first_row, tile * TILE_COLUMNS}, filled);
      } else {
        const Corner corner{0, patch.first_row + half, tile * TILE_COLUMNS};
        broadcast_box(rows + half * TILE_DEPTH_BYTES, x, corner, filled, 0b11);
      }
    }
  }
}

using Accumulators = Fragment[PANELS][OCTETS];

// The same value, which the assembler must then keep in a register. It would rather work it out from the thread's index
// for every tile, while the tensor cores wait.
__device__ inline int kept(int value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// A consumer thread's way round the ring.
struct Reader {
  Shared& shared;
  int warp_panel, in_values, in_metadata, other_block;
  unsigned long long first_values, first_x;  // descriptors, for the first stage
  Cursor cursor;

  __device__ Reader(Shared& shared, const Schedule& schedule, int warp)
      : shared(shared),
        warp_panel(warp / 4 * PANELS),
        in_values(kept(warp_panel * TILE_VALUE_BYTES + warp % 4 * STRIP_VALUE_BYTES + place_in_strip())),
        in_metadata(kept(warp_panel * TILE_METADATA_BYTES + threadIdx.x % 128 * sizeof(Metadata))),
        other_block(kept(schedule.pair > 1 && threadIdx.x % 32 == 0 ? 1 - schedule.side() : -1)),
        first_values(describe(shared.ring.values[0][warp_panel], 128, 512, 0)),
        first_x(describe(shared.ring.x, 16, 8 * TILE_DEPTH_BYTES, TILE_DEPTH_BYTES)) {}

  // Waits for the next tile, and returns its stage.
  __device__ int acquire() {
    const int stage = cursor.stage;
    shared.filled[stage].wait(cursor.parity);
    cursor.advance();
    return stage;
  }

  // Each thread has read from the stage, and says so itself. The other block of a pair writes only x, which warps read
  // whole, so one lane speaks to that.
  __device__ void release(int stage) const {
    shared.emptied[stage].arrive();
    if (other_block >= 0) shared.emptied[stage].arrive_in(other_block);
  }

  __device__ unsigned long long x(int stage) const { return advanced(first_x, stage * sizeof(shared.ring.x[0])); }

  __device__ Weight weight(int stage, int panel) const {
    const Ring& ring = shared.ring;
    const char* const metadata = reinterpret_cast<const char*>(ring.metadata[stage][panel]) + in_metadata;
    Weight weight{*reinterpret_cast<const Metadata*>(metadata),
                  advanced(first_values, stage * sizeof(ring.values[0]) + panel * TILE_VALUE_BYTES)};
    if constexpr (SPAN < ROWS) {
      load_matrices(weight.values[0], ring.values[stage][panel] + in_values);
      load_matrices(weight.values[1], ring.values[stage][panel] + in_values + STEP_VALUE_BYTES);
    }
    return weight;
  }
};

#if !PROMOTES
// Starts the tensor cores on the tile in one stage.
__device__ inline void start_tile(Accumulators& fragments, const Reader& reader, int stage) {
#if TRANSPOSED
  static_assert(PANELS == 1, "a second panel's operands would not fit in the registers");
  const Ring& ring = reader.shared.ring;
  const int panel = reader.warp_panel;
  start_transposed_tile(fragments[0], ring.values[stage][panel], ring.metadata[stage][panel], reader.x(stage));
#else
  Weight weights[PANELS];
#pragma unroll
  for (int i = 0; i < PANELS; ++i) weights[i] = reader.weight(stage, i);
  begin_steps();
#pragma unroll
  for (int i = 0; i < 2 * PANELS; ++i)
    weights[i % PANELS].start_step(i / PANELS, fragments[i % PANELS], reader.x(stage));
#endif
  commit_steps();
}

// Each tile starts before the last is done.
__device__ void multiply(Accumulators& fragments, Reader& reader, int tiles) {
  int running = -1;  // the stage that the tensor cores may still be reading
  const auto multiply_tile = [&] {
    const int stage = reader.acquire();
    start_tile(fragments, reader, stage);
    await_steps<1>();
    if (running >= 0) reader.release(running);
    running = stage;
  };

  pin(fragments);
  // Two tiles a turn, so that one still running keeps its operands in registers of their own.
#pragma unroll 1
  for (int left = tiles; left > 0; left -= 2) {
    multiply_tile();
    if (left == 1) break;
    multiply_tile();
  }
  await_steps<0>();
  if (running >= 0) reader.release(running);
  pin(fragments);
}
#else
// The tensor cores sum these tiles from zero, a span at a time. Each span is added up while they work on the next.
template <int TILES>
__device__ void add_tiles(Fragment (&totals)[OCTETS], Reader& reader) {
  constexpr int SPANS = ROWS / SPAN;
  int stages[TILES];
  Weight weights[TILES];
  Fragment sums[2][SPAN / 8];
  const auto start = [&](int span, int tile) {
    const unsigned long long x = advanced(reader.x(stages[tile]), span * SPAN * TILE_DEPTH_BYTES);
    weights[tile].start_step(0, sums[span % 2], x, tile > 0);
    weights[tile].start_step(1, sums[span % 2], x);
  };
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    stages[tile] = reader.acquire();
    weights[tile] = reader.weight(stages[tile], 0);
    begin_steps();
    start(0, tile);
    commit_steps();
  }
#pragma unroll
  for (int span = 0; span < SPANS; ++span) {
    if (span + 1 < SPANS) {
      begin_steps();
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) start(span + 1, tile);
      commit_steps();
      await_steps<1>();
    } else {
      await_steps<0>();
#pragma unroll
      for (int stage : stages) reader.release(stage);
    }
    pin(sums[span % 2]);
#pragma unroll
    for (int octet = 0; octet < SPAN / 8; ++octet) {
      Fragment& total = totals[span * SPAN / 8 + octet];
      total += sums[span % 2][octet];
      pin(total);  // or a third span would start first, in registers that we do not have
    }
  }
}

// Two tiles have as many terms as the 128 columns after which cuBLAS promotes a dense float8 sum.
__device__ void multiply(Accumulators& totals, Reader& reader, int tiles) {
  static_assert(PANELS == 1, "a second panel's totals would not fit in the registers");
#pragma unroll 1
  for (; tiles >= 2; tiles -= 2) add_tiles<2>(totals[0], reader);
  if (tiles == 1) add_tiles<1>(totals[0], reader);
}
#endif

#if BOXES
// Every block ends a patch at about the same time, and L2 is slow to take all their results. Through the outbox,
// that wait overlaps the next patch.
__device__ void store_through_outbox(Fragment (&fragments)[OCTETS], Shared& shared, const Output& output,
                                     const Terms<OCTETS>& terms, const TensorMap& y, int panel, int first_row) {
  static_assert(sizeof(Result) == 2 && PANELS == 1 && ROWS % (BOXES * BOX_ROWS) == 0, "a box is a panel wide");
  const int pair = threadIdx.x % 32 / 4, piece = threadIdx.x / 32 % 4 * 2 + pair / 4, own_row = threadIdx.x % 4 * 2;
#pragma unroll
  for (int turn = 0; turn < ROWS / BOX_ROWS; ++turn) {
    const int first_octet = turn * BOX_ROWS / 8;
    output.scale_and_bias(fragments, terms, first_octet, first_octet + BOX_ROWS / 8);
    const auto fill = [&](Box<BOX_ROWS>& box) {
      char* const places[2] = {box.piece(own_row, piece), box.piece(own_row + 1, piece)};
      Output::for_each_pair<BOX_ROWS / 8>(fragments + first_octet, [&](int row, ResultPair results) {
        reinterpret_cast<ResultPair*>(places[row % 2] + row / 8 * 8 * 128)[pair % 4] = results;
      });
    };
    shared.outboxes[threadIdx.x / 128].store(turn, y, {0, first_row + turn * BOX_ROWS, 64 * panel}, fill);
  }
}
#endif

__device__ inline void send(int block, Fragment* place, const Fragment& fragment) {
  const unsigned(&bits)[4] = reinterpret_cast<const unsigned(&)[4]>(fragment.sums);
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address_in(block, place)), "r"(bits[0]),
               "r"(bits[1]), "r"(bits[2]), "r"(bits[3])
               : "memory");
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
    output.finish_and_store(totals, first_feature + run * RUN / OCTETS * 64, first_row + run * RUN % OCTETS * 8);
  }
}

__device__ void consume(Shared& shared, const Schedule& schedule, const Output& output, const TensorMap& y, int warp) {
  Reader reader(shared, schedule, warp);
  const int warp_panel = reader.warp_panel, tiles = schedule.end_tile - schedule.first_tile;
#pragma unroll 1
  for (int index = schedule.first(); index < schedule.count(); index += schedule.stride()) {
    const Patch patch = schedule.patch(index);
    const int first_feature = (patch.first_panel + warp_panel) * 64 + warp % 4 * 16;
    Accumulators fragments = {};
    Terms<OCTETS> terms[PANELS];
#pragma unroll
    for (int i = 0; i < PANELS; ++i) terms[i] = output.load_terms<OCTETS>(first_feature + 64 * i, patch.first_row);
    multiply(fragments, reader, tiles);
    if (schedule.split > 1) {
      add_parts_and_store(fragments, shared, schedule, output, first_feature, patch.first_row);
      continue;
    }
#if BOXES
    if (output.activation == IDENTITY && output.features % 8 == 0) {  // the copy engine needs aligned rows
      store_through_outbox(fragments[0], shared, output, terms[0], y, patch.first_panel + warp_panel, patch.first_row);
      continue;
    }
#endif
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const int feature = first_feature + 64 * panel, row = patch.first_row;
      output.scale_and_bias(fragments[panel], terms[panel]);
      if (output.is_plain(feature + 16, row + ROWS)) output.store_plain(fragments[panel], feature, row);
      else output.store(fragments[panel], feature, row);
    }
  }
#if BOXES
  shared.outboxes[warp / 4].await_reads();
#endif
}

// `x` describes boxes of ROWS rows: half of that for a pair, and all the rows if there are fewer.
// `y_boxes` describes y in boxes of BOX_ROWS rows by one panel.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    sparse_wgmma(const __grid_constant__ TensorMap x, const char* values, const char* metadata, Result* y,
                 const Result* bias, long long bias_stride, int rows, int features, int columns, float alpha,
                 int activation, const float* x_scale, const float* weight_scale, int x_scale_step,
                 int weight_scale_step, int band, const __grid_constant__ TensorMap y_boxes) {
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
    prefetch_map(x);
    prefetch_weight(schedule, values, metadata, producer);
  }
  __syncthreads();
  if (schedule.pair > 1) meet_cluster();
  await_earlier_kernels();

  if (producer >= 0) {
    if constexpr (IS_LARGE) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (producer < BLOCK_PANELS && is_elected()) produce(shared, schedule, x, values, metadata, producer);
    __syncwarp();
    if (producer == 0) let_next_kernel_start();
    if (schedule.split > 1) meet_cluster(), meet_cluster();  // as the consumers do while they add up
  } else {
    if constexpr (IS_LARGE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    const Scales scales{x_scale, weight_scale, x_scale_step, weight_scale_step};
    consume(shared, schedule, {y, bias, bias_stride, rows, features, alpha, activation, scales}, y_boxes, warp);
  }
  if (schedule.pair > 1) meet_cluster();  // the other block may still be signalling this one
}
