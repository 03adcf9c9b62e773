// kernels/common/ptx.cuh for the CPU, so that g++ can run the real kernel source. It checks indexing, packing and logic.
// It has one memory order, so weak-ordering races, and speed, still need a GPU.
#pragma once
#include "standard.h"

#define __device__
#define __constant__
#define __forceinline__ inline
#define CAPPED_KERNEL(threads, blocks) void
#define KERNEL(threads) void
#define BY_VALUE const

#include "fibers.h"
#include "common/types.cuh"

namespace ptx {

inline u32 opaque(u32 x) { return x; }
inline int thread() { return emulator::current->thread; }
inline int uniform_warp() { return thread() / 32; }
inline int block() { return emulator::current->block; }
inline int block_afresh() { return block(); }
inline int grid_row() { return emulator::current->row; }
inline void* shared_memory() { return emulator::current->shared; }
inline bool shared_memory_is_in_place() { return true; }

inline u64 nanoseconds() { return emulator::nanoseconds(); }
inline u32 cycles() { return static_cast<u32>(nanoseconds()); }
IN_PLACE void relax() { wait(emulator::after_poll()); }
inline void trap() { emulator::trap(); }

template <class To, class From>
To cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
inline u32 bits(float x) { return cast<u32>(x); }
inline float from_bits(u32 x) { return cast<float>(x); }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline float divide(float a, float b) { return a / b; }
inline float log2(float x) { return std::log2(x); }
inline float exp2(float x) { return std::exp2(x); }
inline int count_bits(u32 x) { return __builtin_popcount(x); }
inline u32 low_halves(u32 a, u32 b) { return (a & 0xFFFF) | b << 16; }
inline u32 high_halves(u32 a, u32 b) { return a >> 16 | (b & 0xFFFF0000); }

inline u32 to_bf16(float x) { return x != x ? 0x7FFF : (bits(x) + 0x7FFF + (bits(x) >> 16 & 1)) >> 16; }
inline u32 to_f16(float x) {
  const u32 sign = bits(x) >> 16 & 0x8000;
  if (!(std::fabs(x) < 65520)) return x != x ? 0x7FFF : sign | 0x7C00;
  if (std::fabs(x) < 0x1p-14f) return sign | (bits(std::fabs(x) + 0.5f) - bits(0.5f));  // The sum rounds to 2**-24.
  return sign | (bits(std::fabs(x)) - (112 << 23) + 0xFFF + (bits(x) >> 13 & 1)) >> 13;
}
inline u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline u32 pack_f16(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
inline float widen_bf16(u16 half) { return from_bits(half << 16); }
inline float widen_f16(u16 half) {
  const u32 sign = (half & 0x8000) << 16, rest = (half & 0x7FFF) << 13;
  if ((half & 0x7C00) == 0) return from_bits(sign | bits((half & 0x3FF) * 0x1p-24f));
  return from_bits(sign | (rest + ((half & 0x7C00) == 0x7C00 ? 224 << 23 : 112 << 23)));
}
constexpr bool kWidensE4m3 = false;  // As on Ampere, whose way is the longer one.
u32 widen_e4m3(u16 codes);

inline u32 mask_and_set(u32 x, u32 mask, u32 set) { return (x & mask) | set; }
inline u32 fma_bf16(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) { return widen_bf16(a >> shift) * widen_bf16(b >> shift) + widen_bf16(c >> shift); };
  return pack_bf16(half(0), half(16));
}
inline u32 fma_f16(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) { return widen_f16(a >> shift) * widen_f16(b >> shift) + widen_f16(c >> shift); };
  return pack_f16(half(0), half(16));
}

IN_PLACE void mma(Floats<4>& c, Words<4> a, Words<2> b, bool bf16) {
  wait(emulator::mma(c.at, a.at, b.at, bf16));
  std::memcpy(c.at, emulator::current->sums, sizeof c);
}
IN_PLACE void mma_bf16(Floats<4>& c, Words<4> a, Words<2> b) { mma(c, a, b, true); }
IN_PLACE void mma_f16(Floats<4>& c, Words<4> a, Words<2> b) { mma(c, a, b, false); }

IN_PLACE u32 word_after(emulator::Handover handover) {
  wait(handover);
  return emulator::current->word;
}
IN_PLACE int from_lane(int x, int lane) { return word_after(emulator::shuffle(x, lane)); }
IN_PLACE float shuffle(float x, int lane) { return from_bits(from_lane(bits(x), lane)); }
IN_PLACE float shuffle_xor(float x, int mask) { return shuffle(x, thread() % 32 ^ mask); }
IN_PLACE u32 warp_max(u32 x) { return word_after(reduce(x, emulator::Reduction::kMax)); }
IN_PLACE u32 warp_add(u32 x) { return word_after(reduce(x, emulator::Reduction::kAdd)); }
IN_PLACE u32 warp_or(u32 x) { return word_after(reduce(x, emulator::Reduction::kOr)); }
IN_PLACE u32 lanes_with_same(u32 x) { return word_after(reduce(x, emulator::Reduction::kSame)); }
IN_PLACE bool warp_any(bool x) { return warp_or(x); }
IN_PLACE void sync_warp() { wait(emulator::meet_warp()); }
IN_PLACE void sync_block() { wait(emulator::meet_block()); }
template <int Threads>
IN_PLACE void sync_first() {
  wait(emulator::meet_first(Threads));
}

template <int N>
Words<N> load_relaxed(const void* from) {
  emulator::require(reinterpret_cast<u64>(from) % sizeof(Words<N>) == 0, "misaligned load");
  return view<Words<N>>(from);
}
template <int N>
void load_relaxed_if(u32 wanted, Words<N>& w, const void* from) {
  if (wanted) w = load_relaxed<N>(from);
}
template <int N>
Words<N> load_streaming(const void* from) {
  return load_relaxed<N>(from);
}
template <int N>
Words<N> load_early(const void* from) {
  return load_relaxed<N>(from);
}
inline void store_relaxed(u32* to, u32 word) { *to = word; }
inline void add_relaxed(u32* to, u32 amount) { *to += amount; }
inline void fence() {}
inline void prefetch_line(const void* from) { static_cast<void>(*static_cast<const volatile char*>(from)); }
inline u64 load_host(const u64* from) { return *static_cast<const volatile u64*>(from); }
inline void store_host(u64* to, u64 value) { *static_cast<volatile u64*>(to) = value; }
inline void fence_host() {}
inline void load_system_if(u32 wanted, u32& word, const u32* from) {
  if (wanted) word = emulator::load_from_link(from);
}
inline void store_system(u32* to, u32 word) { emulator::store_later(to, word); }
inline void fence_proxy_async() {}

struct Barrier {
  u16 count, missing, parity;
};
inline void barrier_init(u64* barrier, u32 count) { view<Barrier>(barrier) = {u16(count), u16(count), 0}; }
inline void barrier_arrive(u64* barrier) {
  Barrier& state = view<Barrier>(barrier);
  if (--state.missing == 0) state = {state.count, state.count, u16(state.parity ^ 1)};
}
inline bool barrier_test(u64* barrier, u32 parity) { return view<Barrier>(barrier).parity != parity; }
inline bool barrier_try(u64* barrier, u32 parity) { return barrier_test(barrier, parity); }

// A copy spoils its target at once and lands later, so a read that is too early or too late gives NaN.
inline void copy_later(void* to, const void* from, u32 bytes) {
  emulator::require((reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes) % 16 == 0, "misaligned copy");
  std::memset(to, 0xFF, bytes);
  emulator::copy_later(to, from, bytes);
}
inline u64 evict_first() { return 0; }
inline u64 evict_normal() { return 0; }
inline void arrive_after_copies(u64* barrier) { emulator::call_later(barrier_arrive, barrier); }
inline char* in_one_register(char* address) { return address; }
inline void copy_async(void* to, const void* from, u64 = 0) { copy_later(to, from, 16); }
IN_PLACE void wait_for_copies() {
  u64 landed = 0;
  emulator::call_later([](u64* flag) { *flag = 1; }, &landed);
  while (!landed) relax();
}
inline void tma_prefetch(const void* from, u32 bytes, u64) {
  prefetch_line(static_cast<const char*>(from) + bytes - 1);
}
inline void tma_load(void* to, const void* from, u32 bytes, u64* barrier, u64) {
  copy_later(to, from, bytes);
  arrive_after_copies(barrier);
}

}  // namespace ptx
