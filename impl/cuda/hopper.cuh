// Hopper's instructions: barriers, the copy engine, clusters, and what surrounds a `wgmma`.
#pragma once
#include "warp.cuh"

// Describes a batch of matrices to the copy engine. See `tensor_map` of driver.py.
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

__device__ inline void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); }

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

// A place in a ring of stages, and the parity of its barriers' phase.
template <int LENGTH>
struct RingCursor {
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == LENGTH) stage = 0, parity ^= 1;
  }
};

__device__ inline void copy_bytes(void* to, const char* from, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

// Where a box starts.
struct Corner {
  int matrix, row, column;
};

#define COPY_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"

__device__ inline void copy_box(void* to, const TensorMap& map, Corner at, Barrier& done) {
  asm volatile(COPY_BOX " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)), "l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.matrix), "r"(shared_address(&done))
               : "memory");
}

// Reads the box once and writes it to the same place in each block of the mask.
__device__ inline void broadcast_box(void* to, const TensorMap& map, Corner at, Barrier& done, unsigned short blocks) {
  asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)), "l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(&done)), "h"(blocks)
               : "memory");
}

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A box of results in shared memory, with rows of 128 bytes.
template <int LINES>
struct Box {
  char bytes[LINES][128];

  // The row's 16-byte piece of this number, in the copy engine's swizzled order.
  __device__ char* piece(int row, int number) { return bytes[row] + 16 * (number ^ row % 8); }
};

// A warpgroup leaves its results here and goes on, while the copy engine stores those that lie within the matrix.
template <int LINES, int COUNT>
struct Outbox {
  Box<LINES> boxes[COUNT];

  // The whole warpgroup calls this, with `turn` counting up, and each thread's `fill` writes its share of a box.
  template <class Fill>
  __device__ void store(int turn, const TensorMap& map, Corner at, Fill fill) {
    Box<LINES>& box = boxes[turn % COUNT];
    await_reads<COUNT - 1>();
    sync_warpgroup();
    fill(box);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    sync_warpgroup();
    if (threadIdx.x % 128 > 0) return;
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                 "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(&box))
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

  // A block must not end while the copy engine is reading its memory.
  template <int STILL_RUNNING = 0>
  __device__ static void await_reads() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_RUNNING) : "memory");
  }
};

// Tells `wgmma` how an operand lies: the bytes between blocks along the depth, and between groups of 8 rows.
// `swizzle` is the bytes in a row of the box that the copy engine wrote, or 0 for plain 8 x 16-byte blocks.
__device__ inline unsigned long long describe(const void* start, int depth_stride, int octet_stride, int swizzle) {
  const unsigned mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : swizzle == 32 ? 3 : 0;
  const unsigned low = (shared_address(start) & 0x3ffff) >> 4 | depth_stride >> 4 << 16;
  const unsigned high = octet_stride >> 4 | mode << 30;
  return (unsigned long long)high << 32 | low;
}

// The descriptor of an operand that lies this many bytes further on.
__device__ inline unsigned long long advanced(unsigned long long descriptor, int bytes) {
  return descriptor & ~0xffffffffull | unsigned(descriptor) + bytes / 16;
}

// Keeps the compiler from moving its own uses of accumulators across this point.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ inline void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

template <class Sum>
__device__ void pin(FragmentOf<Sum>& fragment) {
#pragma unroll
  for (Sum& sum : fragment.sums) pin(sum);
}

template <class Part, int COUNT>
__device__ void pin(Part (&parts)[COUNT]) {
#pragma unroll
  for (Part& part : parts) pin(part);
}

__device__ inline void begin_steps() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_steps() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
__device__ void await_steps() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// A `wgmma` of n columns names each of its n / 2 accumulators, which are the fragments `d`. Its three other operands
// are listed as outputs too, and first, so that their numbers do not depend on n. The user defines SUM_CONSTRAINT.
#define FOUR(i) \
  SUM_CONSTRAINT(d[i].sums[0]), SUM_CONSTRAINT(d[i].sums[1]), SUM_CONSTRAINT(d[i].sums[2]), SUM_CONSTRAINT(d[i].sums[3])
#define NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define NAMES_32 NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define NAMES_48 NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define NAMES_64 NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define NAMES_80 NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define NAMES_96 NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define NAMES_112 NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define NAMES_128 NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define NAMES_144 NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define NAMES_160 NAMES_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define NAMES_176 NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define NAMES_192 NAMES_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define NAMES_208 NAMES_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define NAMES_224 NAMES_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define NAMES_240 NAMES_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define NAMES_256 NAMES_240 ", %123, %124, %125, %126, %127, %128, %129, %130"
#define SUMS_16 FOUR(0), FOUR(1)
#define SUMS_32 SUMS_16, FOUR(2), FOUR(3)
#define SUMS_48 SUMS_32, FOUR(4), FOUR(5)
#define SUMS_64 SUMS_48, FOUR(6), FOUR(7)
#define SUMS_80 SUMS_64, FOUR(8), FOUR(9)
#define SUMS_96 SUMS_80, FOUR(10), FOUR(11)
#define SUMS_112 SUMS_96, FOUR(12), FOUR(13)
#define SUMS_128 SUMS_112, FOUR(14), FOUR(15)
#define SUMS_144 SUMS_128, FOUR(16), FOUR(17)
#define SUMS_160 SUMS_144, FOUR(18), FOUR(19)
#define SUMS_176 SUMS_160, FOUR(20), FOUR(21)
#define SUMS_192 SUMS_176, FOUR(22), FOUR(23)
#define SUMS_208 SUMS_192, FOUR(24), FOUR(25)
#define SUMS_224 SUMS_208, FOUR(26), FOUR(27)
#define SUMS_240 SUMS_224, FOUR(28), FOUR(29)
#define SUMS_256 SUMS_240, FOUR(30), FOUR(31)
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define TEXT_(a) #a
#define TEXT(a) TEXT_(a)
