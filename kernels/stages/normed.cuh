// Gathers the residual times a norm's weights. Dividing by the root mean square commutes with the product, so that
// waits for the sums: see inverse_rms.
#pragma once
#include "gather.cuh"

// A narrow format would overflow or underflow on a bare residual, so each warp scales its own steps.
DEVICE float range_scale(float squares) { return Half::kNarrowRange ? 16 * ptx::rsqrt(squares + 1e-20f) : kInputScale; }

// Adds up a warp's squares of one node, from all its lanes or from that node's eight.
template <int Width>
DEVICE float pool_squares(float squares, int group) {
  UNROLL for (int mask = Width == 1 ? 16 : 4; mask; mask /= 2) squares += ptx::shuffle_xor(squares, mask);
  return shared().squares[Width == 1 ? 0 : 4 * group + lane() / 8][warp()] = squares;
}

template <int Width>
struct Normed {
  float squares[kGroups<Width>];  // This lane's, for each group of nodes. A narrow format has pooled them already.

  DEVICE Factors settle() const {
    if constexpr (Half::kNarrowRange) {
      ptx::sync_warp();
      const auto undo = [](int node) { return ptx::divide(1, range_scale(shared().squares[node % Width][warp()])); };
      return {undo(lane() % 4), undo(lane() % 4 + 4)};
    } else {
      UNROLL for (int group = 0; group < kGroups<Width>; group++) pool_squares<Width>(squares[group], group);
      return {1, 1};
    }
  }
};

// Where the nodes' residuals are: in `mailbox` or, if not `posted`, in their tokens' embeddings.
struct Residuals {
  Residual mailbox;
  u32 tags;
  bool posted = true;

  // Four columns from each `piece_of(i)`, whose vectors are all `node`.
  template <int Width, int Count, class PieceOf>
  DEVICE void fetch(State& state, int node, Letter<4> (&letters)[Count], PieceOf piece_of) const {
    const u32* from = desk(state, node).residual[mailbox];
    UNROLL for (int i = 0; i < Count; i++) {
      letters[i].expect(from + piece_of(i).column, tag_of(tags, node), piece_of(i).exists);
    }
    if (posted) return receive(state, letters);
    const u64 token = node_at<Width>(state, node).token;
    UNROLL for (int i = 0; i < Count; i++) {
      Words<2> pairs = {};
      ptx::load_relaxed_if(letters[i].missing, pairs, state.launch.embedding + token * kHidden + piece_of(i).column);
      UNROLL for (int j = 0; j < 4; j++) letters[i].words.at[j] = ptx::bits(half_at(pairs, j));
    }
  }
};

DEVICE void add_squares(float& squares, const Letter<4>& letter) {
  UNROLL for (int j = 0; j < 4; j++) squares = fmaf(letter.value(j), letter.value(j), squares);
}

DEVICE void store_normed(u16* input, const Piece& piece, const Letter<4>& letter, Words<2> weights, float squares) {
  float x[4];
  UNROLL for (int j = 0; j < 4; j++) x[j] = letter.value(j) * (range_scale(squares) * half_at(weights, j));
  if (piece.exists) view<Words<2>>(input + piece.column) = {Half::pack(x[0], x[1]), Half::pack(x[2], x[3])};
}

template <class M>
DEVICE Normed<1> gather_one_normed(State& state, const Residuals& from, const u16* norm) {
  using Mine = Cover<M, 4>;
  constexpr int kLoads = Mine::loads(1);
  Piece pieces[kLoads];
  Words<2> weights[kLoads] = {};
  UNROLL for (int i = 0; i < kLoads; i++) {
    pieces[i] = Mine::piece(i);
    if (pieces[i].exists) weights[i] = ptx::load_early<2>(norm + pieces[i].column);
  }
  if (from.posted) await_announcements(state);
  Letter<4> letters[kLoads];
  from.fetch<1>(state, 0, letters, [&](int i) { return pieces[i]; });
  float squares = 0;
  UNROLL for (const Letter<4>& letter : letters) add_squares(squares, letter);
  if (Half::kNarrowRange) squares = pool_squares<1>(squares, 0);
  UNROLL for (int i = 0; i < kLoads; i++) store_normed(input_of<1>(0), pieces[i], letters[i], weights[i], squares);
  return {squares};
}

// For equal bits, a lane keeps the squares of four of gather_one_normed's lanes apart, and adds them as those do.
template <class M, int Width>
DEVICE Normed<Width> gather_several_normed(State& state, const Residuals& from, const u16* norm) {
  constexpr int kParts = ceil_div(M::kSteps, kWarps) * M::kParts;
  constexpr int kTogether = ceil_div(kParts, ceil_div(kParts, kWideLetters));
  const int own = state.warp * M::kStepColumns + state.lane % 8 * 4;
  if (from.posted) await_announcements(state);
  Normed<Width> normed = {};
  ROLLED for (int group = 0; 4 * group < state.nodes; group++) {
    const int node = 4 * group + state.lane / 8, end = node < state.nodes ? M::kColumns : 0;
    float squares = 0;
    // A narrow format needs the squares before it can store anything, so it fetches twice.
    UNROLL for (int pass = Half::kNarrowRange ? 0 : 1; pass < 2; pass++) {
      float chains[4] = {};
      UNROLL for (int first = 0; first < kParts; first += kTogether) {
        const auto piece_of = [&](int i) {
          const int column = own + part_offset<M>(first + i);
          const bool all_have = part_offset<M>(first + i) + kWarps * M::kStepColumns <= M::kColumns;
          return Piece{node, column, first + i < kParts && (all_have ? end > 0 : column < end)};
        };
        Words<2> weights[kTogether] = {};
        UNROLL for (int i = 0; i < kTogether; i++) {
          if (pass == 1 && piece_of(i).exists) weights[i] = ptx::load_early<2>(norm + piece_of(i).column);
        }
        Letter<4> letters[kTogether];
        from.fetch<Width>(state, node, letters, piece_of);
        UNROLL for (int i = 0; i < kTogether; i++) {
          add_squares(chains[(first + i) % 4], letters[i]);
          if (pass == 1) store_normed(input_of<Width>(node), piece_of(i), letters[i], weights[i], squares);
        }
      }
      squares = (chains[0] + chains[2]) + (chains[1] + chains[3]);
      if (pass == 0) squares = pool_squares<Width>(squares, group);
    }
    if (group == 0) normed.squares[0] = squares;
    if (Width > 4) normed.squares[Width > 4] = squares;
  }
  return normed;
}

template <class M, int Width>
DEVICE Normed<Width> gather_normed(State& state, const Residuals& from, const u16* norm) {
  if constexpr (Width == 1) {
    return gather_one_normed<M>(state, from, norm);
  } else {
    return gather_several_normed<M, Width>(state, from, norm);
  }
}

// Valid in the product's epilogue.
DEVICE float inverse_rms(int node) {
  return ptx::rsqrt(fmaf(tree_sum<kWarps>(shared().squares[node]), 1.0f / kTrueHidden, kRmsEps));
}
