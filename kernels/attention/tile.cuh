// A warp's attention over tiles of 16 cached positions, on tensor cores, with an online softmax.
//
// Scores are queries x keys, so lane (g, t) ends with column g's scores at positions 2t, 2t + 1, 2t + 8 and 2t + 9.
// That is just the second operand of values^T x weights^T, so the weights never change lanes.
#pragma once
#include "attention/cache.cuh"
#include "attention/merge.cuh"

template <class A>
constexpr int kQueryPitch = A::kHeadDim + (Kv<A>::kFp8 ? 8 : 32);  // Padded against bank conflicts.

template <class A, bool = A::kWide>
struct AttentionScratch {
  static constexpr int kColumns = Task<A, kStepTokens>::kColumns;
  static_assert(A::kHeadDim % kPartColumns == 0 && A::kHeadDim <= 128 && kColumns <= lesser(8, kWarps), "see the plan");
  alignas(16) u16 queries[kColumns][kQueryPitch<A>];
  alignas(16) float output[kWarps][kColumns][A::kHeadDim + 4];  // Padded too.
  alignas(16) float max_score[kColumns][kWarps];
  alignas(16) float denominator[kColumns][kWarps];
  alignas(16) u16 own_values[kBundleNodes<A, kStepTokens>][A::kHeadDim];  // By member.
  alignas(16) KvCode<A> uncached[kStepTokens][2][A::kHeadDim];            // Ancestors' keys and values, by node.
};

// See attention/wide.cuh.
template <class A>
struct AttentionScratch<A, true> {
  alignas(16) u16 queries[A::kGroupHeads][kQueryPitch<A>];
  Floats<4> scores[2][kWarps][32];  // Of a round's tiles, by lane. Two sets, so that a round costs one barrier.
  alignas(16) KvCode<A> uncached[kStepTokens][A::kCacheParts][A::kHeadDim];
};

template <class A>
DEVICE AttentionScratch<A>& scratch() {
  static_assert(sizeof(AttentionScratch<A>) <= kAttentionBytes, "the plan miscounts shared memory");
  return view<AttentionScratch<A>>(shared().attention);
}

DEVICE int position_in_tile(int i) { return lane() % 4 * 2 + i % 2 + i / 2 * 8; }

// A lane's share of one position's key or value: `Channels` in each of `Parts` parts. In FP8, neighbouring parts share
// a load, so that it still brings up to 16 bytes. That only changes which channels count as which part.
template <class A, int Parts, int Channels>
struct Row {
  static constexpr int kRun = !Kv<A>::kFp8 || Parts % 2 ? 1 : Channels == 8 || Parts % 4 ? 2 : 4;  // Parts in a load.
  static constexpr int kLaneChannels = kRun * Channels, kWords = kLaneChannels * sizeof(KvCode<A>) / 4;
  Words<kWords> runs[Parts / kRun];

  // From the lane's first.
  static DEVICE constexpr int channel(int part) { return part / kRun * kRun * kPartColumns + part % kRun * Channels; }
  DEVICE void load(const KvCode<A>* from) {
    UNROLL for (int i = 0; i < Parts / kRun; i++) {
      const KvCode<A>* run = from + channel(i * kRun);
      runs[i] = kKvStreaming ? ptx::load_streaming<kWords>(run) : ptx::load_relaxed<kWords>(run);
    }
  }
  DEVICE void read(const KvCode<A>* from) {
    UNROLL for (int i = 0; i < Parts / kRun; i++) runs[i] = view<Words<kWords>>(from + channel(i * kRun));
  }
  // The part's channels 4n to 4n + 3, as operands.
  DEVICE Words<2> quad(int part, int n = 0) const {
    return Kv<A>::quad(runs[part / kRun], part % kRun * Channels / 4 + n);
  }
};

// `Parts` of a tile's channels, from `channel`.
template <class A, int Tokens, int Parts = A::kHeadDim / kPartColumns>
struct Tile {
  using Keys = Row<A, Parts, 8>;
  using Values = Row<A, Parts, 4>;
  Keys keys[2];      // Positions g and g + 8, shared out by t.
  Values values[4];  // The lane's four positions, shared out by g.

  static DEVICE int first_of_keys() { return lane() % 4 * Keys::kLaneChannels; }
  static DEVICE int first_of_values() { return lane() / 4 * Values::kLaneChannels; }

  DEVICE void load_keys(const Cached<A>& cached, int tile, int channel = 0) {
    UNROLL for (int i = 0; i < 2; i++) {
      keys[i].load(cached.keys + cached.template offset<Tokens>(tile, lane() / 4 + 8 * i) + first_of_keys() + channel);
    }
  }
  DEVICE void load_values(const Cached<A>& cached, int tile, int channel = 0) {
    UNROLL for (int i = 0; i < 4; i++) {
      values[i].load(cached.values + cached.template offset<Tokens>(tile, position_in_tile(i)) + first_of_values() +
                     channel);
    }
  }

  // Puts a draft's ancestors where they would be had they been cached. Positions past them repeat the last.
  DEVICE void patch_keys(const Cached<A>& cached, int tile, const Node& node, int channel = 0) {
    if (node.depth == 0 || !cached.reaches_root(tile)) return;
    UNROLL for (int i = 0; i < 2; i++) {
      patch(keys[i], node, cached.position(tile, lane() / 4 + 8 * i) - cached.root, 0, first_of_keys() + channel);
    }
  }
  DEVICE void patch_values(const Cached<A>& cached, int tile, const Node& node, int channel = 0) {
    if (node.depth == 0 || !cached.reaches_root(tile)) return;
    UNROLL for (int i = 0; i < 4; i++) {
      patch(values[i], node, cached.position(tile, position_in_tile(i)) - cached.root, A::kCacheParts - 1,
            first_of_values() + channel);
    }
  }

  // As in a GEMV, the operand's upper half holds half of a part's channels and its lower half the rest.
  DEVICE void multiply_keys(Floats<4> (&dots)[2][2], int channel = 0) const {
    const u16* query =
        scratch<A>().queries[lesser(lane() / 4, Task<A, Tokens>::kColumns - 1)] + first_of_keys() + channel;
    UNROLL for (int part = 0; part < Parts; part++) {
      const auto q = view<Words<4>>(query + Keys::channel(part));
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int j = 0; j < 2; j++) Kv<A>::Operand::mma(dots[i][j], q, keys[i].quad(part, j));
      }
    }
  }

 private:
  template <class Own>
  static DEVICE void patch(Own& row, const Node& node, int depth, int which, int channel) {
    if (depth >= 0) row.read(scratch<A>().uncached[node.ancestor(lesser(depth, node.depth - 1))][which] + channel);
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
  using Operand = typename Kv<A>::Operand;
  using Values = typename Tile<A, Tokens, Parts>::Values;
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
    return {Operand::pack(scores.at[0], scores.at[1]), Operand::pack(scores.at[2], scores.at[3])};
  }
  DEVICE void pool_denominator() {
    UNROLL for (int mask = 1; mask < 4; mask *= 2) denominator += ptx::shuffle_xor(denominator, mask);
  }

  DEVICE void accumulate(const Tile<A, Tokens, Parts>& tile, Words<2> weights) {
    UNROLL for (int part = 0; part < Parts; part++) {
      UNROLL for (int j = 0; j < 2; j++) {
        const auto v = [&](int i) { return tile.values[i].quad(part).at[j]; };
        const Words<4> transposed = {ptx::low_halves(v(0), v(1)), ptx::high_halves(v(0), v(1)),
                                     ptx::low_halves(v(2), v(3)), ptx::high_halves(v(2), v(3))};
        Operand::mma(output[part][j], transposed, weights);
      }
    }
  }

  DEVICE void store() {
    auto& to = scratch<A>();
    UNROLL for (int i = 0; i < 2; i++) {
      const int column = lane() % 4 * 2 + i;
      if (column >= kColumns) continue;
      UNROLL for (int part = 0; part < Parts; part++) {
        view<Floats<4>>(to.output[warp()][column] + Values::channel(part) + lane() / 4 * Values::kLaneChannels) = {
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
