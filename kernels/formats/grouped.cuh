// What the quantised formats share: a step is 64 columns, and holds its rows' codes, then their scales.
// A lane has two neighbouring rows, so that one load serves both and a short tile stays tight.
// Operands have exactly the bits of monokernel/formats' `dequantise`.
#pragma once
#include "dense.cuh"

template <int CodeBytes, int ScaleBytes>
struct Grouped {
  static constexpr int kParts = 2;
  static constexpr int kPieceBytes = CodeBytes + ScaleBytes;

  static DEVICE constexpr int halves_for(int) { return 2; }
  static DEVICE constexpr u32 even(u32 rows) { return (rows + 1) & ~1u; }
  static DEVICE constexpr u32 step_bytes(int rows) { return (even(rows) * kPieceBytes + 15) & ~15u; }
  static DEVICE int row(int lane, int half) { return lane / 4 * 2 + half; }

 protected:
  static DEVICE u32 scales_at(int rows, int lane) { return even(rows) * CodeBytes + lane / 4 * 2 * ScaleBytes; }
  static DEVICE Words<2> codes_of(const PlainRows& from, u64 piece, int part, int lane) {
    return view<Words<2>>(from.values + piece * 64 + part * 32 + lane % 4 * 8);
  }
};
