// y = x W^T on `mma.sp` (sm_80 and later).
//
// The weight is the instruction's sparse operand, so x takes the narrow side, 8 rows at a time. A *team* of warps
// streams tiles through its own ring of stages. With few rows the time is that of reading the weight: a team is then
// one warp, blocks are narrow so that there are many, and a block's teams take turns along the depth.
//
// Defined by the launcher: a warp computes STRIPS strips by ROWS rows; a team is FEATURE_WARPS x ROW_WARPS warps; a
// block has TEAMS teams, with STAGES stages each.
#include "common.cuh"

constexpr int TEAM_THREADS = 32 * FEATURE_WARPS * ROW_WARPS, THREADS = TEAMS * TEAM_THREADS;
constexpr int BLOCK_STRIPS = FEATURE_WARPS * STRIPS, BLOCK_ROWS = ROW_WARPS * ROWS;
constexpr int OCTETS = ROWS / 8;
constexpr int PREFETCHED_TILES = 16;  // by a block, while the kernel before this one ends
constexpr int ROUNDS_OF_NOTICE = 4;   // how long before its end a block lets the next kernel start

struct Stage {
  char values[BLOCK_STRIPS][STRIP_VALUE_BYTES];
  Metadata metadata[BLOCK_STRIPS][32];
  char x[BLOCK_ROWS][TILE_DEPTH_BYTES];  // piece p of row r lies at p ^ (r % 8), against bank conflicts
};

union Shared {
  Stage rings[TEAMS][STAGES];
  Fragment partials[TEAMS][STRIPS * OCTETS][32];
};
static_assert(4 % STRIPS == 0, "a warp's strips lie together in one panel");
static_assert(TEAMS == 1 || TEAM_THREADS == 32, "only single warps can synchronize apart from the block");
static_assert(sizeof(Shared) == TEAMS * STAGES * sizeof(Stage), "the launcher asks for the rings' size");

// Copies `bytes` of a 16-byte piece, and fills the rest with zeros.
__device__ inline void copy_piece(void* to, const char* from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}

// A thread's share of loading its team's tiles, in order.
struct Loader {
  const char *values, *metadata, *x;  // of the next tile, for this warp's strips and this thread's first row
  long long x_stride;
  long long bytes_left;  // in a row of x, from this thread's piece on
  int rows_left, tiles_left;

  template <int BYTES>
  __device__ static void copy_strips(void* to, const char* from) {
    const int offset = 16 * (threadIdx.x % (32 * ROW_WARPS));
#pragma unroll
    for (int start = 0; start < BYTES; start += 512 * ROW_WARPS)
      if (start + offset < BYTES) copy_piece(static_cast<char*>(to) + start + offset, from + start + offset);
  }

  __device__ void load_next(Stage& stage, int warp_strip) {
    if (tiles_left > 0) {
      copy_strips<STRIPS * STRIP_VALUE_BYTES>(stage.values[warp_strip], values);
      copy_strips<STRIPS * STRIP_METADATA_BYTES>(stage.metadata[warp_strip], metadata);
      const int piece = threadIdx.x % 8, first_row = threadIdx.x % TEAM_THREADS / 8;
      const int bytes = max(0LL, min(16LL, bytes_left));
#pragma unroll
      for (int row = 0; row < BLOCK_ROWS; row += TEAM_THREADS / 8)
        if (row < rows_left)  // whatever lies in the other rows only reaches results that are not stored
          copy_piece(stage.x[first_row + row] + 16 * (piece ^ (first_row + row) % 8), x + row * x_stride, bytes);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    values += TEAMS * TILE_VALUE_BYTES, metadata += TEAMS * TILE_METADATA_BYTES, tiles_left -= TEAMS;
    x += TEAMS * TILE_DEPTH_BYTES, bytes_left -= TEAMS * TILE_DEPTH_BYTES;
  }
};

#if DTYPE == FLOAT16
#define SHAPE_AND_TYPES "m16n8k32.row.col.f32.f16.f16.f32"
#elif DTYPE == BFLOAT16
#define SHAPE_AND_TYPES "m16n8k32.row.col.f32.bf16.bf16.f32"
#elif DTYPE == FLOAT8
#define SHAPE_AND_TYPES "m16n8k64.row.col.f32.e4m3.e4m3.f32"
#else
#define SHAPE_AND_TYPES "m16n8k64.row.col.s32.s8.s8.s32"
#endif

template <int STEP>
__device__ void multiply_step(Fragment (&fragments)[STRIPS][OCTETS], const char (*values)[STRIP_VALUE_BYTES],
                              const Metadata (&metadata)[STRIPS], const char (*x)[TILE_DEPTH_BYTES]) {
  const int row = threadIdx.x % 8, matrix = threadIdx.x % 32 / 8;
  unsigned a[STRIPS][4];
#pragma unroll
  for (int strip = 0; strip < STRIPS; ++strip)
    load_matrices(a[strip], values[strip] + place_in_strip() + STEP * STEP_VALUE_BYTES);
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    unsigned b[4];
    load_matrices(b, x[8 * octet + row] + ((4 * STEP + matrix) ^ row) * 16);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      Fragment step = {};
      Sum(&d)[4] = (PROMOTES ? step : fragments[strip][octet]).sums;
      asm("mma.sp::ordered_metadata.sync.aligned." SHAPE_AND_TYPES
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
          : SUM_CONSTRAINT(d[0]), SUM_CONSTRAINT(d[1]), SUM_CONSTRAINT(d[2]), SUM_CONSTRAINT(d[3])
          : "r"(a[strip][0]), "r"(a[strip][1]), "r"(a[strip][2]), "r"(a[strip][3]), "r"(b[0]), "r"(b[1]), "r"(b[2]),
            "r"(b[3]), "r"(metadata[strip].word(STEP)), "n"(Metadata::selector(STEP)));
      if constexpr (PROMOTES) fragments[strip][octet] += step;
    }
  }
}

__device__ inline void multiply_tile(Fragment (&fragments)[STRIPS][OCTETS], const Stage& stage, int warp_strip,
                                     int warp_row) {
  Metadata positions[STRIPS];
#pragma unroll
  for (int strip = 0; strip < STRIPS; ++strip) positions[strip] = stage.metadata[warp_strip + strip][threadIdx.x % 32];
  multiply_step<0>(fragments, stage.values + warp_strip, positions, stage.x + warp_row);
  multiply_step<1>(fragments, stage.values + warp_strip, positions, stage.x + warp_row);
}

__device__ inline void add_teams_and_store(Fragment (&fragments)[STRIPS][OCTETS], Shared& shared, const Output& output,
                                           int first_feature, int first_row) {
  const int team = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();  // every ring is now free
#pragma unroll
  for (int i = 0; i < STRIPS * OCTETS; ++i) shared.partials[team][i][lane] = fragments[i / OCTETS][i % OCTETS];
  __syncthreads();
#pragma unroll 1
  for (int i = team; i < STRIPS * OCTETS; i += TEAMS) {
    Fragment total[1] = {};
#pragma unroll
    for (int part = 0; part < TEAMS; ++part) total[0] += shared.partials[part][i][lane];
    output.finish_and_store(total, first_feature + i / OCTETS * 16, first_row + i % OCTETS * 8);
  }
}

// x is (rows, columns); its address and `x_stride`, in bytes, are multiples of 16.
extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_mma(const char* x, long long x_stride, const char* values, const char* metadata, Result* y,
               const Result* bias, long long bias_stride, int rows, int features, int columns, float alpha,
               int activation, const float* x_scale, const float* weight_scale, int x_scale_step,
               int weight_scale_step) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const int team = threadIdx.x / TEAM_THREADS, member = threadIdx.x % TEAM_THREADS;
  const int warp_strip = member / 32 / ROW_WARPS * STRIPS, warp_row = member / 32 % ROW_WARPS * ROWS;
  const unsigned depth = ceil_div(columns, TILE_COLUMNS), row_blocks = ceil_div(rows, BLOCK_ROWS);
  const unsigned strip = blockIdx.x / row_blocks * BLOCK_STRIPS + warp_strip;
  const int first_row = blockIdx.x % row_blocks * BLOCK_ROWS;

  // Panels past the end repeat the last one, so that their metadata is valid. They are never stored.
  const long long strip_index = 4LL * min(strip / 4, ceil_div(features, 64) - 1) * depth + strip % 4;
  values += strip_index * STRIP_VALUE_BYTES, metadata += strip_index * STRIP_METADATA_BYTES;
  if (threadIdx.x < min(PREFETCHED_TILES, depth)) {
    prefetch(values + threadIdx.x * TILE_VALUE_BYTES, STRIPS * STRIP_VALUE_BYTES);
    prefetch(metadata + threadIdx.x * TILE_METADATA_BYTES, STRIPS * STRIP_METADATA_BYTES);
  }

  const int row = first_row + member / 8, x_offset = team * TILE_DEPTH_BYTES + member % 8 * 16;
  const int tiles = int(depth) - team;
  Loader loader{values + team * TILE_VALUE_BYTES,
                metadata + team * TILE_METADATA_BYTES,
                x + row * x_stride + x_offset,
                x_stride,
                (long long)columns * (TILE_DEPTH_BYTES / TILE_COLUMNS) - x_offset,
                rows - row,
                tiles};
  Stage* const ring = shared.rings[team];
  await_earlier_kernels();
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) loader.load_next(ring[stage], warp_strip);

  Fragment fragments[STRIPS][OCTETS] = {};
  int current = 0, vacant = STAGES - 1;
#pragma unroll 1
  for (int tiles_left = tiles; tiles_left > 0; tiles_left -= TEAMS) {
    if (tiles_left <= ROUNDS_OF_NOTICE * TEAMS) let_next_kernel_start();
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    TEAM_THREADS == 32 ? __syncwarp() : __syncthreads();
    loader.load_next(ring[vacant], warp_strip);
    multiply_tile(fragments, ring[current], warp_strip, warp_row);
    vacant = current, current = current + 1 == STAGES ? 0 : current + 1;
  }

  const Scales scales{x_scale, weight_scale, x_scale_step, weight_scale_step};
  const Output output{y, bias, bias_stride, rows, features, alpha, activation, scales};
  if constexpr (TEAMS > 1) {
    add_teams_and_store(fragments, shared, output, 16 * strip, first_row);
  } else {
#pragma unroll
    for (int i = 0; i < STRIPS; ++i) output.finish_and_store(fragments[i], 16 * (strip + i), first_row + warp_row);
  }
}
