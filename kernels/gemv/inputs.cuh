// Bringing a GEMV's input into Shared::x. Warp w multiplies K-tiles w, w + kWarps, ..., and fetches just those.
#pragma once
#include "comm/mailbox.cuh"

template <int Tokens>
constexpr int kQuads = ceil_div(Tokens, 4);  // Of four nodes each.

// Nodes n and n + 4 are read together too, so the second quad is shifted to other banks.
template <int Tokens>
DEVICE u16* input_of(int node) {
  return shared().x + (Tokens == 1 ? 0 : node * kInputPitch + node / 4 * 32);
}

// Whether Shared::x is too small for the nodes' inputs, and holds them a window at a time.
template <class M, int Tokens>
constexpr bool kWindowed = M::kColumns > (Tokens == 1 ? kWholeColumns : kInputColumns);

// The K-tiles of a matrix that the warps take from the ring at a time. The next window takes registers too, and
// so do the scales of narrow groups.
template <class M, int Tokens>
constexpr bool kDeepRounds =
    M::Format::kScaled && !kWindowed<M, Tokens> && (M::Format::kSideGroup == 0 || (Tokens == 1 && !kShortOfRegisters));
template <class M, int Tokens>
constexpr int kRoundTiles = kWarps * (kDeepRounds<M, Tokens> ? kQuantisedDepth : kDepth);

template <class M, int Tokens>
constexpr int kWindowTiles = !kWindowed<M, Tokens> ? M::kKTiles
                                                   : (Tokens == 1 ? kSingleWindowColumns : kWindowColumns) / M::kTileK /
                                                         kRoundTiles<M, Tokens> * kRoundTiles<M, Tokens>;

// `Span` columns of one vector, which one lane fetches.
struct Piece {
  int vector;
  int column;
  bool exists;
};

// How a warp's lanes cover its K-tiles in each of up to `Most` vectors, with none idle.
template <class M, int Span, int Most = 1>
struct Cover {
  static constexpr u32 kLanesPerTile = M::kTileK / Span;
  static constexpr u32 kPiecesPerVector = ceil_div(M::kKTiles, kWarps) * kLanesPerTile;

  static DEVICE constexpr int loads(int vectors) { return ceil_div(vectors * kPiecesPerVector, 32); }
  static DEVICE Piece piece(int load, int vectors = 1) {
    const u32 thread = ptx::thread(), lane = thread % 32;
    const int vector = Most == 1 ? 0 : (load * 32 + lane) / kPiecesPerVector;
    const u32 turn = load * (32 / kLanesPerTile) + lane / kLanesPerTile - vector * (kPiecesPerVector / kLanesPerTile);
    const int k_tile = turn * kWarps + thread / 32, column = k_tile * M::kTileK + lane % kLanesPerTile * Span;
    const bool exists =
        Most == 1 ? load + 1 < loads(1) || k_tile < M::kKTiles : vector < vectors && k_tile < M::kKTiles;
    return {lesser(vector, vectors - 1), column, exists};
  }
};

// The other way, for several nodes: a lane keeps to one node, and takes the same columns of each of its warp's parts.
// So its addresses differ by constants. This is how far a part lies past the warp's first.
template <class M>
DEVICE constexpr int part_offset(int part) {
  return part / M::kParts * kWarps * M::kTileK + part % M::kParts * kPartColumns;
}

// What a warp's sums must still be multiplied by: a lane's are those of node lane % 4, then of that + 4.
using Factors = Floats<2>;

// What loading an input returns. `settle` finishes its work, where the GEMV can overlap that with its own.
struct Unscaled {
  DEVICE Factors settle() const { return {1, 1}; }
};

// An input that an earlier GEMV has settled.
struct Reused {
  Factors factors;

  DEVICE Factors settle() const { return factors; }
};
