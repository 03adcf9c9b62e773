// How attention is spread over blocks. A unit is up to eight query heads that share a KV head. A task is one unit of
// one node, over one split of the cached positions. The nodes' tasks are dealt to the blocks in turn.
#pragma once
#include "../state.cuh"

constexpr int kUnits = kHeads / kUnitHeads;
constexpr int kTilePositions = 16;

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

struct Task {
  int node;
  Spread spread;
  int unit;
  int split;

  DEVICE Task(int node, const Spread& spread, u32 index)
      : node(node), spread(spread), unit(index % kUnits), split(index / kUnits) {}
  DEVICE int first_head() const { return unit * kUnitHeads; }
  DEVICE int kv_head() const { return first_head() / (kHeads / kKvHeads); }
  DEVICE int first_tile(const State& state) const { return state.warp * spread.splits + split; }
  // The last split has the fewest tiles, so it takes the node's own position too.
  DEVICE bool has_newest() const { return split == spread.splits - 1; }
};

DEVICE int window_of(const State& state, int layer) { return kSliding ? state.launch.windows[layer] : 0; }
DEVICE Spread& planned_spread(int node) { return view<Spread>(&shared().agenda.spreads[node]); }

// The last warp, which is the least busy, works out a layer's Agenda ahead of time. Barriers must lie between this
// and the reads of the agenda, both before and after.
DEVICE void plan_attention(const State& state, int layer) {
  if (state.warp != kWarps - 1) return;
  Agenda& agenda = shared().agenda;
  const int node = lane() % kWidth;
  const bool present = lane() < state.nodes;
  const Spread spread = Spread::following(node ? planned_spread(node).tags : state.split_tags,
                                          present ? shared().lineup.nodes[node].position : 0, window_of(state, layer));
  const int tasks = present ? kUnits * spread.splits : 0;
  int dealt = tasks;
  UNROLL for (int reach = 1; reach < kWidth; reach *= 2) {
    const int earlier = ptx::from_lane(dealt, greater(0, lane() - reach));
    dealt += lane() >= reach ? earlier : 0;
  }
  const int first = kBlocks - 1 - static_cast<u32>(dealt - tasks + kBlocks - 1 - ptx::block()) % kBlocks;
  agenda.busy = ptx::warp_or((first < tasks) << node);
  agenda.wide = ptx::warp_or((present && spread.wide()) << node);
  agenda.most_narrow_splits = ptx::warp_max(present ? spread.narrow_splits() : 0);
  if (present) {
    planned_spread(node) = spread;
    agenda.first_tasks[node] = first;
  }
}

// Every node's, in one layer.
template <int Width>
struct Spreads {
  Spread only;

  DEVICE Spreads(State& state, int layer) {
    if (Width == 1) only = Spread::following(state.split_tags, state.position, window_of(state, layer));
    state.split_tags = Width == 1 ? only.tags : agreed(of(0).tags);
  }

  DEVICE Spread of(int node) const { return Width == 1 ? only : planned_spread(node); }
  DEVICE int most_narrow_splits() const {
    return Width == 1 ? only.narrow_splits() : agreed(shared().agenda.most_narrow_splits);
  }
  template <class Work>
  DEVICE void for_own_tasks(Work work) const {
    for_nodes(shared().agenda.busy, [&](int node, const Spread& spread) {
      int index = Width == 1 ? ptx::block() : agreed(shared().agenda.first_tasks[node]);
      ROLLED for (; index < kUnits * spread.splits; index += kBlocks) work(Task(node, spread, index));
    });
  }
  template <class Work>
  DEVICE void for_wide_nodes(Work work) const {
    if (Width > 1 || only.wide()) for_nodes(shared().agenda.wide, work);
  }

 private:
  template <class Work>
  DEVICE void for_nodes(const u32& nodes, Work work) const {
    if constexpr (Width == 1) {
      work(0, only);
    } else {
      ROLLED for (u32 left = agreed(nodes); left; left &= left - 1) {
        const int node = ptx::count_bits(~left & (left - 1));
        const Spread spread = of(node);
        work(node, Spread{spread.first, agreed(spread.tiles), agreed(spread.splits), spread.tags});
      }
    }
  }
};
