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

// It depends on the position alone, so a token's bits don't depend on where launches begin, or on other nodes.
struct alignas(16) Spread {
  int first;  // Cached positions run from here up to the node's own.
  int tiles;
  int splits;
  u32 tags;  // Bit n: of the node's mailbox for n narrow splits. Bit 0: of the wide one.

  static DEVICE Spread following(u32 old_tags, int position, int window) {
    Spread spread;
    spread.first = window ? greater(0, position + 1 - window) : 0;
    spread.tiles = static_cast<u32>(position - spread.first + kTilePositions - 1) / kTilePositions;
    const int narrow = greater(1, lesser(kNarrowSplits, ceil_div(spread.tiles, kSplitTiles)));
    spread.splits = spread.wide() ? kWideSplits : narrow;
    spread.tags = old_tags ^ (1u << spread.narrow_splits() | spread.wide());
    return spread;
  }

  DEVICE bool wide() const { return kWideSplits > kNarrowSplits && tiles > kWideFrom / kTilePositions; }
  // The splits that the output projection reads.
  DEVICE int narrow_splits() const { return wide() ? 1 : splits; }
  DEVICE int narrow_index() const { return static_cast<u32>(narrow_splits() * (narrow_splits() - 1)) / 2; }
  DEVICE u32 narrow_tag() const { return tags >> narrow_splits() & 1; }
  DEVICE u32 wide_tag() const { return tags & 1; }
};

// Every node's, in one layer. Several wait in shared memory, where each warp has its own copy.
template <int Width>
struct Spreads {
  Spread only;
  int own_warp;

  DEVICE Spreads(State& state, int layer) : own_warp(state.warp) {
    const int window = kSliding ? state.launch.windows[layer] : 0, nodes = node_count<Width>();
    if constexpr (Width == 1) {
      only = Spread::following(state.split_tags, state.position, window);
    } else {
      if (const int node = lane(); node < nodes) {
        const u32 tags = node ? of(node).tags : state.split_tags;
        stored(node) = Spread::following(tags, shared().lineup.nodes[node].position, window);
      }
      ptx::sync_warp();
    }
    state.split_tags = Width == 1 ? only.tags : agreed(of(0).tags);
  }

  DEVICE Spread of(int node) const { return Width == 1 ? only : stored(node); }
  DEVICE Spread agreed_of(int node) const {
    const Spread spread = of(node);
    return Width == 1 ? only : Spread{spread.first, agreed(spread.tiles), agreed(spread.splits), spread.tags};
  }
  DEVICE int most_narrow_splits() const {
    if (Width == 1) return only.narrow_splits();
    return ptx::warp_max(of(lesser(lane(), node_count<Width>() - 1)).narrow_splits());
  }

 private:
  DEVICE Spread& stored(int node) const { return view<Spread>(&shared().spreads[own_warp][node]); }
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
    if (lane() == 0) {
      Split& whole = desk(state, node).narrow[spread.narrow_index()];
      UNROLL for (int j = 0; j < 4; j++) {
        publish(whole.mixed + column / 2 + j, pair_word(sums[2 * j], sums[2 * j + 1]), spread.narrow_tag());
      }
      if (column % kHeadDim == 0) publish(whole.log_mass + column / kHeadDim, 0, spread.narrow_tag());
    }
  }
}

// A split that a node lacks has a weight of 0, so `Count` changes no bit.
template <int Count, int Width>
DEVICE void gather_splits(State& state, const Spreads<Width>& spreads) {
  using Mine = Cover<Out, 8, Width>;
  const int nodes = node_count<Width>();
  await_announcements(state);
  ROLLED for (int load = 0; load < Mine::loads(nodes); load++) {
    const Piece piece = Mine::piece(load, nodes);
    const Spread spread = spreads.of(piece.vector);
    const Split* splits = desk(state, piece.vector).narrow + spread.narrow_index();
    Parts<Count> parts;
    UNROLL for (int i = 0; i < Count; i++) {
      parts.expect(i, splits + i, piece.column, spread.narrow_tag(), piece.exists && i < spread.narrow_splits());
    }
    receive(state, parts.mixed, parts.log_mass);
    float sums[8] = {};
    const float scale = ptx::divide(1, parts.weigh(parts.peak(), sums));
    Words<4> x;
    UNROLL for (int j = 0; j < 4; j++) x.at[j] = Half::pack(sums[2 * j] * scale, sums[2 * j + 1] * scale);
    if (piece.exists) view<Words<4>>(input_of<Width>(piece.vector) + piece.column) = x;
  }
}

// Every block waits on this code, so it is compiled for a few counts and pays only for about the splits in use.
template <int Width, int Count = kNarrowSplits>
DEVICE Plain gather_attention(State& state, const Spreads<Width>& spreads) {
  if constexpr (Count > 2) {
    if (spreads.most_narrow_splits() <= Count - 2) return gather_attention<Width, Count - 2>(state, spreads);
  }
  gather_splits<Count>(state, spreads);
  return {};
}
