// Brings a product's input into Shared::x. Warp w multiplies steps w, w + kWarps, ..., and fetches just those.
#pragma once
#include "../mail.cuh"

template <int Width>
DEVICE u16* input_of(int node) {
  return shared().x + (Width == 1 ? 0 : node * kInputPitch);
}

// The steps of a matrix that the warps take from the ring at a time.
template <class M>
constexpr int kRoundSteps = kWarps * (M::kParts == 1 ? kDepth : kQuantisedDepth);

// The steps of a matrix's input that Shared::x holds at once.
template <class M, int Width>
constexpr int kWindowSteps = Width == 1 || M::kColumns <= kInputColumns
                                 ? M::kSteps
                                 : kInputColumns / M::kStepColumns / kRoundSteps<M> * kRoundSteps<M>;

// `Span` columns of one vector, which one lane fetches.
struct Piece {
  int vector;
  int column;  // Within the window.
  bool exists;
};

// How a warp's lanes cover its steps of a window, in each of up to `Most` vectors: as a rule, one for each node.
template <class M, int Span, int Width = 1, int Most = Width>
struct Cover {
  static constexpr int kSteps = kWindowSteps<M, Width>;
  static constexpr u32 kLanesPerStep = M::kStepColumns / Span;
  static constexpr u32 kPiecesPerVector = ceil_div(kSteps, kWarps) * kLanesPerStep;

  static DEVICE constexpr int loads(int vectors) { return ceil_div(vectors * kPiecesPerVector, 32); }
  static DEVICE Piece piece(int load, int vectors = 1, int first_step = 0) {
    const int vector = Most == 1 ? 0 : (load * 32 + lane()) / kPiecesPerVector;
    const u32 turn = load * (32 / kLanesPerStep) + lane() / kLanesPerStep - vector * (kPiecesPerVector / kLanesPerStep);
    const int step = turn * kWarps + warp(), column = step * M::kStepColumns + lane() % kLanesPerStep * Span;
    const bool exists = Most == 1 ? load + 1 < loads(1) || step < kSteps
                                  : vector < vectors && step < kSteps && first_step + step < M::kSteps;
    return {lesser(vector, vectors - 1), column, exists};
  }
};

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

// A narrow format would overflow or underflow on a bare residual, so each warp scales its own steps.
DEVICE float range_scale(float squares) { return Half::kNarrowRange ? 16 * ptx::rsqrt(squares + 1e-20f) : 1; }

template <int Width>
struct Normed {
  static constexpr bool kSumsLate = Width == 1 && !Half::kNarrowRange;
  float squares;  // This lane's, where kSumsLate.

  DEVICE Factors settle() const {
    if (kSumsLate) shared().squares[0][warp()] = warp_sum(squares);
    if (!Half::kNarrowRange) return {1, 1};
    ptx::sync_warp();
    const auto undo = [](int node) { return ptx::divide(1, range_scale(shared().squares[node % Width][warp()])); };
    return {undo(lane() % 4), undo(lane() % 4 + 4)};
  }
};

// The residual times a norm's weights: from each node's `mailbox` or, if not `posted`, from its token's embedding.
// Dividing by the root mean square commutes with the product, so that waits for the sums: see inverse_rms.
template <class M, int Width>
DEVICE Normed<Width> gather_normed(State& state, Residual mailbox, u32 tags, const u16* norm, bool posted = true) {
  using Mine = Cover<M, 4>;  // One node's, whatever the width, since it sets the order of the squares.
  constexpr int kLoads = Mine::loads(1), kFit = kWideLetters / kLoads;
  constexpr int kTogether = lesser(Width, kFit >= 8 ? 8 : kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1);
  Words<2> weights[kLoads] = {};
  UNROLL for (int i = 0; i < kLoads; i++) {
    if (Mine::piece(i).exists) weights[i] = ptx::load_early<2>(norm + Mine::piece(i).column);
  }
  if (posted) await_announcements(state);

  const int nodes = node_count<Width>();
  float squares[kTogether];
  ROLLED for (int first = 0; first < nodes; first += kTogether) {
    Letter<4> letters[kTogether * kLoads];
    UNROLL for (int i = 0; i < kTogether * kLoads; i++) {
      const int node = first + i / kLoads;
      const Piece piece = Mine::piece(i % kLoads);
      letters[i].expect(desk(state, node).residual[mailbox] + piece.column, tag_of(tags, node),
                        piece.exists && node < nodes);
    }
    if (posted) {
      receive(state, letters);
    } else {
      UNROLL for (int i = 0; i < kTogether * kLoads; i++) {
        if (!letters[i].missing) continue;
        const u64 token = node_at<Width>(state, first + i / kLoads).token;
        const auto pairs = view<Words<2>>(state.launch.embedding + token * kHidden + Mine::piece(i % kLoads).column);
        UNROLL for (int j = 0; j < 4; j++) letters[i].words.at[j] = ptx::bits(half_at(pairs, j));
      }
    }

    UNROLL for (int n = 0; n < kTogether; n++) {
      squares[n] = 0;
      UNROLL for (int i = 0; i < 4 * kLoads; i++) {
        const float value = letters[n * kLoads + i / 4].value(i % 4);
        squares[n] = fmaf(value, value, squares[n]);
      }
      if (!Normed<Width>::kSumsLate) shared().squares[first + n][warp()] = squares[n] = warp_sum(squares[n]);
    }
    UNROLL for (int i = 0; i < kTogether * kLoads; i++) {
      const Piece piece = Mine::piece(i % kLoads);
      if (first + i / kLoads == nodes) break;
      float x[4];
      UNROLL for (int j = 0; j < 4; j++) {
        x[j] = letters[i].value(j) * range_scale(squares[i / kLoads]) * half_at(weights[i % kLoads], j);
      }
      u16* to = input_of<Width>(first + i / kLoads) + piece.column;
      if (piece.exists) view<Words<2>>(to) = {Half::pack(x[0], x[1]), Half::pack(x[2], x[3])};
    }
  }
  return {squares[0]};
}

// Valid in the product's epilogue.
DEVICE float inverse_rms(int node) {
  return ptx::rsqrt(fmaf(tree_sum<kWarps>(shared().squares[node]), 1.0f / kTrueHidden, kRmsEps));
}

// For several nodes, each one's slot `slot_of(node)`, unless that is negative. For one, all its slots, end to end.
template <int Width, class SlotOf>
DEVICE Plain gather_activations(State& state, int first_step, SlotOf slot_of) {
  constexpr int kMost = Width == 1 ? kActive : Width;
  using Mine = Cover<Down, 8, Width, kMost>;
  constexpr int kTogether = kMost == 1 ? Mine::loads(1) : lesser(kWideLetters, Mine::loads(kMost));
  const int vectors = Width == 1 ? kActive : node_count<Width>();
  ROLLED for (int first = 0; first < Mine::loads(vectors); first += kTogether) {
    Letter<4> letters[kTogether];
    UNROLL for (int i = 0; i < kTogether; i++) {
      const Piece piece = Mine::piece(first + i, vectors, first_step);
      const int node = Width == 1 ? 0 : piece.vector, slot = slot_of(piece.vector);
      const u32* from = desk(state, node).activations[greater(slot, 0)];
      letters[i].expect(from + (first_step * Down::kStepColumns + piece.column) / 2, tag_of(state.tags, node),
                        piece.exists && slot >= 0);
    }
    receive(state, letters);
    UNROLL for (int i = 0; i < kTogether; i++) {
      const Piece piece = Mine::piece(first + i, vectors, first_step);
      const Letter<4>& got = letters[i];
      u16* to = shared().x + piece.vector * (Width == 1 ? kIntermediate : kInputPitch) + piece.column;
      if (piece.exists) view<Words<4>>(to) = {got.word(0), got.word(1), got.word(2), got.word(3)};
    }
  }
  return {};
}
