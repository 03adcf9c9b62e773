// Attention: all warps work through a split's cached positions, then one warp a head adds their results up.
#pragma once
#include "newest.cuh"
#include "tile.cuh"

// Starts this block's first keys and values on their way to L2, a stage before they are needed.
template <int Width>
DEVICE void prefetch_cache(const State& state, const Spreads<Width>& spreads, int layer) {
  spreads.for_own_tasks([&](const Task& task) {
    const Cached cached(state, node_at<Width>(state, task.node), task.spread, layer, task.kv_head());
    UNROLL for (int i = 0; i < kTilesAhead; i++) {
      const int tile = task.first_tile(state) + i * kWarps * task.spread.splits;
      if (tile < task.spread.tiles) cached.prefetch(tile);
    }
  });
}

constexpr int kOwnDepth = kWidth - 1;  // No ancestor is that deep.

// Adds up the warps' results for head `warp()` of the unit, and the node's own position with its score. The
// split that has that position also has the head's sink, which takes its share of the softmax and gives nothing.
DEVICE void publish_head(const State& state, const Task& task, float score, float sink) {
  const Spread& spread = task.spread;
  const auto& from = shared().attention;
  const Words<2> value = HeadVector::read(from.fresh[kOwnDepth][1]);
  float most = kSinks && task.has_newest() ? fmaxf(score, sink) : score;
  UNROLL for (float peak : from.peak[warp()]) most = fmaxf(most, peak);
  const float own = task.has_newest() ? ptx::exp2(score - most) : 0;
  float mass = own, sums[4];
  UNROLL for (int i = 0; i < 4; i++) sums[i] = own * half_at(value, i);
  if (kSinks && task.has_newest()) mass += ptx::exp2(sink - most);
  UNROLL for (int w = 0; w < kWarps; w++) {
    const float weight = ptx::exp2(from.peak[warp()][w] - most);
    mass = fmaf(weight, from.mass[warp()][w], mass);
    UNROLL for (int half = 0; half < 2; half++) {
      const auto pair = view<Floats<2>>(from.mixed[w][warp()] + HeadVector::channel(half));
      UNROLL for (int i = 0; i < 2; i++) sums[2 * half + i] = fmaf(weight, pair.at[i], sums[2 * half + i]);
    }
  }
  mass = mass == 0 ? 1 : mass;  // A wide split may be empty.
  const float scale = ptx::divide(1, mass);
  const int head = task.first_head() + warp();
  Desk& mail = desk(state, task.node);
  Split& to = spread.wide() ? mail.wide[task.split] : mail.narrow[spread.narrow_index() + task.split];
  const u32 tag = spread.wide() ? spread.wide_tag() : spread.narrow_tag();
  UNROLL for (int half = 0; half < 2; half++) {
    const u32 word = pair_word(sums[2 * half] * scale, sums[2 * half + 1] * scale);
    if (HeadVector::active()) publish(to.mixed + (head * kHeadDim + HeadVector::channel(half)) / 2, word, tag);
  }
  if (lane() < kWarps) publish(to.log_mass[lane()] + head, ptx::bits(most + ptx::log2(mass)), tag);
}

// Other blocks are caching these only now, so a draft's task works them out too. The last warps are the least busy.
DEVICE void receive_ancestors(State& state, const Task& task, const Node& node, int layer) {
  static_assert(kWidth <= kWarps + 1, "a warp takes an ancestor");
  if (const int depth = kWarps - 1 - state.warp; depth < node.depth) {
    Newest ancestor;
    const int position = node.root_position() + depth;
    ancestor.receive_head<false>(state, layer, node.ancestor(depth), position, 0, task.kv_head(), true);
    ancestor.key.store(shared().attention.fresh[depth][0]);
    ancestor.value.store(shared().attention.fresh[depth][1]);
  }
}

template <int Width>
DEVICE void attend_split(State& state, const Task& task, int layer) {
  const Spread& spread = task.spread;
  Node node = node_at<Width>(state, task.node);
  if (Width > 1) node.depth = agreed(node.depth);
  const Cached cached(state, node, spread, layer, task.kv_head());
  const int stride = kWarps * spread.splits;
  const bool leads = state.warp < kUnitHeads;
  int index = task.first_tile(state);
  Tile tile = {};
  if (index < spread.tiles) {  // The cache does not depend on the query, so load it while that is on the way.
    tile.load_keys(cached, index);
    tile.load_values(cached, index);
  }

  if (Width > 1) receive_ancestors(state, task, node, layer);
  Newest newest = {};
  Words<1> sinks = {};  // Of a pair of heads.
  if (leads) {
    if (kSinks) sinks = ptx::load_early<1>(state.launch.vectors[layer].sinks + (task.first_head() + warp()) / 2 * 2);
    newest.receive_head<true>(state, layer, task.node, node.position, task.first_head() + warp(), task.kv_head(),
                              task.has_newest());
    newest.query.store_as_operand(shared().attention.queries[warp()]);
  }
  sync_consumers();
  float score = newest.query.dot(newest.key);
  if (state.warp == 0) newest.value.store(shared().attention.fresh[kOwnDepth][1]);
  if (state.warp == 0 && task.has_newest() && task.first_head() % (kHeads / kKvHeads) == 0) {
    newest.key.store(cached.keys + (cached.root + node.rank) * kHeadDim);
    newest.value.store(cached.values + (cached.root + node.rank) * kHeadDim);
  }

  Softmax softmax;
  const auto valid = [&] { return cached.end - cached.first - index * kTilePositions; };
  if (index < spread.tiles) {
    tile.patch_keys(cached, index);
    tile.patch_values(cached, index);
    softmax.mix(tile, softmax.score<true>(tile, valid()));
  }
  // Later tiles come from L2, keys and values in turn: there are too few registers to hold both and the sums.
  ROLLED for (index += stride; index < spread.tiles; index += stride) {
    const int ahead = index + (kTilesAhead - 1) * stride;
    if (kTilesAhead > 0 && ahead < spread.tiles) cached.prefetch(ahead);
    tile.load_keys(cached, index);
    tile.patch_keys(cached, index);
    const Words<2> weights = softmax.score<false>(tile, valid());
    tile.load_values(cached, index);
    tile.patch_values(cached, index);
    softmax.mix(tile, weights);
  }
  score = warp_sum(score) * (kScoreScale * kLog2E);
  softmax.store();
  sync_consumers();

  const float sink = kLog2E * ((task.first_head() + warp()) % 2 ? half_at(sinks, 1) : half_at(sinks, 0));
  if (leads) publish_head(state, task, task.has_newest() ? score : kNothing, sink);
  sync_consumers();  // The next stage reuses this shared memory.
}

template <int Width>
DEVICE void attend(State& state, const Spreads<Width>& spreads, int layer) {
  spreads.for_own_tasks([&](const Task& task) { attend_split<Width>(state, task, layer); });
  spreads.for_wide_nodes([&](int node, const Spread& spread) { merge_wide(state, node, spread); });
}
