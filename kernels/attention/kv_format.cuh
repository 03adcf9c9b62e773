// What the KV cache holds: the model's 16-bit floats, or E4M3 without scales.
#pragma once
#include "formats/half.cuh"

template <bool Fp8>
struct KvFormat {
  static constexpr bool kFp8 = false;
  using Code = u16;
  using Operand = Half;  // Of attention's MMAs, so of the queries and the softmax's weights too.

  static DEVICE float round(float x) { return x; }  // Storing does it.
  static DEVICE void store_pair(Code* to, float low, float high) { view<u32>(to) = Half::pack(low, high); }
  // Channels 4n to 4n + 3, as operands.
  template <int N>
  static DEVICE Words<2> quad(const Words<N>& codes, int n) {
    return {codes.at[2 * n], codes.at[2 * n + 1]};
  }
};

// A code's bits, moved to the bottom of an FP16's exponent, make its value over 256, subnormals included.
template <>
struct KvFormat<true> {
  static constexpr bool kFp8 = true;
  using Code = unsigned char;
  using Operand = F16;  // Whatever the model's dtype: cards widen E4M3 to nothing else.

  // To the nearest even, and at most 448. NaN stays NaN.
  static DEVICE float round(float x) {
    const float size = ptx::from_bits(ptx::bits(x) & 0x7FFFFFFF), capped = size > 448 ? 448 : size;
    // A sum with this has the code's last place as its own.
    const float large = fmaxf(ptx::from_bits(ptx::bits(capped) & 0x7F800000), two_to(-6)) * two_to(20);
    return ptx::from_bits(ptx::bits(capped + large - large) | (ptx::bits(x) & 0x80000000));
  }
  // Of values that have been rounded.
  static DEVICE void store_pair(Code* to, float low, float high) {
    const u32 pair = F16::pack(low * two_to(-8), high * two_to(-8));
    const u32 codes = (pair >> 7 & 0x007F007F) | (pair >> 8 & 0x00800080);
    view<u16>(to) = static_cast<u16>(codes | codes >> 8);
  }
  template <int N>
  static DEVICE Words<2> quad(const Words<N>& codes, int n) {
    const u32 word = codes.at[n];
    if constexpr (ptx::kWidensE4m3) {
      return {ptx::widen_e4m3(static_cast<u16>(word)), ptx::widen_e4m3(static_cast<u16>(word >> 16))};
    } else {
      const u32 even = widened(word << 8), odd = widened(word);
      return {ptx::low_halves(even, odd), ptx::high_halves(even, odd)};
    }
  }

 private:
  // Bytes 1 and 3. NaN's code would make 480, which alone overflows when multiplied by 137, and 0 times that is NaN.
  static DEVICE u32 widened(u32 word) {
    constexpr u32 k256 = 0x5C005C00, k256Times137 = 0x78487848;
    const u32 placed = ptx::mask_and_set(word >> 1, 0x3F803F80, word & 0x80008000);
    return ptx::fma_f16(F16::multiply(placed, k256Times137), 0, F16::multiply(placed, k256));
  }
};

// A drafter's cache is small, and stays in 16 bits.
template <class A>
using Kv = KvFormat<kFp8Cache && !A::kDrafts>;
template <class A>
using KvCode = typename Kv<A>::Code;
