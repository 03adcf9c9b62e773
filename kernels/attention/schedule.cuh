// The split-KV schedule. A GQA group is up to eight query heads that share a KV head. A bundle is some nodes of one
// sequence whose schedules agree, as many as leave each of their group's heads a column of the MMA, so that they share
// one read of the KV cache. A task is one group of one bundle, over one split of the cached positions. The tasks are
// dealt to the blocks in turn.
#pragma once
#include "common/state.cuh"

constexpr int kTilePositions = 16;

template <class A>
constexpr int kGqaGroups = A::kHeads / A::kGroupHeads;
template <class A, int Tokens>
constexpr int kBundleNodes = lesser(Tokens, A::kBundleNodes);

// It depends on the position alone, so a token's bits don't depend on where launches begin, or on other nodes.
template <class A>
struct alignas(16) Schedule {
  int first;  // Cached positions run from here up to the node's own, which wide heads' tiles take too.
  int tiles;
  int splits;
  u32 tags;  // From A::kSplitShift. Bit n: of the node's mailbox for n short splits. Bit 0: of the one for long splits.

  static DEVICE Schedule following(u32 old_tags, int position, int window) {
    Schedule schedule;
    schedule.first = window ? greater(0, position + 1 - window) : 0;
    schedule.tiles = static_cast<u32>(position + A::kWide - schedule.first + kTilePositions - 1) / kTilePositions;
    const int few = greater(1, lesser(A::kShortSplits, ceil_div(schedule.tiles, kSplitTiles)));
    schedule.splits = schedule.is_long() ? A::kLongSplits : few;
    schedule.tags = old_tags ^ (1u << schedule.merged_splits() | schedule.is_long()) << A::kSplitShift;
    return schedule;
  }

  DEVICE bool is_long() const { return A::kLongSplits > A::kShortSplits && tiles > kLongFrom / kTilePositions; }
  // The splits that the output projection reads.
  DEVICE int merged_splits() const { return is_long() ? 1 : splits; }
  DEVICE int short_index() const { return static_cast<u32>(merged_splits() * (merged_splits() - 1)) / 2; }
  DEVICE u32 short_tag() const { return tags >> A::kSplitShift >> merged_splits() & 1; }
  DEVICE u32 long_tag() const { return tags >> A::kSplitShift & 1; }
  DEVICE u32 split_tag() const { return is_long() ? long_tag() : short_tag(); }
};

struct alignas(8) Bundle {
  u32 members;  // Three bits for each node, and above them their count.
  int tiles;    // Of its deepest node.

  static constexpr int kCountShift = 24;
  DEVICE int count() const { return members >> kCountShift; }
  // An index past the end gives the last.
  DEVICE int member(int index) const { return members >> 3 * lesser(index, count() - 1) & 7; }
};

template <class A, int Tokens>
struct Task {
  static constexpr bool kBundled = kBundleNodes<A, Tokens> > 1;
  static constexpr int kColumns = kBundleNodes<A, Tokens> * A::kGroupHeads;
  int node;  // The bundle's first.
  Schedule<A> schedule;
  Bundle bundle;
  int gqa_group;
  int split;

  DEVICE Task(int node, const Schedule<A>& schedule, const Bundle& bundle, u32 index)
      : node(node),
        schedule(schedule),
        bundle(bundle),
        gqa_group(index % kGqaGroups<A>),
        split(index / kGqaGroups<A>) {}
  DEVICE int first_head() const { return gqa_group * A::kGroupHeads; }
  DEVICE int kv_head() const { return first_head() / (A::kHeads / A::kKvHeads); }
  DEVICE int tiles() const { return kBundled ? bundle.tiles : schedule.tiles; }
  DEVICE int first_tile(const State& state) const { return state.warp * schedule.splits + split; }
  // The last split has the fewest tiles, so it takes the nodes' own positions too.
  DEVICE bool has_current() const { return split == schedule.splits - 1; }

  // A column is one head of one node.
  DEVICE int columns() const { return kBundled ? bundle.count() * A::kGroupHeads : A::kGroupHeads; }
  DEVICE int node_of(int column) const { return kBundled ? bundle.member(column / A::kGroupHeads) : node; }
  DEVICE int head_of(int column) const { return first_head() + (kBundled ? column % A::kGroupHeads : column); }
};

template <class A>
DEVICE int window_of(const State& state, int layer) {
  return A::kSliding ? state.launch.windows[layer] : A::kWindow;
}
template <class A>
DEVICE AttentionPlan& attention_plan() {
  if constexpr (A::kDrafts) {
    return draft_shared<typename A::Model>().attention_plan;
  } else {
    return shared().attention_plan;
  }
}
template <class A>
DEVICE Schedule<A>& planned_schedule(int node) {
  return view<Schedule<A>>(&attention_plan<A>().schedules[node]);
}

// For a whole warp, with a lane for each node. Returns whether this one leads a bundle.
template <class A>
DEVICE bool plan_bundle(const Schedule<A>& schedule, bool present) {
  const u32 kind =
      (schedule.first * kStepTokens + nodes_of<A>()[lane() % kStepTokens].sequence) * 256 + schedule.splits;
  const u32 alike = ptx::lanes_with_same(present ? kind : 0);
  Bundle bundle = {};
  u32 left = alike & ~low_bits(lane());
  UNROLL for (int i = 0; i < kBundleNodes<A, kStepTokens>; i++, left &= left - 1) {
    const int member = lowest_bit(left) % kStepTokens, tiles = ptx::from_lane(schedule.tiles, member);
    if (left) bundle = {bundle.members + (1 << Bundle::kCountShift | member << 3 * i), greater(bundle.tiles, tiles)};
  }
  if (present) view<Bundle>(&attention_plan<A>().bundles[lane()]) = bundle;
  return present && ptx::count_bits(alike & low_bits(lane())) % kBundleNodes<A, kStepTokens> == 0;
}

// The last warp, which is the least busy, works out a layer's AttentionPlan ahead of time. Barriers must lie between
// this and the reads of the plan, both before and after.
template <class A>
DEVICE void plan_attention(const State& state, int layer) {
  if (state.warp != kWarps - 1) return;
  AttentionPlan& plan = attention_plan<A>();
  const int node = lane() % kStepTokens;
  const bool present = lane() < state.nodes;
  const auto schedule = Schedule<A>::following(node ? planned_schedule<A>(node).tags : state.split_tags,
                                               present ? nodes_of<A>()[node].position : 0, window_of<A>(state, layer));
  const bool leads = kBundleNodes<A, kStepTokens> > 1 ? plan_bundle(schedule, present) : present;
  const int tasks = leads ? kGqaGroups<A> * schedule.splits : 0;
  int dealt = tasks;
  UNROLL for (int reach = 1; reach < kStepTokens; reach *= 2) {
    const int earlier = ptx::from_lane(dealt, greater(0, lane() - reach));
    dealt += lane() >= reach ? earlier : 0;
  }
  const int first = kBlocks - 1 - static_cast<u32>(dealt - tasks + kBlocks - 1 - ptx::block()) % kBlocks;
  plan.busy = ptx::warp_or((first < tasks) << node);
  plan.long_nodes = ptx::warp_or((present && schedule.is_long()) << node);
  plan.max_merged_splits = ptx::warp_max(present ? schedule.merged_splits() : 0);
  if (present) {
    planned_schedule<A>(node) = schedule;
    plan.first_tasks[node] = first;
  }
}

// Every node's, in one layer.
template <class A, int Tokens>
struct Schedules {
  Schedule<A> only;

  DEVICE Schedules(State& state, int layer) {
    if (Tokens == 1) only = Schedule<A>::following(state.split_tags, state.position, window_of<A>(state, layer));
    state.split_tags = Tokens == 1 ? only.tags : broadcast(of(0).tags);
  }
  DEVICE explicit Schedules(const Schedule<A>& only) : only(only) {}

  DEVICE Schedule<A> of(int node) const { return Tokens == 1 ? only : planned_schedule<A>(node); }
  // The same, where the whole warp asks for one node and branches on the result.
  DEVICE Schedule<A> uniformly_of(int node) const {
    const Schedule<A> schedule = of(node);
    return Tokens == 1
               ? only
               : Schedule<A>{schedule.first, broadcast(schedule.tiles), broadcast(schedule.splits), schedule.tags};
  }
  DEVICE int max_merged_splits() const {
    return Tokens == 1 ? only.merged_splits() : broadcast(attention_plan<A>().max_merged_splits);
  }
  template <class Run>
  DEVICE void for_own_tasks(Run run) const {
    const AttentionPlan& plan = attention_plan<A>();
    for_nodes(plan.busy, [&](int node, const Schedule<A>& schedule) {
      Bundle bundle = {};
      if constexpr (Task<A, Tokens>::kBundled) {
        bundle = {static_cast<u32>(broadcast(plan.bundles[node].at[0])), broadcast(plan.bundles[node].at[1])};
      }
      int index = Tokens == 1 ? ptx::block() : broadcast(plan.first_tasks[node]);
      ROLLED for (; index < kGqaGroups<A> * schedule.splits; index += kBlocks) {
        run(Task<A, Tokens>(node, schedule, bundle, index));
      }
    });
  }
  template <class Run>
  DEVICE void for_long_nodes(Run run) const {
    if (Tokens > 1 || only.is_long()) for_nodes(attention_plan<A>().long_nodes, run);
  }

 private:
  template <class Run>
  DEVICE void for_nodes(const u32& nodes, Run run) const {
    if constexpr (Tokens == 1) {
      run(0, only);
    } else {
      ROLLED for (u32 left = broadcast(nodes); left; left &= left - 1) {
        const int node = lowest_bit(left);
        run(node, uniformly_of(node));
      }
    }
  }
};
