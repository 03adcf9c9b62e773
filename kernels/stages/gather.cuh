// Bringing a product's input into Shared::x. Warp w multiplies steps w, w + kWarps, ..., and fetches just those.
#pragma once
#include "../mail.cuh"

template <int Width>
constexpr int kGroups = ceil_div(Width, 4);  // Of four nodes, which share a tensor-core instruction.

template <int Width>
DEVICE u16* input_of(int node) {
  return shared().x + (Width == 1 ? 0 : node * kInputPitch);
}

// Quantised operands are tiny numbers. In BF16 their products would underflow, so every input is held times this.
constexpr bool kAnyScaled = LayerFormat::kScaled || MlpFormat::kScaled || HeadFormat::kScaled;
constexpr int kInputExponent = kAnyScaled && !Half::kNarrowRange ? 64 : 0;
constexpr float kInputScale = two_to(kInputExponent);

// Whether Shared::x is too small for the nodes' inputs, and holds them a window at a time.
template <class M, int Width>
constexpr bool kWindowed = Width > 1 && M::kColumns > kInputColumns;

// The steps of a matrix that the warps take from the ring at a time. The next window takes registers too.
template <class M, int Width>
constexpr int kRoundSteps = kWarps * (M::Format::kScaled && !kWindowed<M, Width> ? kQuantisedDepth : kDepth);

template <class M, int Width>
constexpr int kWindowSteps =
    kWindowed<M, Width> ? kWindowColumns / M::kStepColumns / kRoundSteps<M, Width> * kRoundSteps<M, Width> : M::kSteps;

// `Span` columns of one vector, which one lane fetches.
struct Piece {
  int vector;
  int column;
  bool exists;
};

// How a warp's lanes cover its steps in each of up to `Most` vectors, with none idle.
template <class M, int Span, int Most = 1>
struct Cover {
  static constexpr u32 kLanesPerStep = M::kStepColumns / Span;
  static constexpr u32 kPiecesPerVector = ceil_div(M::kSteps, kWarps) * kLanesPerStep;

  static DEVICE constexpr int loads(int vectors) { return ceil_div(vectors * kPiecesPerVector, 32); }
  static DEVICE Piece piece(int load, int vectors = 1) {
    const u32 thread = ptx::thread(), lane = thread % 32;
    const int vector = Most == 1 ? 0 : (load * 32 + lane) / kPiecesPerVector;
    const u32 turn = load * (32 / kLanesPerStep) + lane / kLanesPerStep - vector * (kPiecesPerVector / kLanesPerStep);
    const int step = turn * kWarps + thread / 32, column = step * M::kStepColumns + lane % kLanesPerStep * Span;
    const bool exists = Most == 1 ? load + 1 < loads(1) || step < M::kSteps : vector < vectors && step < M::kSteps;
    return {lesser(vector, vectors - 1), column, exists};
  }
};

// The other way, for several nodes: a lane keeps to one node, and takes the same columns of each of its warp's parts.
// So its addresses differ by constants. This is how far a part lies past the warp's first.
template <class M>
DEVICE constexpr int part_offset(int part) {
  return part / M::kParts * kWarps * M::kStepColumns + part % M::kParts * kPartColumns;
}

// What a warp's sums must still be multiplied by: a lane's are those of node lane % 4, then of that + 4.
using Factors = Floats<2>;

// What a gather returns. `settle` finishes its work, where the product can overlap that with its own.
struct Plain {
  DEVICE Factors settle() const { return {1, 1}; }
};

// An input that an earlier product has settled.
struct Gathered {
  Factors factors;

  DEVICE Factors settle() const { return factors; }
};
