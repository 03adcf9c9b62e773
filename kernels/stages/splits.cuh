// How attention is spread over blocks, and how the parts come together again.
//
// A unit is up to eight query heads that share a KV head. A block takes one unit over one split of the cached
// positions. A few splits are merged by each block as it gathers the output projection's input. A long context
// takes every block instead, and one more hand-off, in which those splits are merged into one.
#pragma once
#include "gather.cuh"

constexpr int kUnits = kHeads / kUnitHeads;
constexpr int kTilePositions = 16;
constexpr float kNothing = -1e30f;  // The score of no position at all. Finite, so that differences are numbers.

// It depends on the position alone, so a token's bits don't depend on where launches begin.
struct Spread {
  int first;  // Cached positions run from here up to the current one.
  int tiles;
  int splits;
  bool wide;

  DEVICE Spread(const State& state, int layer) {
    const int window = kSliding ? state.launch.windows[layer] : 0;
    first = window ? greater(0, state.position + 1 - window) : 0;
    tiles = static_cast<u32>(state.position - first + kTilePositions - 1) / kTilePositions;
    wide = kWideSplits > kNarrowSplits && tiles > kWideFrom / kTilePositions;
    splits = wide ? kWideSplits : greater(1, lesser(kNarrowSplits, ceil_div(tiles, kSplitTiles)));
  }

  // The splits that the output projection reads.
  DEVICE int narrow_splits() const {
    return wide ? 1 : splits;
  }
  DEVICE int narrow_index() const { return static_cast<u32>(narrow_splits() * (narrow_splits() - 1)) / 2; }
  DEVICE u32 narrow_tag(const State& state) const { return state.split_tags >> narrow_splits() & 1; }
  DEVICE u32 wide_tag(const State& state) const { return state.split_tags & 1; }
  DEVICE void flip_tags(State& state) const { state.split_tags ^= 1u << narrow_splits() | wide; }
};

// Eight channels of one head, in up to Count splits.
template <int Count>
struct Parts {
  Letter<4> mixed[Count];
  Letter<1> log_mass[Count];
  bool wanted[Count];

  DEVICE void expect(int i, const Split* split, int column, u32 tag, bool is_wanted) {
    wanted[i] = is_wanted;
    mixed[i].expect(split->mixed + column / 2, tag, is_wanted);
    log_mass[i].expect(split->log_mass + column / kHeadDim, tag, is_wanted);
  }
  DEVICE float score(int i) const { return wanted[i] ? log_mass[i].value(0) : kNothing; }
  DEVICE float peak() const {
    float most = score(0);
    UNROLL for (int i = 1; i < Count; i++) most = fmaxf(most, score(i));
    return most;
  }
  // Weighs the parts into `sums`, and returns the total weight.
  DEVICE float weigh(float most, float (&sums)[8]) const {
    float mass = 0;
    UNROLL for (int i = 0; i < Count; i++) {
      const float weight = ptx::exp2(score(i) - most);
      mass += weight;
      UNROLL for (int j = 0; j < 4; j++) {
        sums[2 * j] += weight * Half::low(mixed[i].word(j));
        sums[2 * j + 1] += weight * Half::high(mixed[i].word(j));
      }
    }
    return mass;
  }
};

// A warp takes eight channels, with its lanes across the splits.
DEVICE void merge_wide(State& state, const Spread& spread) {
  const u32 tag = spread.wide_tag(state);
  ROLLED for (int column = (state.warp * kBlocks + ptx::block()) * 8; column < kQDim; column += kWarps * kBlocks * 8) {
    Parts<ceil_div(kWideSplits, 32)> parts;
    UNROLL for (int i = 0; i < ceil_div(kWideSplits, 32); i++) {
      const int split = i * 32 + lane();
      parts.expect(i, state.launch.mail->wide + split, column, tag, split < kWideSplits);
    }
    receive(state, tag, parts.mixed, parts.log_mass);
    float most = parts.peak(), sums[8] = {};
    UNROLL for (int mask = 16; mask; mask /= 2) most = fmaxf(most, ptx::shuffle_xor(most, mask));
    const float scale = ptx::divide(1, warp_sum(parts.weigh(most, sums)));
    UNROLL for (float& sum : sums) sum = warp_sum(sum) * scale;
    if (lane() == 0) {
      Split& whole = outbox(state).narrow[spread.narrow_index()];
      UNROLL for (int j = 0; j < 4; j++) {
        broadcast(whole.mixed + column / 2 + j, pair_word(sums[2 * j], sums[2 * j + 1]), spread.narrow_tag(state));
      }
      if (column % kHeadDim == 0) broadcast(whole.log_mass + column / kHeadDim, 0, spread.narrow_tag(state));
    }
  }
}

template <int Count>
DEVICE void gather_splits(State& state, const Spread& spread) {
  using Mine = Cover<Out, 8>;
  const u32 tag = spread.narrow_tag(state);
  await_announcements(state);
  const Split* splits = inbox(state).narrow + spread.narrow_index();
  ROLLED for (int load = 0; load < Mine::kLoads; load++) {
    const int column = Mine::column(load);
    Parts<Count> parts;
    UNROLL for (int i = 0; i < Count; i++) {
      parts.expect(i, splits + i, column, tag, Mine::has(load) && i < spread.narrow_splits());
    }
    receive(state, tag, parts.mixed, parts.log_mass);
    float sums[8] = {};
    const float scale = ptx::divide(1, parts.weigh(parts.peak(), sums));
    Words<4> x;
    UNROLL for (int j = 0; j < 4; j++) x.at[j] = Half::pack(sums[2 * j] * scale, sums[2 * j + 1] * scale);
    if (Mine::has(load)) view<Words<4>>(shared().x + column) = x;
  }
}

// Every block waits on this code, so it is compiled for a few counts and pays only for about the splits in use.
template <int Count = kNarrowSplits>
DEVICE Plain gather_attention(State& state, const Spread& spread) {
  if constexpr (Count > 2) {
    if (spread.narrow_splits() <= Count - 2) return gather_attention<Count - 2>(state, spread);
  }
  gather_splits<Count>(state, spread);
  return {};
}
