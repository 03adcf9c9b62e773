// 4-bit weights with a zero point. A code set into the mantissa of the float whose last bit is worth 1 reads as
// that float plus the code, so taking off the zero point is one exact addition.
#pragma once
#include "grouped.cuh"

struct Int4 : Grouped<32, 4> {
  static constexpr u32 kBase = (Half::kExponentBias + Half::kMantissaBits) << Half::kMantissaBits;
  Words<4> codes;   // [half][part]; pair i is nibbles i and i + 4.
  Words<2> scales;  // [half]: the scale, and above it minus (base + zero point).

  template <int, class Memory>
  DEVICE void load(const Memory& memory, u32 step, int rows, int lane) {
    codes = memory.template read<4>(step + lane * 16);
    scales = memory.template read<2>(step + scales_at(rows, lane));
  }
  DEVICE Words<4> operand(int half, int part) const {
    const u32 both = scales.at[half], scale = ptx::low_halves(both, both), offset = ptx::high_halves(both, both);
    Words<4> pairs;
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 raised = ptx::mask_and_set(codes.at[2 * half + part] >> 4 * i, 0x000F000F, kBase * 0x10001);
      pairs.at[i] = Half::multiply(Half::add(raised, offset), scale);
    }
    return operand_order(pairs);
  }

  static DEVICE void store(char* step, int rows, int lane, int half, const PlainRows& from, u64 piece) {
    UNROLL for (int part = 0; part < 2; part++) {
      const Words<2> bytes = codes_of(from, piece, part, lane);
      u32 word = 0;
      UNROLL for (int i = 0; i < 8; i++) word |= (bytes.at[i / 4] >> i % 4 * 8 & 15) << (i / 2 * 4 + i % 2 * 16);
      view<u32>(step + lane * 16 + half * 8 + part * 4) = word;
    }
    const u32 offset = 0x8000 | (kBase + from.zeros[piece]);
    if (lane % 4 == 0) view<u32>(step + scales_at(rows, lane) + 4 * half) = offset << 16 | from.scales[piece];
  }
};
