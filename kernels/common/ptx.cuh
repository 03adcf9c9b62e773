// Every instruction that plain C++ lacks, one wrapper each. The tests swap this one file for one that runs
// on the CPU, which is why it is included as <common/ptx.cuh>.
#pragma once
#include "common/types.cuh"

// With few enough registers for this many blocks to share an SM.
#define CAPPED_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define KERNEL(threads) CAPPED_KERNEL(threads, 1)
#define BY_VALUE const __grid_constant__

extern __shared__ __align__(128) char dynamic_shared[];

namespace ptx {

// The same value, but no work on it moves up past this point. It costs no instruction.
DEVICE u32 opaque(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Where a thread is.
DEVICE int thread() {
  // Volatile, so that addresses made from it are worked out in each stage and not held in registers throughout.
  // Each reading takes some 20 cycles.
  u32 index = opaque(threadIdx.x);
  if (!kHoldsAddresses) asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}
// For whole warps. The shuffle proves to the compiler that the lanes agree, so it branches on the result, and
// computes with it, with no reconvergence code and in uniform registers.
DEVICE int uniform_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
DEVICE int block_afresh() {
  u32 index;  // Volatile as in thread().
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}
DEVICE int block() { return kShortOfRegisters ? block_afresh() : blockIdx.x; }
DEVICE int grid_row() { return blockIdx.y; }
DEVICE u32 shared_address(const void* p) { return static_cast<u32>(__cvta_generic_to_shared(p)); }
// On Hopper the address holds the block's rank in its cluster, which takes some 30 cycles to fetch, again and again.
// With no clusters it is a constant, and the kernel checks that as it starts.
DEVICE void* shared_memory() {
  if (__CUDA_ARCH__ != 900) return dynamic_shared;
  u32 start;  // Given a literal, the compiler would no longer see which loads are neighbours.
  asm("mov.u32 %0, 1024;" : "=r"(start));
  return __builtin_assume_aligned(__cvta_shared_to_generic(start), 128);
}
DEVICE bool shared_memory_is_in_place() { return shared_address(shared_memory()) == shared_address(dynamic_shared); }

// Time.
DEVICE u32 cycles() {
  u32 now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now)::"memory");
  return now;
}
DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}
// Marks a turn of a polling loop. The GPU switches warps by itself.
DEVICE void relax() {}
DEVICE void trap() { __trap(); }

// Numbers.
DEVICE u32 bits(float x) { return __float_as_uint(x); }
DEVICE float from_bits(u32 x) { return __uint_as_float(x); }
DEVICE float rsqrt(float x) { return rsqrtf(x); }
DEVICE float divide(float a, float b) { return __fdividef(a, b); }
DEVICE float log2(float x) { return __log2f(x); }
DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE int count_bits(u32 x) { return __popc(x); }
DEVICE u32 low_halves(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
DEVICE u32 high_halves(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }
// (x & mask) | set. The compiler would make two instructions of it, since one takes a single constant.
DEVICE u32 mask_and_set(u32 x, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(set));
  return x;
}
// a * b + c on pairs, subnormals included.
DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
DEVICE u32 fma_f16(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE float widen_f16(u16 half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}
// Two E4M3 codes as a pair of FP16s, the low byte's in the low half. Ampere lacks it.
constexpr bool kWidensE4m3 = __CUDA_ARCH__ >= 890;
DEVICE u32 widen_e4m3(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// Tensor cores: c[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a: rows g, g + 8, g, g + 8 of the column pairs t, t, t + 4, t + 4
//   b: row pairs t and t + 4 of column g
//   c: columns 2t and 2t + 1 of row g, then of row g + 8
#define MMA(type)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 "                                                      \
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
               : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3]) \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]))
DEVICE void mma_bf16(Floats<4>& c, Words<4> a, Words<2> b) { MMA("bf16"); }
DEVICE void mma_f16(Floats<4>& c, Words<4> a, Words<2> b) { MMA("f16"); }
#undef MMA

// Whole warps and blocks.
DEVICE float shuffle(float x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE int from_lane(int x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(~0u, x); }
DEVICE u32 warp_add(u32 x) { return __reduce_add_sync(~0u, x); }
DEVICE u32 warp_or(u32 x) { return __reduce_or_sync(~0u, x); }
DEVICE u32 lanes_with_same(u32 x) { return __match_any_sync(~0u, x); }
DEVICE bool warp_any(bool x) { return __any_sync(~0u, x); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
template <int Threads>
DEVICE void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

// Memory that other blocks write. L1 is not coherent between SMs, so these go to L2.
// `w` stays as it is unless `wanted`; the predicate saves a branch in polling loops.
#define LOAD_IF(wanted, load) "{.reg .pred p; setp.ne.u32 p, " wanted ", 0; @p ld.relaxed.gpu.global" load ";}"
template <int N>
DEVICE void load_relaxed_if(u32 wanted, Words<N>& w, const void* from) {
  if constexpr (N == 1) {
    asm volatile(LOAD_IF("%2", ".u32 %0, [%1]") : "+r"(w.at[0]) : "l"(from), "r"(wanted) : "memory");
  } else if constexpr (N == 2) {
    asm volatile(LOAD_IF("%3", ".v2.u32 {%0,%1}, [%2]")
                 : "+r"(w.at[0]), "+r"(w.at[1])
                 : "l"(from), "r"(wanted)
                 : "memory");
  } else {
    asm volatile(LOAD_IF("%5", ".v4.u32 {%0,%1,%2,%3}, [%4]")
                 : "+r"(w.at[0]), "+r"(w.at[1]), "+r"(w.at[2]), "+r"(w.at[3])
                 : "l"(from), "r"(wanted)
                 : "memory");
  }
}
#undef LOAD_IF
template <int N>
DEVICE Words<N> load_relaxed(const void* from) {
  Words<N> w = {};
  load_relaxed_if(1, w, from);
  return w;
}
DEVICE void store_relaxed(u32* to, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}
DEVICE void add_relaxed(u32* to, u32 amount) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(to), "r"(amount) : "memory");
}
DEVICE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Memory that nobody writes during a launch. Volatile, so that a load placed before a wait stays before it.
template <int N>
DEVICE Words<N> load_early(const void* from) {
  Words<N> w;
  if constexpr (N == 1) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(w.at[0]) : "l"(from) : "memory");
  } else if constexpr (N == 2) {
    asm volatile("ld.global.v2.u32 {%0,%1}, [%2];" : "=r"(w.at[0]), "=r"(w.at[1]) : "l"(from) : "memory");
  } else {
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "l"(from)
                 : "memory");
  }
  return w;
}
DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from) : "memory"); }

// Pinned host memory.
DEVICE u64 load_host(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}
DEVICE void store_host(u64* to, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
DEVICE void fence_host() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Memory that other cards write, here or on the host. `word` stays as it is unless `wanted`.
DEVICE void load_system_if(u32 wanted, u32& word, const u32* from) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.sys.global.u32 %0, [%1];}"
               : "+r"(word)
               : "l"(from), "r"(wanted)
               : "memory");
}
DEVICE void store_system(u32* to, u32 word) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

// Orders this thread's ordinary accesses to shared memory before TMA's later ones.
DEVICE void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Barriers in shared memory (mbarrier). A phase ends once `count` arrivals, and every expected byte, are in.
DEVICE void barrier_init(u64* barrier, u32 count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
  fence_proxy_async();  // TMA must see it too.
}
DEVICE void barrier_arrive(u64* barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier)) : "memory");
}
// Whether the latest phase of this parity has ended.
DEVICE bool barrier_test(u64* barrier, u32 parity) {
  u32 ended;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(ended)
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
  return ended;
}
// The same, but where the hardware can, it first sleeps a short while on the barrier.
DEVICE bool barrier_try(u64* barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  u32 ended;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(ended)
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
  return ended;
#else
  return barrier_test(barrier, parity);
#endif
}

// Copies into shared memory. Weights are read once a token, so they give way in L2 to everything else.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
DEVICE u64 evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
// As load_relaxed, for data that L2 need not keep.
template <int N>
DEVICE Words<N> load_streaming(const void* from) {
#define STREAMING "ld.relaxed.gpu.global.L2::cache_hint"
  Words<N> w;
  if constexpr (N == 1) {
    asm volatile(STREAMING ".u32 %0, [%1], %2;" : "=r"(w.at[0]) : "l"(from), "l"(evict_first()) : "memory");
  } else if constexpr (N == 2) {
    asm volatile(STREAMING ".v2.u32 {%0,%1}, [%2], %3;"
                 : "=r"(w.at[0]), "=r"(w.at[1])
                 : "l"(from), "l"(evict_first())
                 : "memory");
  } else {
    asm volatile(STREAMING ".v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "l"(from), "l"(evict_first())
                 : "memory");
  }
  return w;
#undef STREAMING
}
// TMA, on Hopper and later: arrives at the barrier, and holds its phase open until the bytes have landed.
DEVICE void tma_load(void* to, const void* from, u32 bytes, u64* barrier, u64 policy) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}
DEVICE void tma_prefetch(const void* from, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy)
               : "memory");
}
// For whole warps: the same address in shared memory, but no longer known to be a sum. Given a sum with a term that the
// warp shares, ptxas 13.0 turns copy_async into an illegal instruction.
DEVICE char* in_one_register(char* address) {
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_xor_sync(~0u, shared_address(address), 0)));
}
// Ampere and later: 16 bytes a thread. `to` must be in_one_register, plus a constant.
DEVICE void copy_async(void* to, const void* from, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "l"(policy)
               : "memory");
}
// With no policy, `to` may be any address.
DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }  // This thread's.
DEVICE void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

}  // namespace ptx
