// y = x W^T on `mma.sp` (sm_80 and later).
//
// The weight is the instruction's sparse operand, so x takes the narrow side, 8 rows at a time. With few rows the
// time is that of reading the weight: blocks are narrow so that there are many, and their warps share out the depth.
//
// Defined by the launcher: a warp computes STRIPS strips by ROWS rows; a block has FEATURE_WARPS x ROW_WARPS x
// DEPTH_WARPS warps, and STAGES stages of DEPTH_WARPS tiles each.
#include "common.cuh"

constexpr int WARPS = FEATURE_WARPS * ROW_WARPS * DEPTH_WARPS, THREADS = 32 * WARPS;
constexpr int BLOCK_STRIPS = FEATURE_WARPS * STRIPS, BLOCK_ROWS = ROW_WARPS * ROWS;
constexpr int OCTETS = ROWS / 8;

struct Stage {
  char values[DEPTH_WARPS][BLOCK_STRIPS][STRIP_VALUE_BYTES];
  Metadata metadata[DEPTH_WARPS][BLOCK_STRIPS][32];
  char x[DEPTH_WARPS][BLOCK_ROWS][TILE_DEPTH_BYTES];  // piece p of row r lies at p ^ (r % 8), against bank conflicts
};

using Partials = Fragment[DEPTH_WARPS][STRIPS * OCTETS][32];
static_assert(DEPTH_WARPS == 1 || (WARPS == DEPTH_WARPS && sizeof(Partials) <= STAGES * sizeof(Stage)));

// Copies `bytes` of a 16-byte piece, and fills the rest with zeros.
__device__ inline void copy_piece(void* to, const char* from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}

// Shares out the 16-byte pieces of a [DEPTH_WARPS][LINES][LINE_BYTES] array among the block's threads.
template <int LINES, int LINE_BYTES, class Copy>
__device__ void for_each_piece(int tiles_left, Copy copy) {
  constexpr unsigned PIECES = LINE_BYTES / 16, COUNT = DEPTH_WARPS * LINES * PIECES;
#pragma unroll
  for (unsigned first = 0; first < COUNT; first += THREADS) {
    const unsigned index = first + threadIdx.x % THREADS;
    const int tile = index / (LINES * PIECES);
    if (index < COUNT && tile < tiles_left) copy(tile, int(index / PIECES % LINES), int(index % PIECES));
  }
}

__device__ inline void load_matrices(unsigned (&to)[4], const char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

#if DTYPE == FLOAT16
#define SHAPE_AND_TYPES "m16n8k32.row.col.f32.f16.f16.f32"
#elif DTYPE == BFLOAT16
#define SHAPE_AND_TYPES "m16n8k32.row.col.f32.bf16.bf16.f32"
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
    load_matrices(a[strip], values[strip] + matrix % 2 * 512 + (2 * STEP + matrix / 2) * 128 + row * 16);
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    unsigned b[4];
    load_matrices(b, x[8 * octet + row] + ((4 * STEP + matrix) ^ row) * 16);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      Sum(&d)[4] = fragments[strip][octet].sums;
      asm("mma.sp::ordered_metadata.sync.aligned." SHAPE_AND_TYPES
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
          : SUM_CONSTRAINT(d[0]), SUM_CONSTRAINT(d[1]), SUM_CONSTRAINT(d[2]), SUM_CONSTRAINT(d[3])
          : "r"(a[strip][0]), "r"(a[strip][1]), "r"(a[strip][2]), "r"(a[strip][3]), "r"(b[0]), "r"(b[1]), "r"(b[2]),
            "r"(b[3]), "r"(metadata[strip].word(STEP)), "n"(Metadata::selector(STEP)));
    }
  }
}

// x is (rows, columns); its address and `x_stride`, in bytes, are multiples of 16.
extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_mma(const char* x, long long x_stride, const char* values, const char* metadata, Result* y,
               const Result* bias, long long bias_stride, int rows, int features, int columns, float alpha,
               int activation, int prefetch_tiles, int trigger) {
  extern __shared__ __align__(128) char shared[];
  Stage* const stages = reinterpret_cast<Stage*>(shared);

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int depth_warp = warp % DEPTH_WARPS;
  const int warp_strip = warp / DEPTH_WARPS % FEATURE_WARPS * STRIPS;
  const int warp_row = warp / (DEPTH_WARPS * FEATURE_WARPS) * ROWS;

  const int depth = ceil_div(columns, TILE_COLUMNS), rounds = ceil_div(depth, DEPTH_WARPS);
  const int strips = ceil_div(features, 16), row_blocks = ceil_div(rows, BLOCK_ROWS);
  const int first_strip = blockIdx.x / row_blocks * BLOCK_STRIPS, first_row = blockIdx.x % row_blocks * BLOCK_ROWS;
  const long long row_bytes = (long long)columns * (TILE_DEPTH_BYTES / TILE_COLUMNS);

  // Strips past the end repeat the last one, so that their metadata is valid. They are never stored.
  const auto strip_index = [&](int strip, int tile) {
    const unsigned clamped = min(first_strip + strip, strips - 1);
    return ((long long)(clamped / 4) * depth + tile) * 4 + clamped % 4;
  };
  const auto load_round = [&](int round) {
    Stage& stage = stages[round % STAGES];
    const int first_tile = round * DEPTH_WARPS, tiles_left = depth - first_tile;
    for_each_piece<BLOCK_STRIPS, STRIP_VALUE_BYTES>(tiles_left, [&](int tile, int strip, int piece) {
      const char* from = values + strip_index(strip, first_tile + tile) * STRIP_VALUE_BYTES;
      copy_piece(stage.values[tile][strip] + 16 * piece, from + 16 * piece);
    });
    for_each_piece<BLOCK_STRIPS, STRIP_METADATA_BYTES>(tiles_left, [&](int tile, int strip, int piece) {
      const char* from = metadata + strip_index(strip, first_tile + tile) * STRIP_METADATA_BYTES;
      copy_piece(reinterpret_cast<char*>(stage.metadata[tile][strip]) + 16 * piece, from + 16 * piece);
    });
    for_each_piece<BLOCK_ROWS, TILE_DEPTH_BYTES>(tiles_left, [&](int tile, int row, int piece) {
      if (row >= rows - first_row) return;  // whatever lies there only reaches results that are not stored
      const long long offset = (long long)(first_tile + tile) * TILE_DEPTH_BYTES + 16 * piece;
      const int bytes = max(0LL, min(16LL, row_bytes - offset));
      copy_piece(stage.x[tile][row] + 16 * (piece ^ row % 8), x + (first_row + row) * x_stride + (bytes ? offset : 0),
                 bytes);
    });
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  if (threadIdx.x < min(prefetch_tiles, depth) && BLOCK_STRIPS <= 4 && first_strip + BLOCK_STRIPS <= strips) {
    prefetch(values + strip_index(0, threadIdx.x) * STRIP_VALUE_BYTES, BLOCK_STRIPS * STRIP_VALUE_BYTES);
    prefetch(metadata + strip_index(0, threadIdx.x) * STRIP_METADATA_BYTES, BLOCK_STRIPS * STRIP_METADATA_BYTES);
  }
  await_earlier_kernels();
  for (int round = 0; round < STAGES - 1; ++round) load_round(round);

  Fragment fragments[STRIPS][OCTETS] = {};
  for (int round = 0; round < rounds; ++round) {
    if (round == max(0, rounds - trigger)) let_next_kernel_start();
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    load_round(round + STAGES - 1);  // into the stage that every warp has just left
    if (round * DEPTH_WARPS + depth_warp < depth) {
      const Stage& stage = stages[round % STAGES];
      Metadata positions[STRIPS];
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip)
        positions[strip] = stage.metadata[depth_warp][warp_strip + strip][lane];
      multiply_step<0>(fragments, stage.values[depth_warp] + warp_strip, positions, stage.x[depth_warp] + warp_row);
      multiply_step<1>(fragments, stage.values[depth_warp] + warp_strip, positions, stage.x[depth_warp] + warp_row);
    }
  }

  const Output output{y, bias, bias_stride, rows, features, alpha, activation};
  if constexpr (DEPTH_WARPS == 1) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip)
      output.store(fragments[strip], 16 * (first_strip + warp_strip + strip), first_row + warp_row);
  } else {
    Partials& partials = *reinterpret_cast<Partials*>(shared);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < STRIPS * OCTETS; ++i) partials[warp][i][lane] = fragments[i / OCTETS][i % OCTETS];
    __syncthreads();
    for (int i = warp; i < STRIPS * OCTETS; i += WARPS) {
      Fragment total[1] = {};
#pragma unroll
      for (int part = 0; part < DEPTH_WARPS; ++part) total[0] += partials[part][i][lane];
      output.store(total, 16 * (first_strip + i / OCTETS), first_row + i % OCTETS * 8);
    }
  }
}
