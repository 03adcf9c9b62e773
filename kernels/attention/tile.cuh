// A warp's attention over tiles of 16 cached positions, on tensor cores, with an online softmax.
//
// Scores are queries x keys, so lane (g, t) ends with column g's scores at positions 2t, 2t + 1, 2t + 8 and 2t + 9.
// That is just the second operand of values^T x weights^T, so the weights never change lanes.
#pragma once
#include "attention/merge.cuh"

template <class A, bool = A::kWide>
struct AttentionScratch {
  static constexpr int kColumns = Task<A, kStepTokens>::kColumns;
  static_assert(A::kHeadDim % kPartColumns == 0 && A::kHeadDim <= 128 && kColumns <= lesser(8, kWarps), "see the plan");
  alignas(16) u16 queries[kColumns][A::kHeadDim + 32];          // Padded against bank conflicts,
  alignas(16) float output[kWarps][kColumns][A::kHeadDim + 4];  // as is this.
  alignas(16) float max_score[kColumns][kWarps];
  alignas(16) float denominator[kColumns][kWarps];
  alignas(16) u16 own_values[kBundleNodes<A, kStepTokens>][A::kHeadDim];  // By member.
  alignas(16) u16 uncached[kStepTokens][2][A::kHeadDim];                  // Ancestors' keys and values, by node.
};

// See attention/wide.cuh.
template <class A>
struct AttentionScratch<A, true> {
  alignas(16) u16 queries[A::kGroupHeads][A::kHeadDim + 32];
  Floats<4> scores[2][kWarps][32];  // Of a round's tiles, by lane. Two sets, so that a round costs one barrier.
  alignas(16) u16 uncached[kStepTokens][A::kCacheParts][A::kHeadDim];
};

template <class A>
DEVICE AttentionScratch<A>& scratch() {
  static_assert(sizeof(AttentionScratch<A>) <= kAttentionBytes, "the plan miscounts shared memory");
  return view<AttentionScratch<A>>(shared().attention);
}

// One KV head of one layer, as a node sees it.
template <class A>
struct Cached {
  u16* keys;
  u16* values;
  int first;
  int root;  // Positions from here are a draft's ancestors, which are in AttentionScratch instead.

  DEVICE Cached(const State& state, const Node& node, const Schedule<A>& schedule, int layer, int head)
      : first(schedule.first), root(node.root_position()) {
    const Sequence& sequence = state.launch.sequences[node.sequence];
    const u64 head_values = static_cast<u64>(sequence.context + A::kDrafts * kMaxStepTokens) * A::kHeadDim;
    u16* cache = A::kDrafts ? sequence.draft_cache : stack_in<A>(sequence.cache, sequence.context);
    keys = cache + (layers_before<typename A::Stack>(layer) * A::kCacheParts * A::kKvHeads + head) * head_values;
    values = keys + (A::kCacheParts - 1) * A::kKvHeads * head_values;  // A latent serves as both.
  }
  DEVICE int position(int tile, int within) const { return first + tile * kTilePositions + within; }
  // Positions that are not cached repeat the last that is: what lies there might not be a number.
  template <int Tokens>
  DEVICE u32 offset(int tile, int within) const {
    return lesser(position(tile, within), Tokens == 1 && !A::kWide ? root - 1 : greater(root - 1, 0)) * A::kHeadDim;
  }
  DEVICE bool reaches_root(int tile) const { return position(tile, kTilePositions - 1) >= root; }

  template <int Tokens>
  DEVICE void prefetch(int tile) const {
    UNROLL for (int channel = 0; channel < A::kHeadDim; channel += 64) {
      ptx::prefetch_line((lane() < 16 ? keys : values) + offset<Tokens>(tile, lane() % 16) + channel);
    }
  }
};

DEVICE int position_in_tile(int i) { return lane() % 4 * 2 + i % 2 + i / 2 * 8; }

// `Parts` of a tile's channels, from `channel`.
template <class A, int Tokens, int Parts = A::kHeadDim / kPartColumns>
struct Tile {
  Words<4> keys[2][Parts];    // Positions g and g + 8; channels from 8t in each part.
  Words<2> values[4][Parts];  // The lane's four positions; channels from 4g in each part.

  DEVICE void load_keys(const Cached<A>& cached, int tile, int channel = 0) {
    UNROLL for (int i = 0; i < 2; i++) {
      const u16* row =
          cached.keys + cached.template offset<Tokens>(tile, lane() / 4 + 8 * i) + lane() % 4 * 8 + channel;
      UNROLL for (int part = 0; part < Parts; part++) keys[i][part] = ptx::load_relaxed<4>(row + part * kPartColumns);
    }
  }
  DEVICE void load_values(const Cached<A>& cached, int tile, int channel = 0) {
    UNROLL for (int i = 0; i < 4; i++) {
      const u16* row =
          cached.values + cached.template offset<Tokens>(tile, position_in_tile(i)) + lane() / 4 * 4 + channel;
      UNROLL for (int part = 0; part < Parts; part++) {
        values[i][part] = ptx::load_relaxed<2>(row + part * kPartColumns);
      }
    }
  }

  // Puts a draft's ancestors where they would be had they been cached. Positions past them repeat the last.
  DEVICE void patch_keys(const Cached<A>& cached, int tile, const Node& node, int channel = 0) {
    if (node.depth == 0 || !cached.reaches_root(tile)) return;
    UNROLL for (int i = 0; i < 2; i++) {
      patch(keys[i], node, cached.position(tile, lane() / 4 + 8 * i) - cached.root, 0, lane() % 4 * 8 + channel);
    }
  }
  DEVICE void patch_values(const Cached<A>& cached, int tile, const Node& node, int channel = 0) {
    if (node.depth == 0 || !cached.reaches_root(tile)) return;
    UNROLL for (int i = 0; i < 4; i++) {
      patch(values[i], node, cached.position(tile, position_in_tile(i)) - cached.root, A::kCacheParts - 1,
            lane() / 4 * 4 + channel);
    }
  }

  // As in a GEMV, the operand's upper half holds half of a part's channels and its lower half the rest.
  DEVICE void multiply_keys(Floats<4> (&dots)[2][2], int channel = 0) const {
    const u16* query =
        scratch<A>().queries[lesser(lane() / 4, Task<A, Tokens>::kColumns - 1)] + lane() % 4 * 8 + channel;
    UNROLL for (int part = 0; part < Parts; part++) {
      const auto q = view<Words<4>>(query + part * kPartColumns);
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int j = 0; j < 2; j++) {
          const Words<4>& k = keys[i][part];
          Half::mma(dots[i][j], q, {k.at[2 * j], k.at[2 * j + 1]});
        }
      }
    }
  }

 private:
  template <int N>
  static DEVICE void patch(Words<N> (&parts)[Parts], const Node& node, int depth, int which, int channel) {
    if (depth < 0) return;
    const u16* from = scratch<A>().uncached[node.ancestor(lesser(depth, node.depth - 1))][which] + channel;
    UNROLL for (int part = 0; part < Parts; part++) parts[part] = view<Words<N>>(from + part * kPartColumns);
  }
};

// In units of log2. Column g sees the first `valid` of the tile's positions.
template <class A>
DEVICE Floats<4> scaled_scores(const Floats<4> (&dots)[2][2], int valid) {
  Floats<4> scores;
  UNROLL for (int i = 0; i < 4; i++) {
    const float dot = dots[i / 2][0].at[i % 2] + dots[i / 2][1].at[2 + i % 2];
    scores.at[i] = position_in_tile(i) < valid ? dot * (A::kScoreScale * kLog2E) : kNothing;
  }
  return scores;
}
DEVICE float highest(float top, const Floats<4>& scores) {
  UNROLL for (float score : scores.at) top = fmaxf(top, score);
  return top;
}

template <class A, int Tokens, int Parts = A::kHeadDim / kPartColumns>
struct Softmax {
  static constexpr int kColumns = Task<A, Tokens>::kColumns;
  float max_score = kNothing;       // The running maximum of column g.
  float denominator = 0;            // Of column g, at this lane's positions.
  Floats<4> output[Parts][2] = {};  // Columns 2t and 2t + 1 of one channel, then of the next.

  // Returns the weights of a tile's positions. In a bundle, none of them may be `valid`.
  template <bool First>
  DEVICE Words<2> score(const Tile<A, Tokens, Parts>& tile, int valid) {
    Floats<4> dots[2][2] = {};
    tile.multiply_keys(dots);
    const Floats<4> scores = scaled_scores<A>(dots, valid);
    raise_max<First>(highest(max_score, scores));
    return weigh(scores, Task<A, Tokens>::kBundled && valid <= 0);
  }
  // To the highest `top` of the column's lanes.
  template <bool First>
  DEVICE void raise_max(float top) {
    UNROLL for (int mask = 1; mask < 4; mask *= 2) top = fmaxf(top, ptx::shuffle_xor(top, mask));
    if (!First) rescale(ptx::exp2(max_score - top));
    max_score = top;
  }
  DEVICE Words<2> weigh(Floats<4> scores, bool none = false) {
    UNROLL for (float& weight : scores.at) weight = none ? 0 : ptx::exp2(weight - max_score);
    denominator += tree_sum<4>(scores.at);
    return {Half::pack(scores.at[0], scores.at[1]), Half::pack(scores.at[2], scores.at[3])};
  }
  DEVICE void pool_denominator() {
    UNROLL for (int mask = 1; mask < 4; mask *= 2) denominator += ptx::shuffle_xor(denominator, mask);
  }

  DEVICE void accumulate(const Tile<A, Tokens, Parts>& tile, Words<2> weights) {
    UNROLL for (int part = 0; part < Parts; part++) {
      UNROLL for (int j = 0; j < 2; j++) {
        const auto v = [&](int i) { return tile.values[i][part].at[j]; };
        const Words<4> transposed = {ptx::low_halves(v(0), v(1)), ptx::high_halves(v(0), v(1)),
                                     ptx::low_halves(v(2), v(3)), ptx::high_halves(v(2), v(3))};
        Half::mma(output[part][j], transposed, weights);
      }
    }
  }

  DEVICE void store() {
    auto& to = scratch<A>();
    UNROLL for (int i = 0; i < 2; i++) {
      const int column = lane() % 4 * 2 + i;
      if (column >= kColumns) continue;
      UNROLL for (int part = 0; part < Parts; part++) {
        view<Floats<4>>(to.output[warp()][column] + part * kPartColumns + lane() / 4 * 4) = {
            output[part][0].at[i], output[part][0].at[2 + i], output[part][1].at[i], output[part][1].at[2 + i]};
      }
    }
    pool_denominator();
    if (lane() % 4 == 0 && lane() / 4 < kColumns) {
      to.max_score[lane() / 4][warp()] = max_score;
      to.denominator[lane() / 4][warp()] = denominator;
    }
  }

 private:
  DEVICE void rescale(float factor) {
    denominator *= factor;
    const float of_column[2] = {ptx::shuffle(factor, lane() % 4 * 8), ptx::shuffle(factor, lane() % 4 * 8 + 4)};
    UNROLL for (auto& part : output) { UNROLL for (int i = 0; i < 8; i++) part[i / 4].at[i % 4] *= of_column[i % 2]; }
  }
};
