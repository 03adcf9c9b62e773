// The 16-bit formats. Weights, the KV cache and the inputs of every product share one.
#pragma once
#include <ptx.cuh>

struct Bf16 {
  static constexpr int kMantissaBits = 7;
  static constexpr bool kNarrowRange = false;
  static DEVICE u32 pack(float low, float high) { return ptx::pack_bf16(low, high); }
  static DEVICE float low(u32 pair) { return ptx::from_bits(pair << 16); }
  static DEVICE float high(u32 pair) { return ptx::from_bits(pair & 0xFFFF0000u); }
  static DEVICE void mma(Floats<4>& c, Words<4> a, Words<2> b) { ptx::mma_bf16(c, a, b); }
};

struct F16 {
  static constexpr int kMantissaBits = 10;
  static constexpr bool kNarrowRange = true;  // A residual may not fit until it is scaled.
  static DEVICE u32 pack(float low, float high) { return ptx::pack_f16(low, high); }
  static DEVICE float low(u32 pair) { return ptx::widen_f16(static_cast<u16>(pair)); }
  static DEVICE float high(u32 pair) { return ptx::widen_f16(static_cast<u16>(pair >> 16)); }
  static DEVICE void mma(Floats<4>& c, Words<4> a, Words<2> b) { ptx::mma_f16(c, a, b); }
};
