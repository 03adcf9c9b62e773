// 4-bit weights with a zero point. Up to 255, the bits of an integer read as that many of the smallest subnormal. So
// two codes of a byte each need only a mask, if the upper one counts a sixteenth.
#pragma once
#include "formats/grouped.cuh"

struct Int4 : Grouped<32, 4> {
  static constexpr int kUnitExponent = Half::kExponentBias + Half::kMantissaBits - 1;
  static constexpr bool kHasZeros = true;
  static constexpr float kLowerWorth = 1.0f / 16;
  static constexpr u32 kUnits = 0x00010001;
  Words<4> codes;   // [half][part]; an operand's word i is nibbles i and i + 4.
  Words<2> scales;  // [half]: the scale, and above it minus the zero point.

  template <int, class Memory>
  DEVICE void load(const Memory& memory, u32 k_tile, int rows, int lane, u32) {
    codes = memory.template read<4>(k_tile + lane * 16);
    scales = memory.template read<2>(k_tile + scales_at(rows, lane));
  }
  DEVICE Words<4> operand(int half, int part) const {
    const u32 word = codes.at[2 * half + part];
    return {word & 0x000F000F, word & 0x00F000F0, word >> 8 & 0x000F000F, word >> 8 & 0x00F000F0};
  }
  DEVICE float scale(int half, int) const { return Half::low(scales.at[half]); }
  DEVICE float minus_zero(int half) const { return Half::high(scales.at[half]); }
  DEVICE Words<4> weights(int half, int part) const {
    // The float whose last bit is worth 1. With a code in its mantissa, it reads as their sum.
    constexpr u32 kBase = ((Half::kExponentBias + Half::kMantissaBits) << Half::kMantissaBits) * kUnits;
    const u32 both = scales.at[half], offset = Half::add(ptx::high_halves(both, both), kBase | 0x80008000);
    Words<4> pairs;
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 raised = ptx::mask_and_set(codes.at[2 * half + part] >> 4 * i, 0x000F000F, kBase);
      pairs.at[i] = Half::multiply(Half::add(raised, offset), ptx::low_halves(both, both));
    }
    return pairs;
  }

  static DEVICE void store(char* k_tile, int rows, int lane, int half, const PlainRows& from, u64 piece) {
    UNROLL for (int part = 0; part < 2; part++) {
      const Words<2> bytes = codes_of(from, piece, part, lane);
      u32 word = 0;
      UNROLL for (int i = 0; i < 8; i++) {
        word |= (bytes.at[i / 4] >> i % 4 * 8 & 15) << (i / 4 * 4 + i / 2 % 2 * 8 + i % 2 * 16);
      }
      view<u32>(k_tile + lane * 16 + half * 8 + part * 4) = word;
    }
    const u32 both = Half::pack(0, -from.bytes[piece]) | from.scales[piece];
    if (lane % 4 == 0) view<u32>(k_tile + scales_at(rows, lane) + 4 * half) = both;
  }
};
