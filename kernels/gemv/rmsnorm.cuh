// Loads the residual times a norm's weights. Dividing by the root mean square commutes with the GEMV, so that
// waits for the sums: see inverse_rms.
#pragma once
#include "gemv/inputs.cuh"

// A narrow format would overflow or underflow on a bare residual, so each warp scales its own K-tiles.
template <class M>
DEVICE float range_scale(float squares) {
  return Half::kNarrowRange ? 16 * ptx::rsqrt(squares + 1e-20f) : M::kInputScale;
}

// Adds up a warp's squares of one node, from all its lanes or from that node's eight.
template <int Tokens>
DEVICE float pool_squares(float squares, int quad) {
  UNROLL for (int mask = Tokens == 1 ? 16 : 4; mask; mask /= 2) squares += ptx::shuffle_xor(squares, mask);
  return shared().squares[Tokens == 1 ? 0 : 4 * quad + lane() / 8][warp()] = squares;
}

template <class M, int Tokens>
struct Normed {
  float squares[kQuads<Tokens>];  // This lane's, for each quad of nodes. A narrow format has pooled them already.

  DEVICE Factors settle() const {
    if constexpr (Half::kNarrowRange) {
      ptx::sync_warp();
      const auto undo = [](int node) {
        return ptx::divide(1, range_scale<M>(shared().squares[node % Tokens][warp()]));
      };
      return {undo(lane() % 4), undo(lane() % 4 + 4)};
    } else {
      UNROLL for (int quad = 0; quad < kQuads<Tokens>; quad++) pool_squares<Tokens>(squares[quad], quad);
      return {1, 1};
    }
  }
};

DEVICE float scaled_embedding(float value) { return kEmbeddingScale == 1 ? value : value * kEmbeddingScale; }

// Where the nodes' residuals are: in `mailbox` or, if not `posted`, in their tokens' embeddings.
template <class A>
struct Residuals {
  Residual mailbox;
  u32 tags;
  bool posted = true;

  DEVICE void await(State& state) const {
    if (posted) await_arrivals<A>(state);
  }
  // Four columns from each `piece_of(i)`, whose vectors are all `node`.
  template <int Tokens, int Count, class PieceOf>
  DEVICE void fetch(State& state, int node, PendingLoad<4> (&pending)[Count], PieceOf piece_of) const {
    const u32* from = node_buffers<A>(state, node).residual[mailbox];
    UNROLL for (int i = 0; i < Count; i++) {
      pending[i].expect(from + piece_of(i).column, tag_of(tags, node), piece_of(i).exists);
    }
    if (posted) return receive(state, pending);
    const u64 token = node_at<A, Tokens>(state, node).token;
    const u16* embedding = A::kDrafts ? state.launch.draft_embedding : state.launch.embedding;
    UNROLL for (int i = 0; i < Count; i++) {
      Words<2> pairs = {};
      ptx::load_relaxed_if(pending[i].missing, pairs, embedding + token * kHidden + piece_of(i).column);
      UNROLL for (int j = 0; j < 4; j++) pending[i].words.at[j] =
          ptx::bits(A::kDrafts ? half_at(pairs, j) : scaled_embedding(half_at(pairs, j)));
    }
  }
};

DEVICE void add_squares(float& squares, const PendingLoad<4>& one) {
  UNROLL for (int j = 0; j < 4; j++) squares = fmaf(one.value(j), one.value(j), squares);
}

template <class M, class Weights>
DEVICE void store_normed(u16* input, const Piece& piece, const PendingLoad<4>& one, Weights weights, float squares) {
  float x[4];
  UNROLL for (int j = 0; j < 4; j++) x[j] = one.value(j) * (range_scale<M>(squares) * weights.at(j));
  if (piece.exists) view<Words<2>>(input + piece.column) = {Half::pack(x[0], x[1]), Half::pack(x[2], x[3])};
}

template <class M, class From, class Norm>
DEVICE Normed<M, 1> load_one_normed(State& state, const From& from, Norm norm) {
  using Mine = Cover<M, 4>;
  constexpr int kLoads = Mine::loads(1);
  Piece pieces[kLoads];
  NormWeights<Norm, 4> weights[kLoads];
  UNROLL for (int i = 0; i < kLoads; i++) {
    pieces[i] = Mine::piece(i);
    if (pieces[i].exists) weights[i].load(norm, pieces[i].column);
  }
  from.await(state);
  PendingLoad<4> pending[kLoads];
  from.template fetch<1>(state, 0, pending, [&](int i) { return pieces[i]; });
  float squares = 0;
  UNROLL for (const PendingLoad<4>& one : pending) add_squares(squares, one);
  if (Half::kNarrowRange) squares = pool_squares<1>(squares, 0);
  UNROLL for (int i = 0; i < kLoads; i++) store_normed<M>(input_of<1>(0), pieces[i], pending[i], weights[i], squares);
  return {squares};
}

// For equal bits, a lane keeps the squares of four of load_one_normed's lanes apart, and adds them as those do.
template <class M, int Tokens, class From, class Norm>
DEVICE Normed<M, Tokens> load_several_normed(State& state, const From& from, Norm norm) {
  constexpr int kParts = ceil_div(M::kKTiles, kWarps) * M::kParts;
  constexpr int kTogether = ceil_div(kParts, ceil_div(kParts, kMultiLoads));
  const int own = state.warp * M::kTileK + state.lane % 8 * 4;
  from.await(state);
  Normed<M, Tokens> normed = {};
  ROLLED for (int quad = 0; 4 * quad < state.nodes; quad++) {
    const int node = 4 * quad + state.lane / 8, end = node < state.nodes ? M::kColumns : 0;
    float squares = 0;
    // A narrow format needs the squares before it can store anything, so it fetches twice.
    UNROLL for (int pass = Half::kNarrowRange ? 0 : 1; pass < 2; pass++) {
      float chains[4] = {};
      UNROLL for (int first = 0; first < kParts; first += kTogether) {
        const auto piece_of = [&](int i) {
          const int column = own + part_offset<M>(first + i);
          const bool all_have = part_offset<M>(first + i) + kWarps * M::kTileK <= M::kColumns;
          return Piece{node, column, first + i < kParts && (all_have ? end > 0 : column < end)};
        };
        NormWeights<Norm, 4> weights[kTogether];
        UNROLL for (int i = 0; i < kTogether; i++) {
          if (pass == 1 && piece_of(i).exists) weights[i].load(norm, piece_of(i).column);
        }
        PendingLoad<4> pending[kTogether];
        from.template fetch<Tokens>(state, node, pending, piece_of);
        UNROLL for (int i = 0; i < kTogether; i++) {
          add_squares(chains[(first + i) % 4], pending[i]);
          if (pass == 1) store_normed<M>(input_of<Tokens>(node), piece_of(i), pending[i], weights[i], squares);
        }
      }
      squares = (chains[0] + chains[2]) + (chains[1] + chains[3]);
      if (pass == 0) squares = pool_squares<Tokens>(squares, quad);
    }
    if (quad == 0) normed.squares[0] = squares;
    if (Tokens > 4) normed.squares[Tokens > 4] = squares;
  }
  return normed;
}

template <class M, int Tokens, class From, class Norm>
DEVICE Normed<M, Tokens> load_normed(State& state, const From& from, Norm norm) {
  if constexpr (Tokens == 1) {
    return load_one_normed<M>(state, from, norm);
  } else {
    return load_several_normed<M, Tokens>(state, from, norm);
  }
}

// Valid in the GEMV's epilogue.
DEVICE float sum_of_squares(int node) { return tree_sum<kWarps>(shared().squares[node]); }
template <int Width = kTrueHidden>
DEVICE float inverse_rms(int node, float eps) {
  return ptx::rsqrt(fmaf(sum_of_squares(node), 1.0f / Width, eps));
}
