// The codes of the formats in blocks.cuh. A lane has 16 pairs of them in a K-tile, in kBits words: one code of a pair
// in the words' lower halves, and the other at the same place in their upper halves.
#pragma once
#include "formats/dense.cuh"

// The two lowest bytes, as a pair.
DEVICE u32 apart(u32 bytes) { return (bytes & 0xFF) | (bytes & 0xFF00) << 8; }

// Whole numbers, which as operands are that many of the smallest subnormal: see int4.cuh. As many as fit lie whole in
// each half of a word. The others are pieced together from the bits that are left at the top.
template <int Bits>
struct IntegerCodes {
  static constexpr int kBits = Bits;
  static constexpr int kUnitExponent = Half::kExponentBias + Half::kMantissaBits - 1;
  static constexpr int kOddShift = Bits == 4 ? 4 : 0;  // An odd pair stays this far up, which spares its shift.

  static DEVICE u32 operand(const u32 (&words)[Bits], int pair) {
    if (pair < kWhole) {
      const int up = pair % 2 * kOddShift;
      return words[pair / kInHalf] >> (pair % kInHalf * Bits - up) & both(low_bits(Bits) << up);
    }
    u32 joined = 0;
    UNROLL for (int done = 0; done < Bits; done += kPiece) {
      const int spare = (pair - kWhole) * Bits + done, from = kInHalf * Bits + spare % kSpare;
      if (done > 0 && spare % kSpare) continue;
      const u32 mask = both(low_bits(lesser(Bits - done, 16 - from)) << done);
      const u32 moved = words[spare / kSpare] >> (from - done);
      joined = done ? ptx::mask_and_set(moved, mask, joined) : moved & mask;
    }
    return joined;
  }
  // Of one of an operand's two codes, less `zero`.
  static DEVICE float value(u32 operand, int pair, int which, int zero) {
    const u32 code = operand >> (16 * which + pair % 2 * kOddShift) & low_bits(Bits);
    return ptx::from_bits(code | 150u << 23) - ((1 << 23) + zero);
  }
  static DEVICE void put(u32 (&words)[Bits], int pair, u32 codes) {
    if (pair < kWhole) return static_cast<void>(words[pair / kInHalf] |= codes << pair % kInHalf * Bits);
    UNROLL for (int done = 0; done < Bits; done += kPiece) {
      const int spare = (pair - kWhole) * Bits + done;
      words[spare / kSpare] |= (codes >> done & both(low_bits(kPiece))) << (kInHalf * Bits + spare % kSpare);
    }
  }

 private:
  static constexpr int kInHalf = 16 / Bits, kWhole = kInHalf * Bits;
  static constexpr int kSpare = greater(1, 16 % Bits), kPiece = Bits == 6 ? 2 : 1;  // A piece lies within one word.
  static DEVICE constexpr u32 both(u32 half) { return half * 0x10001u; }
};

// E2M1. A code's bits, set at the bottom of a BF16's exponent, make its value times 2^-126. In each half of a word,
// three codes reach their place by one shift, of 0, 3 or 6. The fourth takes the bits that are left.
struct E2m1Codes {
  static constexpr int kBits = 4;
  static constexpr int kUnitExponent = 126;
  static constexpr int kOddShift = 0;

  static DEVICE u32 in_word(u32 word, int pair) {
    if (pair < 3) return word << 3 * pair & 0x81C081C0;  // The sign, and three bits of size.
    const u32 top = ptx::mask_and_set(word >> 5, 0x01000100, word << 1 & 0x80008000);
    return ptx::mask_and_set(word >> 4, 0x00C000C0, top);
  }
  static DEVICE u32 into_word(u32 codes, int pair) {
    const u32 placed = (codes & 0x00080008) << 12 | (codes & 0x00070007) << 6;
    if (pair < 3) return placed >> 3 * pair;
    return (placed & 0x80008000) >> 1 | (placed & 0x01000100) << 5 | (placed & 0x00C000C0) << 4;
  }
  static DEVICE u32 values(u32 operand) { return Bf16::multiply(operand, 0x7E807E80); }  // 2^126

  static DEVICE u32 operand(const u32 (&words)[4], int pair) { return in_word(words[pair / 4], pair % 4); }
  static DEVICE float value(u32 operand, int, int which, int) {
    return which ? Bf16::high(values(operand)) : Bf16::low(values(operand));
  }
  static DEVICE void put(u32 (&words)[4], int pair, u32 codes) { words[pair / 4] |= into_word(codes, pair % 4); }
};
