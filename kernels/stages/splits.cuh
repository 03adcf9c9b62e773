// How attention's splits come together again. A few are merged by each block as it gathers the output projection's
// input. A long context takes every block instead, and one more hand-off, in which those splits are merged into one.
#pragma once
#include "gather.cuh"
#include "spread.cuh"

constexpr float kNothing = -1e30f;  // The score of no position at all. Finite, so that differences are numbers.

// Eight channels of one head, in up to Count splits.
template <int Count>
struct Parts {
  Letter<4> mixed[Count];
  Letter<1> log_mass[Count];
  bool wanted[Count];

  DEVICE void expect(int i, const Split* split, int column, u32 tag, bool is_wanted) {
    wanted[i] = is_wanted;
    mixed[i].expect(split->mixed + column / 2, tag, is_wanted);
    log_mass[i].expect(split->log_mass[warp()] + column / kHeadDim, tag, is_wanted);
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
        sums[2 * j] = fmaf(weight, Half::low(mixed[i].word(j)), sums[2 * j]);
        sums[2 * j + 1] = fmaf(weight, Half::high(mixed[i].word(j)), sums[2 * j + 1]);
      }
    }
    return mass;
  }
};

// A warp takes eight channels, with its lanes across the splits. Few are needed, so nodes begin at different ones.
DEVICE void merge_wide(State& state, int node, const Spread& spread) {
  const int turn = node ? (state.warp + node) % kWarps : state.warp;
  ROLLED for (int column = (turn * kBlocks + ptx::block()) * 8; column < kQDim; column += kWarps * kBlocks * 8) {
    Parts<ceil_div(kWideSplits, 32)> parts;
    UNROLL for (int i = 0; i < ceil_div(kWideSplits, 32); i++) {
      const int split = i * 32 + lane();
      parts.expect(i, desk(state, node).wide + split, column, spread.wide_tag(), split < kWideSplits);
    }
    receive(state, parts.mixed, parts.log_mass);
    float most = parts.peak(), sums[8] = {};
    UNROLL for (int mask = 16; mask; mask /= 2) most = fmaxf(most, ptx::shuffle_xor(most, mask));
    const float scale = ptx::divide(1, warp_sum(parts.weigh(most, sums)));
    UNROLL for (float& sum : sums) sum = warp_sum(sum) * scale;
    Split& whole = desk(state, node).narrow[spread.narrow_index()];
    if (lane() == 0) {
      UNROLL for (int j = 0; j < 4; j++) {
        publish(whole.mixed + column / 2 + j, pair_word(sums[2 * j], sums[2 * j + 1]), spread.narrow_tag());
      }
    }
    if (lane() < kWarps && column % kHeadDim == 0) {
      publish(whole.log_mass[lane()] + column / kHeadDim, 0, spread.narrow_tag());
    }
  }
}

// A split that a node lacks has a weight of 0, so `Count` changes no bit.
template <int Count, int Width>
DEVICE void gather_splits(State& state, const Spreads<Width>& spreads) {
  using Mine = Cover<Out, 8, Width>;
  constexpr int kTogether = Width > 1 && 2 * Count <= kWideLetters ? 2 : 1;
  const int nodes = node_count<Width>(state);
  await_announcements(state, 0);  // Most blocks have no task, and announce at once.
  ROLLED for (int load = 0; load < Mine::loads(nodes); load += kTogether) {
    Piece pieces[kTogether];
    Parts<Count> parts[kTogether];
    UNROLL for (int n = 0; n < kTogether; n++) {
      const Piece& piece = pieces[n] = Mine::piece(load + n, nodes);
      const Spread spread = spreads.of(piece.vector);
      const Split* splits = desk(state, piece.vector).narrow + spread.narrow_index();
      UNROLL for (int i = 0; i < Count; i++) {
        parts[n].expect(i, splits + i, piece.column, spread.narrow_tag(), piece.exists && i < spread.narrow_splits());
      }
    }
    if constexpr (kTogether == 1) {
      receive(state, parts[0].mixed, parts[0].log_mass);
    } else {
      receive(state, parts[0].mixed, parts[0].log_mass, parts[1].mixed, parts[1].log_mass);
    }
    UNROLL for (int n = 0; n < kTogether; n++) {
      if (n > 0 && load + n == Mine::loads(nodes)) break;
      float sums[8] = {};
      const float scale = ptx::divide(kInputScale, parts[n].weigh(parts[n].peak(), sums));
      Words<4> x;
      UNROLL for (int j = 0; j < 4; j++) x.at[j] = Half::pack(sums[2 * j] * scale, sums[2 * j + 1] * scale);
      if (pieces[n].exists) view<Words<4>>(input_of<Width>(pieces[n].vector) + pieces[n].column) = x;
    }
  }
}

// Every block waits on this code, so it is compiled for a few counts and pays only for about the splits in use.
template <int Width, int Count = kNarrowSplits>
DEVICE Plain gather_attention(State& state, const Spreads<Width>& spreads, int most) {
  if constexpr (Count > 2) {
    if (most <= Count - 2) return gather_attention<Width, Count - 2>(state, spreads, most);
  }
  gather_splits<Count>(state, spreads);
  return {};
}
