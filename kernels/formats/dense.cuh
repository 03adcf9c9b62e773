// Weights in the model's own 16 bits. Every weight format has this interface: it lays out one K-tile of a tile, and
// turns a lane's share of that into a tensor-core `operand`, or back into 16-bit `weights` in the same order.
// Lane (g, t) has two of the tile's 16 rows, and eight columns from 8t in each part of 32.
#pragma once
#include "formats/values.cuh"

// A matrix's rows in plain order, on their way into the streams.
struct PlainRows {
  char* values;          // 16-bit weights, or one code a byte.
  u16* scales;           // These two are as monokernel/weights/formats/matrix.py describes them:
  unsigned char* bytes;  // zero points, or multiples of the scales.
};

// What a format loads from, when that is not the ring.
struct GlobalMemory {
  const char* base;

  template <int N>
  DEVICE Words<N> read(u32 offset) const {
    return view<Words<N>>(base + offset);
  }
  DEVICE u32 read_half(u32 offset) const { return view<u16>(base + offset); }
};

// An operand takes a row's pairs of columns in the order 0, 2, 1, 3. This is its own inverse.
DEVICE Words<4> operand_order(const Words<4>& w) { return {w.at[0], w.at[2], w.at[1], w.at[3]}; }

// A K-tile is its rows one after another, each already in operand order.
struct Dense {
  static constexpr int kParts = 1;
  static constexpr int kPieceBytes = 64;  // One row of one K-tile.
  static constexpr bool kScaled = false;  // See grouped.cuh,
  static constexpr int kSideGroup = 0;    // and blocks.cuh.
  static constexpr int kScaleWords = 0;   // That a lane holds.
  static constexpr int kUnitExponent = 0;
  Words<4> halves[2];

  static DEVICE constexpr int halves_for(int rows) { return rows > 8 ? 2 : 1; }
  static DEVICE constexpr u32 k_tile_bytes(int rows) { return rows * kPieceBytes; }
  static DEVICE int row(int lane, int half) { return lane / 4 + 8 * half; }

  // `k_tile` is an offset, and `index` counts the K-tiles before it. Rows past a short tile's end read as other data;
  // their sums are dropped.
  template <int Halves, class Memory>
  DEVICE void load(const Memory& memory, u32 k_tile, int, int lane, [[maybe_unused]] u32 index) {
    UNROLL for (int half = 0; half < Halves; half++) {
      halves[half] = memory.template read<4>(k_tile + half * 512 + lane * 16);
    }
  }
  // With the rows that a quantised format gives a lane.
  DEVICE void load_neighbours(const GlobalMemory& memory, u32 k_tile, int, int lane) {
    UNROLL for (int half = 0; half < 2; half++) {
      halves[half] = memory.read<4>(k_tile + (lane / 4 * 2 + half) * kPieceBytes + lane % 4 * 16);
    }
  }
  DEVICE Words<4> operand(int half, int) const { return halves[half]; }
  DEVICE Words<4> weights(int half, int) const { return halves[half]; }

  // `piece` counts the K-tiles of all rows before this one.
  static DEVICE void store(char* k_tile, int, int lane, int half, const PlainRows& from, u64 piece) {
    view<Words<4>>(k_tile + half * 512 + lane * 16) =
        operand_order(view<Words<4>>(from.values + piece * 64 + lane % 4 * 16));
  }
};

// Two such K-tiles as one, for a matrix that is quantised elsewhere: see pipeline/mixed.cuh.
struct WideDense {
  static constexpr int kParts = 2, kSideGroup = 0, kScaleWords = 0, kUnitExponent = 0;
  static constexpr bool kScaled = false;
  Dense parts[2];

  static DEVICE constexpr int halves_for(int) { return 2; }
  static DEVICE constexpr u32 k_tile_bytes(int rows) { return 2 * Dense::k_tile_bytes(rows); }
  static DEVICE int row(int lane, int half) { return Dense::row(lane, half); }

  template <int, class Memory>
  DEVICE void load(const Memory& memory, u32 k_tile, int rows, int lane, u32) {
    UNROLL for (int i = 0; i < 2; i++) parts[i].load<2>(memory, k_tile + i * Dense::k_tile_bytes(rows), rows, lane, 0);
  }
  DEVICE void load_neighbours(const GlobalMemory& memory, u32 k_tile, int rows, int lane) {
    UNROLL for (int i = 0; i < 2; i++) {
      parts[i].load_neighbours(memory, k_tile + i * Dense::k_tile_bytes(rows), rows, lane);
    }
  }
  DEVICE Words<4> operand(int half, int part) const { return parts[part].halves[half]; }
  DEVICE Words<4> weights(int half, int part) const { return parts[part].halves[half]; }

  static DEVICE void store(char* k_tile, int rows, int lane, int half, const PlainRows& from, u64 piece) {
    UNROLL for (int i = 0; i < 2; i++) {
      Dense::store(k_tile + i * Dense::k_tile_bytes(rows), rows, lane, half, from, 2 * piece + i);
    }
  }
};

// A lane's eight 16-bit values of a part, from its first_column. Groups of 16 give it four in each.
template <class Format>
DEVICE Words<4> load_columns(const u16* part) {
  if constexpr (Format::kSideGroup == 16) {
    const Words<2> low = view<Words<2>>(part), high = view<Words<2>>(part + 16);
    return {low.at[0], low.at[1], high.at[0], high.at[1]};
  } else {
    return view<Words<4>>(part);
  }
}
template <class Format>
DEVICE void store_columns(char* part, const Words<4>& values) {
  if constexpr (Format::kSideGroup == 16) {
    view<Words<2>>(part) = {values.at[0], values.at[1]};
    view<Words<2>>(part + 32) = {values.at[2], values.at[3]};
  } else {
    view<Words<4>>(part) = values;
  }
}
template <class Format>
DEVICE int first_column(int lane) {
  return lane % 4 * (Format::kSideGroup == 16 ? 4 : 8);
}
