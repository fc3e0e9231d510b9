// out = sparse @ dense for halves on `wgmma` (sm_90a).
//
// Block rows are cut into *slices* of HEIGHT rows, and a thread block computes a *patch*: SLICES neighbouring slices
// by some panels of 64 columns. Reading `dense` from L2 is what takes the time. So the producers merge the slices'
// lists of blocks, and load each tile of `dense` once for all the slices that have a block there.
//
// The tensor cores compute the transpose: `dense` takes the instruction's 64 rows, and a slice its free dimension.
// Only stored blocks are multiplied.
//
// Defined by the launcher: HEIGHT; DEPTH, the columns of a block in one stage; SLICES; PANELS, of each of the CONSUMERS
// warpgroups; PRODUCERS warps; STAGES; BOX_ROWS, the height of an outbox; and RESIDENT, the thread blocks that a
// multiprocessor holds.
#include "../../cuda/hopper.cuh"
#include "../../cuda/overlap.cuh"
#include "halves.cuh"
#include "pattern.cuh"

#define SUM_CONSTRAINT "+f"

constexpr int PATCH_PANELS = CONSUMERS * PANELS, PATCH_ROWS = SLICES * HEIGHT;
constexpr int PANEL_BYTES = DEPTH * 128, SLICE_BYTES = HEIGHT * DEPTH * 2;
constexpr int BAND = 4096 / PATCH_ROWS;  // patches that lie above one another, and run at the same time
constexpr int LOOKAHEAD = 8;             // indices that a lane loads at once
constexpr unsigned NO_COLUMN = ~0u;

using Cursor = RingCursor<STAGES>;
using Accumulators = Fragment[PANELS][SLICES][HEIGHT / 8];

struct Shared {
  Outbox<BOX_ROWS, 1> outboxes[CONSUMERS];
  char dense[STAGES][PATCH_PANELS][PANEL_BYTES];
  char values[STAGES][SLICES][SLICE_BYTES];
  Barrier filled[STAGES], emptied[STAGES];
  unsigned present[STAGES];  // a bit for each slice that has a block in the stage; none ends a patch
};

struct Schedule {
  unsigned row_steps, column_steps, count;

  __device__ Schedule(const Pattern& pattern, int columns) {
    row_steps = ceil_div(pattern.block_rows * pattern.height, PATCH_ROWS);
    column_steps = ceil_div(columns, 64 * PATCH_PANELS);
    count = pattern.batch * row_steps * column_steps;
  }

  // Patches go down the rows within a band, so that those in flight share their operands in L2.
  __device__ Corner patch(unsigned index) const {
    const unsigned matrix = index / (row_steps * column_steps), in_matrix = index % (row_steps * column_steps);
    const unsigned band_start = in_matrix / (BAND * column_steps) * BAND, in_band = in_matrix % (BAND * column_steps);
    const unsigned band = min(BAND, row_steps - band_start);
    return {int(matrix), int(band_start + in_band % band) * PATCH_ROWS, int(in_band / band) * 64 * PATCH_PANELS};
  }
};

// Every producer follows the whole merge, and fills its own share of the stages. Lane s walks the list of slice s.
struct Producer {
  Shared& shared;
  const TensorMap &values, &dense;
  int number;
  Cursor cursor;

  __device__ void fill(unsigned present, Corner in_values, Corner in_dense) {
    const int stage = cursor.stage, lane = threadIdx.x % 32;
    if (unsigned(stage) % PRODUCERS == number) {
      Barrier& filled = shared.filled[stage];
      shared.emptied[stage].wait(cursor.parity ^ 1);
      __syncwarp();
      if (is_elected()) {
        shared.present[stage] = present;
        filled.arrive_expecting(present ? PATCH_PANELS * PANEL_BYTES + __popc(present) * SLICE_BYTES : 0);
#pragma unroll
        for (int panel = 0; panel < PATCH_PANELS; ++panel, in_dense.column += 64)
          if (present) copy_box(shared.dense[stage][panel], dense, in_dense, filled);
      }
      if (present >> lane & 1) copy_box(shared.values[stage][lane], values, in_values, filled);
      __syncwarp();
    }
    cursor.advance();
  }

  // Always takes the least column that heads a list. Lists that are not sorted only share fewer tiles.
  __device__ void load_patch(const Pattern& pattern, Corner patch) {
    const int lane = threadIdx.x % 32, height = pattern.height, width = pattern.width;
    const int block_row = (patch.row + lane * HEIGHT) / height, row_in_block = (patch.row + lane * HEIGHT) % height;
    Span span{0, 0};
    if (lane < SLICES && block_row < pattern.block_rows) span = pattern.span(patch.matrix, block_row);
    const Index* const list = pattern.col.data + patch.matrix * pattern.col.strides[0];
    const int end = span.end, last = max(end - 1, 0);
    int position = span.begin;
    while (true) {
      // With no test between them, all the loads are in flight at once.
      unsigned columns[LOOKAHEAD];
#pragma unroll
      for (int i = 0; i < LOOKAHEAD; ++i) columns[i] = list[min(position + i, last) * pattern.col.strides[1]];
#pragma unroll
      for (int i = 0; i < LOOKAHEAD; ++i)
        columns[i] = position + i < end ? min(columns[i], unsigned(pattern.block_columns - 1)) : NO_COLUMN;
#pragma unroll 1
      for (int turn = 0; turn < LOOKAHEAD; ++turn) {
        const unsigned column = __reduce_min_sync(~0u, columns[0]);
        if (column == NO_COLUMN) return fill(0, {}, {});
        const bool is_taken = columns[0] == column;
        const unsigned present = __ballot_sync(~0u, is_taken);
#pragma unroll 1
        for (int term = 0; term < width; term += DEPTH)
          fill(present, {patch.matrix, position * height + row_in_block, term},
               {patch.matrix, int(column) * width + term, patch.column});
        position += is_taken;
#pragma unroll
        for (int i = 1; i < LOOKAHEAD; ++i) columns[i - 1] = is_taken ? columns[i] : columns[i - 1];
      }
    }
  }
};

// Starts the tensor cores on one panel of `dense` and one slice of a block.
__device__ inline void start_slice(Fragment (&d)[HEIGHT / 8], u64 panel, u64 slice) {
#pragma unroll
  for (int step = 0; step < DEPTH / 16; ++step) {
    u64 dense = advanced(panel, step * 16 * 128), values = advanced(slice, step * 32);
    int accumulates = 1;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" TEXT(HEIGHT) "k16.f32"
                 OPERAND_TYPES " {" JOIN(NAMES_, HEIGHT) "}, %0, %1, p, 1, 1, 1, 0; }"  // `dense` is transposed
                 : "+l"(dense), "+l"(values), "+r"(accumulates), JOIN(SUMS_, HEIGHT)::"memory");
  }
}

__device__ inline void multiply(Accumulators& fragments, Shared& shared, Cursor& cursor, int first_panel) {
  const auto release = [&](int stage) {
    if (stage >= 0 && threadIdx.x % 32 == 0) shared.emptied[stage].arrive();
  };
  const u64 first_dense = describe(shared.dense[0][first_panel], 1024, 1024, 128);
  const u64 first_values = describe(shared.values, 16, 8 * 2 * DEPTH, 2 * DEPTH);
  int running = -1;  // the stage that the tensor cores may still be reading
  pin(fragments);
#pragma unroll 1
  for (;; running = cursor.stage, cursor.advance()) {
    shared.filled[cursor.stage].wait(cursor.parity);
    // The reduction shows the compiler that the whole warp takes the same branches.
    const unsigned present = __reduce_or_sync(~0u, threadIdx.x % 32 == 0 ? shared.present[cursor.stage] : 0);
    if (!present) break;
    const u64 dense = advanced(first_dense, cursor.stage * sizeof(shared.dense[0]));
    const u64 values = advanced(first_values, cursor.stage * sizeof(shared.values[0]));
#pragma unroll
    for (int four = 0; four < SLICES; four += 4) {  // a sparse patch skips most slices with one branch for four
      if (SLICES > 4 && !(present & 15 << four)) continue;
#pragma unroll
      for (int slice = four; slice < min(four + 4, SLICES); ++slice) {
        if (SLICES > 1 && !(present & 1 << slice)) continue;
        begin_steps();
#pragma unroll
        for (int i = 0; i < PANELS; ++i)
          start_slice(fragments[i][slice], advanced(dense, i * PANEL_BYTES), advanced(values, slice * SLICE_BYTES));
        commit_steps();
      }
    }
    await_steps<1>();
    release(running);
  }
  await_steps<0>();
  pin(fragments);
  release(running), release(cursor.stage);
  cursor.advance();
}

// Rounds a panel's fragments from `first_octet` on, and turns them back into rows of the result.
__device__ inline void write_box(Box<BOX_ROWS>& box, const Fragment (&panel)[SLICES][HEIGHT / 8], int first_octet) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  const unsigned place = shared_address(box.piece(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
#pragma unroll
  for (int row = 0; row < BOX_ROWS; row += 16) {
    const auto pair = [&](int i) {
      const int octet = first_octet + row / 8 + i / 2;
      const float* const sums = panel[octet / (HEIGHT / 8)][octet % (HEIGHT / 8)].sums + i % 2 * 2;
      return rounded_pair(sums[0], sums[1]);
    };
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(place + row * 128),
                 "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                 : "memory");
  }
}

__device__ void consume(Shared& shared, const Schedule& schedule, const TensorMap& out, int consumer) {
  Cursor cursor;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < schedule.count; index += gridDim.x) {
    Accumulators fragments = {};
    multiply(fragments, shared, cursor, consumer * PANELS);
    const Corner patch = schedule.patch(index);
#pragma unroll
    for (int turn = 0; turn < PANELS * PATCH_ROWS / BOX_ROWS; ++turn) {
      const int panel = turn * BOX_ROWS / PATCH_ROWS, row = turn * BOX_ROWS % PATCH_ROWS;
      const Corner corner{patch.matrix, patch.row + row, patch.column + 64 * (consumer * PANELS + panel)};
      const auto fill = [&](Box<BOX_ROWS>& box) { write_box(box, fragments[panel], row / 8); };
      shared.outboxes[consumer].store(turn, out, corner, fill);
    }
  }
  shared.outboxes[consumer].await_reads();
}

// `values` describes each matrix's blocks, stacked, in boxes of HEIGHT x DEPTH. `dense` has boxes of DEPTH x 64, and
// `out` of BOX_ROWS x 64.
extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32 * PRODUCERS, RESIDENT)
    blocks_product_wgmma(const __grid_constant__ TensorMap values, const __grid_constant__ TensorMap dense,
                         const __grid_constant__ TensorMap out, const Pattern pattern, int columns) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Schedule schedule(pattern, columns);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // shows the compiler that it is uniform

  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(4 * CONSUMERS);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (threadIdx.x == 32) prefetch_map(values), prefetch_map(dense), prefetch_map(out);
  __syncthreads();
  await_earlier_kernels();

  if (warp < 4 * CONSUMERS) return consume(shared, schedule, out, warp / 4);
  Producer producer{shared, values, dense, warp - 4 * CONSUMERS};
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < schedule.count; index += gridDim.x)
    producer.load_patch(pattern, schedule.patch(index));
  let_next_kernel_start();
}
