// What the quantised formats share: a K-tile is 64 columns, and holds its rows' codes, then their scales.
// A lane has two neighbouring rows, so that one load serves both and a short tile stays tight.
//
// Expanding codes would take longer than reading them. So an operand is only their bits, moved to the bottom of 16-bit
// floats, and the scales are applied to its sums: a weight is (operand - zero) * scale * 2^kUnitExponent.
// `weights` has exactly the bits of monokernel/weights/formats' `dequantise`.
#pragma once
#include "formats/dense.cuh"

template <int CodeBytes, int ScaleBytes>
struct Grouped {
  static constexpr int kParts = 2;
  static constexpr int kPieceBytes = CodeBytes + ScaleBytes;
  static constexpr bool kScaled = true;
  static constexpr int kSideGroup = 0;
  static constexpr int kScaleWords = 2;
  static constexpr int kPartsPerScale = 2;
  static constexpr bool kHasZeros = false;
  static constexpr float kLowerWorth = 1;  // Of an operand's odd words, which make the result's lower half.

  static DEVICE constexpr int halves_for(int) { return 2; }
  static DEVICE constexpr u32 even(u32 rows) { return (rows + 1) & ~1u; }
  static DEVICE constexpr u32 k_tile_bytes(int rows) { return (even(rows) * kPieceBytes + 15) & ~15u; }
  static DEVICE int row(int lane, int half) { return lane / 4 * 2 + half; }

 protected:
  static DEVICE u32 scales_at(int rows, int lane) { return even(rows) * CodeBytes + lane / 4 * 2 * ScaleBytes; }
  static DEVICE Words<2> codes_of(const PlainRows& from, u64 piece, int part, int lane) {
    return view<Words<2>>(from.values + piece * 64 + part * 32 + lane % 4 * 8);
  }
};
