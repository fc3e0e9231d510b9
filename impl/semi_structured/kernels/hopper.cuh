// Hopper's instructions: barriers, the copy engine, clusters and `wgmma.sp`. Defined by the launcher: ROWS.
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap {
  char opaque[128];
};

// The address of the same place in the shared memory of another block of the cluster.
__device__ inline unsigned address_in(int block, const void* pointer) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(block));
  return address;
}

// True in one thread of the warp. Unlike a test of the lane, it lets the compiler keep addresses in uniform registers.
__device__ inline bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same without publishing earlier writes, which is the slow part.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void send(int block, Fragment* place, const Fragment& fragment) {
  const unsigned(&bits)[4] = reinterpret_cast<const unsigned(&)[4]>(fragment.sums);
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address_in(block, place)), "r"(bits[0]),
               "r"(bits[1]), "r"(bits[2]), "r"(bits[3])
               : "memory");
}

struct Barrier {
  unsigned long long state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  __device__ void arrive_in(int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, this)) : "memory");
  }
  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void copy_bytes(void* to, const char* from, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

__device__ inline void copy_box(void* to, const TensorMap& map, int row, int column, Barrier& done) {
  asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row),
               "r"(shared_address(&done))
               : "memory");
}

// Reads the box once and writes it to the same place in each block of the mask.
__device__ inline void broadcast_box(void* to, const TensorMap& map, int row, int column, Barrier& done,
                                     unsigned short blocks) {
  asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)), "l"(&map),
               "r"(column), "r"(row), "r"(shared_address(&done)), "h"(blocks)
               : "memory");
}

// Tells `wgmma` how an operand lies: the bytes between blocks along the depth, and between groups of 8 rows.
__device__ inline unsigned long long describe(const void* start, int depth_stride, int octet_stride, bool swizzled) {
  const unsigned low = (shared_address(start) & 0x3ffff) >> 4 | depth_stride >> 4 << 16;
  const unsigned high = octet_stride >> 4 | swizzled << 30;
  return (unsigned long long)high << 32 | low;
}

// The instruction names each of its ROWS / 2 accumulators.
#define FOUR(i) \
  SUM_CONSTRAINT(d[i].sums[0]), SUM_CONSTRAINT(d[i].sums[1]), SUM_CONSTRAINT(d[i].sums[2]), SUM_CONSTRAINT(d[i].sums[3])
#define NAMES_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define NAMES_64 NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define NAMES_96 NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define NAMES_128 NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define NAMES_160 NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
#define NAMES_192 NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define NAMES_224 NAMES_192 \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114"
#define NAMES_256 NAMES_224 \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define SUMS_32 FOUR(0), FOUR(1), FOUR(2), FOUR(3)
#define SUMS_64 SUMS_32, FOUR(4), FOUR(5), FOUR(6), FOUR(7)
#define SUMS_96 SUMS_64, FOUR(8), FOUR(9), FOUR(10), FOUR(11)
#define SUMS_128 SUMS_96, FOUR(12), FOUR(13), FOUR(14), FOUR(15)
#define SUMS_160 SUMS_128, FOUR(16), FOUR(17), FOUR(18), FOUR(19)
#define SUMS_192 SUMS_160, FOUR(20), FOUR(21), FOUR(22), FOUR(23)
#define SUMS_224 SUMS_192, FOUR(24), FOUR(25), FOUR(26), FOUR(27)
#define SUMS_256 SUMS_224, FOUR(28), FOUR(29), FOUR(30), FOUR(31)
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define TEXT_(a) #a
#define TEXT(a) TEXT_(a)

#if DTYPE == FLOAT16
#define DEPTH_AND_TYPES "k32.f32.f16.f16"
#define OPTIONS ", 1, 1, 1, 0, 0"  // accumulate; neither operand negated or transposed
#elif DTYPE == BFLOAT16
#define DEPTH_AND_TYPES "k32.f32.bf16.bf16"
#define OPTIONS ", 1, 1, 1, 0, 0"
#elif DTYPE == FLOAT8
#define DEPTH_AND_TYPES "k64.f32.e4m3.e4m3"
#define OPTIONS ", 1, 1, 1"
#else
#define DEPTH_AND_TYPES "k64.s32.s8.s8"
#define OPTIONS ", 1"
#endif

// The inputs are listed as outputs, which come first, so that their numbers do not depend on ROWS.
#define WGMMA(selector)                                                                              \
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" TEXT(ROWS) DEPTH_AND_TYPES                     \
               " {" JOIN(NAMES_, ROWS) "}, %0, %1, %2, " #selector OPTIONS ";"                       \
               : "+l"(weight), "+l"(x), "+r"(metadata), JOIN(SUMS_, ROWS)::"memory")

// Starts one step of a tile: 64 features by ROWS rows, for a warpgroup.
template <int STEP>
__device__ void start_step(Fragment (&d)[ROWS / 8], const char* values, const Metadata& positions, const char* rows) {
  unsigned long long weight = describe(values, 128, 512, false) + STEP * 256 / 16;
  unsigned long long x = describe(rows, 16, 8 * TILE_DEPTH_BYTES, true) + STEP * 64 / 16;
  unsigned metadata = positions.word(STEP);
  if constexpr (Metadata::selector(STEP) == 0) {
    WGMMA(0);
  } else {
    WGMMA(1);
  }
}

__device__ inline void begin_steps() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_steps() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
__device__ void await_steps() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving its own uses of the accumulators across this point.
__device__ inline void pin(Fragment (&d)[ROWS / 8]) { asm volatile("" : JOIN(SUMS_, ROWS)::"memory"); }
