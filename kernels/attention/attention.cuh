// Attention: all warps work through a split's cached positions, then one warp a column adds their results up.
#pragma once
#include "attention/wide.cuh"

// Starts this block's first keys and values on their way to L2, a stage before they are needed.
template <class A, int Tokens>
DEVICE void prefetch_cache(const State& state, const Schedules<A, Tokens>& schedules, int layer) {
  schedules.for_own_tasks([&](const Task<A, Tokens>& task) {
    const Cached<A> cached(state, node_at<A, Tokens>(state, task.node), task.schedule, layer, task.kv_head());
    constexpr int kTileBytes = kGqaGroups<A> * kTilePositions * A::kCacheParts * A::kHeadDim * sizeof(KvCode<A>);
    if (kPrefetchSlots > 0 && task.tiles() >= (kLargeCacheMb << 20) / kTileBytes) shared().reads_cache = 1;
    UNROLL for (int i = 0; i < kTilesAhead; i++) {
      prefetch_tile(task, cached, task.first_tile(state) + i * kWarps * task.schedule.splits);
    }
  });
}

// Adds up the warps' results for column `warp()`, and the node's own position with its score. The split that has that
// position also has the head's sink, which takes its share of the softmax and gives nothing.
template <class A, int Tokens>
DEVICE void publish_head(const State& state, const Task<A, Tokens>& task, float score, float sink) {
  using Vector = HeadVector<A::kHeadDim>;
  const int node = task.node_of(warp()), head = task.head_of(warp());
  const Schedule<A> schedule = task.kBundled ? planned_schedule<A>(node) : task.schedule;
  const auto& from = scratch<A>();
  const Words<2> value = Vector::read(from.own_values[task.kBundled ? warp() / A::kGroupHeads : 0]);
  float top = A::kSinks && task.has_current() ? fmaxf(score, sink) : score;
  UNROLL for (float max_score : from.max_score[warp()]) top = fmaxf(top, max_score);
  const float own = task.has_current() ? ptx::exp2(score - top) : 0;
  float denominator = own, sums[4];
  UNROLL for (int i = 0; i < 4; i++) sums[i] = task.kBundled && !task.has_current() ? 0 : own * half_at(value, i);
  if (A::kSinks && task.has_current()) denominator += ptx::exp2(sink - top);
  UNROLL for (int w = 0; w < kWarps; w++) {
    const float weight = ptx::exp2(from.max_score[warp()][w] - top);
    denominator = fmaf(weight, from.denominator[warp()][w], denominator);
    UNROLL for (int half = 0; half < 2; half++) {
      const auto pair = view<Floats<2>>(from.output[w][warp()] + Vector::channel(half));
      UNROLL for (int i = 0; i < 2; i++) sums[2 * half + i] = fmaf(weight, pair.at[i], sums[2 * half + i]);
    }
  }
  denominator = denominator == 0 ? 1 : denominator;  // A long split may be empty.
  const float scale = ptx::divide(1, denominator);
  Split<A>& to = split_mailbox(state, node, schedule, task.split);
  const u32 tag = schedule.split_tag();
  UNROLL for (int half = 0; half < 2; half++) {
    const u32 word = pair_word(sums[2 * half] * scale, sums[2 * half + 1] * scale);
    if (Vector::active()) publish(to.output + (head * A::kHeadDim + Vector::channel(half)) / 2, word, tag);
  }
  if (lane() < kWarps) publish(to.lse[lane()] + head, ptx::bits(top + ptx::log2(denominator)), tag);
}

// Other blocks are caching ancestors only now, so a task works out those that are not in its bundle too. The last warps
// are the least busy.
template <class A, int Tokens>
DEVICE void receive_ancestors(State& state, const Task<A, Tokens>& task, const Node& first,
                              const MixerVectors<A>& vectors, int layer) {
  static_assert(kStepTokens <= kWarps, "a warp takes an ancestor");
  int ancestor, position;
  if constexpr (Task<A, Tokens>::kBundled) {
    ancestor = kWarps - 1 - state.warp;
    const int member = task.bundle.member(lane());
    const Node& node = nodes_of<A>()[member];
    const int depth = nodes_of<A>()[ancestor % kStepTokens].depth;
    const bool needed = ancestor < state.nodes && depth < node.depth && node.ancestor(depth) == ancestor;
    if (!ptx::warp_any(needed) || ptx::warp_any(member == ancestor)) return;
    position = first.root_position() + depth;
  } else {
    const int depth = kWarps - 1 - state.warp;
    if (depth >= first.depth) return;
    ancestor = first.ancestor(depth);
    position = first.root_position() + depth;
  }
  NewToken<A> token;
  token.template receive_head<false>(state, vectors, layer, ancestor, position, 0, task.kv_head(), true);
  token.template share<Task<A, Tokens>::kBundled>(scratch<A>().uncached[ancestor]);
}

template <class A, int Tokens>
DEVICE void attend_split(State& state, const Task<A, Tokens>& task, const MixerVectors<A>& vectors, int layer) {
  constexpr bool kBundled = Task<A, Tokens>::kBundled;
  const int own = task.node_of(state.warp);  // Warp c leads column c.
  const bool leads = state.warp < task.columns(),
             leads_node = kBundled ? leads && state.warp % A::kGroupHeads == 0 : state.warp == 0;
  Node node = node_at<A, Tokens>(state, own);
  if (Tokens > 1) node.depth = broadcast(node.depth);
  const Cached<A> cached(state, node, task.schedule, layer, task.kv_head());
  Tile<A, Tokens> tile = {};
  // The cache does not depend on the query, so load it while that is on the way.
  if (const int index = task.first_tile(state); index < task.tiles()) {
    tile.load_keys(cached, index);
    tile.load_values(cached, index);
  }

  if (Tokens > 1) receive_ancestors(state, task, node, vectors, layer);
  NewToken<A> current = {};
  Words<1> sinks = {};  // Of a pair of heads.
  if (leads) {
    if (A::kSinks) sinks = ptx::load_early<1>(vectors.sinks + task.head_of(warp()) / 2 * 2);
    current.template receive_head<true>(state, vectors, layer, own, node.position, task.head_of(warp()), task.kv_head(),
                                        kBundled || task.has_current());
    current.query.store_as_operand(Kv<A>{}, scratch<A>().queries[warp()]);
    if (kBundled && leads_node) current.template share<true>(scratch<A>().uncached[own]);
  }
  sync_consumers();
  float score = current.query.dot(current.key);
  if (leads_node) current.value.store(scratch<A>().own_values[kBundled ? warp() / A::kGroupHeads : 0]);
  if (leads_node && task.has_current() && task.first_head() % (A::kHeads / A::kKvHeads) == 0) {
    current.key.store(Kv<A>{}, cached.keys + cached.offset_of(node));
    current.value.store(Kv<A>{}, cached.values + cached.offset_of(node));
  }

  Softmax<A, Tokens> softmax;
  if constexpr (kBundled) {
    sweep_bundle(state, task, cached, tile, softmax);
  } else if constexpr (kKvOverlap && !A::kDrafts) {
    sweep_overlapped(state, task, cached, node, tile, softmax);
  } else {
    sweep_alone(state, task, cached, node, tile, softmax);
  }
  score = warp_sum(score) * (A::kScoreScale * kLog2E);
  softmax.store();
  sync_consumers();

  const float sink = kLog2E * (task.head_of(warp()) % 2 ? half_at(sinks, 1) : half_at(sinks, 0));
  if (leads) publish_head(state, task, task.has_current() ? score : kNothing, sink);
  sync_consumers();  // The next stage reuses this shared memory.
}

template <class A, int Tokens, class Heads = WideHeads<A>>
DEVICE void attend(State& state, const Schedules<A, Tokens>& schedules, const MixerVectors<A>& vectors, int layer) {
  schedules.for_own_tasks([&](const Task<A, Tokens>& task) {
    if constexpr (A::kWide) {
      attend_wide_split<Heads>(state, task, vectors, layer);
    } else {
      attend_split(state, task, vectors, layer);
    }
  });
  if (kPrefetchSlots > 0) shared().reads_cache = 0;
  schedules.for_long_nodes([&](int node, const Schedule<A>& schedule) { merge_long(state, node, schedule); });
}
