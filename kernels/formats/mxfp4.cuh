// MXFP4: E2M1 codes, and a power of two for each part's 32 columns, stored as its exponent byte.
#pragma once
#include "formats/codes.cuh"
#include "formats/grouped.cuh"

struct Mxfp4 : Grouped<32, 2> {
  static_assert(Half::kMantissaBits == 7, "only BF16 has the scales' range");
  static constexpr int kUnitExponent = E2m1Codes::kUnitExponent;
  static constexpr int kPartsPerScale = 1;
  Words<4> codes;  // [half][part]
  u32 exponents;   // [half][part]

  template <int, class Memory>
  DEVICE void load(const Memory& memory, u32 k_tile, int rows, int lane, u32) {
    codes = memory.template read<4>(k_tile + lane * 16);
    exponents = memory.template read<1>(k_tile + scales_at(rows, lane)).at[0];
  }
  DEVICE Words<4> operand(int half, int part) const {
    const u32 word = codes.at[2 * half + part];
    Words<4> pairs;
    UNROLL for (int i = 0; i < 4; i++) pairs.at[i] = E2m1Codes::in_word(word, i);
    return operand_order(pairs);
  }
  DEVICE float scale(int half, int part) const {
    return ptx::from_bits((exponents >> 8 * (2 * half + part) & 0xFF) << 23);
  }
  DEVICE Words<4> weights(int half, int part) const {
    const u32 both = Half::pack(scale(half, part), scale(half, part));
    Words<4> pairs = operand(half, part);
    UNROLL for (u32& pair : pairs.at) pair = Half::multiply(E2m1Codes::values(pair), both);
    return pairs;
  }

  static DEVICE void store(char* k_tile, int rows, int lane, int half, const PlainRows& from, u64 piece) {
    UNROLL for (int part = 0; part < 2; part++) {
      const Words<2> bytes = codes_of(from, piece, part, lane);
      u32 word = 0;
      UNROLL for (int i = 0; i < 4; i++) word |= E2m1Codes::into_word(apart(bytes.at[i / 2] >> i % 2 * 16), i);
      view<u32>(k_tile + lane * 16 + half * 8 + part * 4) = word;
      if (lane % 4 == 0) k_tile[scales_at(rows, lane) + 2 * half + part] = from.scales[2 * piece + part] >> 7;
    }
  }
};
