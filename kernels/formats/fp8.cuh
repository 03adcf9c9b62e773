// E4M3 weights. A code's bits, moved to the bottom of a 16-bit float's exponent, make its value times a fixed
// power of two, subnormals included. The stored scale undoes that.
#pragma once
#include "grouped.cuh"

struct Fp8 : Grouped<64, 2> {
  Words<4> codes[2];
  u32 scales;

  template <int, class Memory>
  DEVICE void load(const Memory& memory, u32 step, int rows, int lane) {
    UNROLL for (int half = 0; half < 2; half++) {
      codes[half] = memory.template read<4>(step + codes_at(rows, lane, half));
    }
    scales = memory.template read<1>(step + scales_at(rows, lane)).at[0];
  }
  DEVICE Words<4> operand(int half, int part) const {
    constexpr int kShift = Half::kMantissaBits - 3;
    constexpr u32 kMask = (0x8000 | 0x7F << kShift) * 0x10001u;
    const u32 scale = half ? ptx::high_halves(scales, scales) : ptx::low_halves(scales, scales);
    Words<4> pairs;
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 word = codes[half].at[2 * part + i / 2];
      pairs.at[i] =
          Half::multiply((i % 2 ? ptx::extend_high_bytes(word) : ptx::extend_low_bytes(word)) << kShift & kMask, scale);
    }
    return operand_order(pairs);
  }

  static DEVICE void store(char* step, int rows, int lane, int half, const PlainRows& from, u64 piece) {
    UNROLL for (int part = 0; part < 2; part++) {
      view<Words<2>>(step + codes_at(rows, lane, half) + 8 * part) = codes_of(from, piece, part, lane);
    }
    const float undo = ptx::from_bits((127 + Half::kExponentBias - 7) << 23);
    if (lane % 4 == 0) {
      view<u16>(step + scales_at(rows, lane) + 2 * half) = Half::pack(widen(from.scales[piece]) * undo, 0);
    }
  }

 private:
  static DEVICE u32 codes_at(int rows, int lane, int half) { return half * even(rows) * 32 + lane * 16; }
};
