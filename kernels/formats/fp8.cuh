// E4M3 weights. A code's bits, moved to the bottom of a 16-bit float's exponent, make its value times a fixed
// power of two, subnormals included. The stored scale undoes that.
//
// In each half of a word, one code is in place already. The other takes the bits that are left, in two runs.
#pragma once
#include "formats/grouped.cuh"

struct Fp8 : Grouped<64, 2> {
  static constexpr int kUnitExponent = 0;
  Words<4> codes[2];
  u32 scales;

  template <int, class Memory>
  DEVICE void load(const Memory& memory, u32 k_tile, int rows, int lane, u32) {
    UNROLL for (int half = 0; half < 2; half++) {
      codes[half] = memory.template read<4>(k_tile + codes_at(rows, lane, half));
    }
    scales = memory.template read<1>(k_tile + scales_at(rows, lane)).at[0];
  }
  DEVICE Words<4> operand(int half, int part) const {
    Words<4> pairs;
    UNROLL for (int i = 0; i < 2; i++) {
      const u32 word = codes[half].at[2 * part + i];
      pairs.at[2 * i] = word & kPlace;
      pairs.at[2 * i + 1] = ptx::mask_and_set(word << kShift, kFirstRun, shifted(word, kSecondShift) & kSecondRun);
    }
    return operand_order(pairs);
  }
  DEVICE float scale(int half, int) const { return half ? Half::high(scales) : Half::low(scales); }
  DEVICE Words<4> weights(int half, int part) const {
    const u32 both = half ? ptx::high_halves(scales, scales) : ptx::low_halves(scales, scales);
    Words<4> pairs = operand(half, part);
    UNROLL for (u32& pair : pairs.at) pair = Half::multiply(pair, both);
    return pairs;
  }

  static DEVICE void store(char* k_tile, int rows, int lane, int half, const PlainRows& from, u64 piece) {
    UNROLL for (int part = 0; part < 2; part++) {
      Words<2> words = codes_of(from, piece, part, lane);
      UNROLL for (u32& word : words.at) {
        const u32 other = placed(word >> 16);
        word = placed(word) | (other & kFirstRun) >> kShift | shifted(other & kSecondRun, -kSecondShift);
      }
      view<Words<2>>(k_tile + codes_at(rows, lane, half) + 8 * part) = words;
    }
    const float undo = ptx::from_bits((127 + Half::kExponentBias - 7) << 23);
    if (lane % 4 == 0) {
      view<u16>(k_tile + scales_at(rows, lane) + 2 * half) = Half::pack(widen(from.scales[piece]) * undo, 0);
    }
  }

 private:
  static constexpr int kShift = Half::kMantissaBits - 3, kSecondShift = kShift == 4 ? -4 : 1;
  static constexpr u32 kPlace = (0x8000 | 0x7F << kShift) * 0x10001u;
  static constexpr u32 kFirstRun = kShift == 4 ? 0x80F080F0 : 0x3F803F80, kSecondRun = kPlace ^ kFirstRun;

  static DEVICE u32 shifted(u32 word, int left) { return left > 0 ? word << left : word >> -left; }
  // The two lowest bytes, as a pair.
  static DEVICE u32 placed(u32 bytes) {
    const u32 apart = (bytes & 0xFF) | (bytes & 0xFF00) << 8;
    return (apart & 0x007F007F) << kShift | (apart & 0x00800080) << 8;
  }
  static DEVICE u32 codes_at(int rows, int lane, int half) { return half * even(rows) * 32 + lane * 16; }
};
