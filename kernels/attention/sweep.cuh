// A warp's way through its tiles of one task. Its first tile is in registers already.
#pragma once
#include "attention/tile.cuh"

template <class A, int Tokens>
DEVICE void prefetch_tile(const Task<A, Tokens>& task, const Cached<A>& cached, int index) {
  if (kTilesAhead > 0 && index < task.tiles()) cached.template prefetch<Tokens>(index);
}

template <class A, int Tokens>
DEVICE void sweep_alone(const State& state, const Task<A, Tokens>& task, const Cached<A>& cached, const Node& node,
                        Tile<A, Tokens>& tile, Softmax<A, Tokens>& softmax) {
  const int stride = kWarps * task.schedule.splits;
  int index = task.first_tile(state);
  const auto valid = [&] { return cached.seen(node, index); };
  if (index < task.tiles()) {
    tile.patch_keys(cached, index, node);
    tile.patch_values(cached, index, node);
    softmax.accumulate(tile, softmax.template score<true>(tile, valid()));
  }
  // Later tiles come from L2, keys and values in turn: there are too few registers to hold both and the sums.
  ROLLED for (index += stride; index < task.tiles(); index += stride) {
    prefetch_tile(task, cached, index + (kTilesAhead - 1) * stride);
    tile.load_keys(cached, index);
    tile.patch_keys(cached, index, node);
    const Words<2> weights = softmax.template score<false>(tile, valid());
    tile.load_values(cached, index);
    tile.patch_values(cached, index, node);
    softmax.accumulate(tile, weights);
  }
}

// The same sums. Keys and values each give their registers to the next tile's as soon as they have been used, so a tile
// waits for memory once and not twice.
template <class A, int Tokens>
DEVICE void sweep_overlapped(const State& state, const Task<A, Tokens>& task, const Cached<A>& cached, const Node& node,
                             Tile<A, Tokens>& tile, Softmax<A, Tokens>& softmax) {
  const int stride = kWarps * task.schedule.splits;
  ROLLED for (int index = task.first_tile(state); index < task.tiles(); index += stride) {
    const bool more = index + stride < task.tiles();
    prefetch_tile(task, cached, index + kTilesAhead * stride);
    tile.patch_keys(cached, index, node);
    const Words<2> weights = softmax.template score<false>(tile, cached.seen(node, index));
    if (more) tile.load_keys(cached, index + stride);
    tile.patch_values(cached, index, node);
    softmax.accumulate(tile, weights);
    if (more) tile.load_values(cached, index + stride);
  }
}

// Tree attention. A tile of cached positions serves every column at once. One that reaches the root is taken once for
// each path down the tree, deepest first, by the columns on that path that have not had it yet.
template <class A, int Tokens>
DEVICE void sweep_bundle(const State& state, const Task<A, Tokens>& task, const Cached<A>& cached,
                         Tile<A, Tokens>& tile, Softmax<A, Tokens>& softmax) {
  const int stride = kWarps * task.schedule.splits, own = task.node_of(lane() / 4);
  const int depth = nodes_of<A>()[own].depth;
  ROLLED for (int index = task.first_tile(state); index < task.tiles();) {
    const int valid = cached.root + depth - cached.position(index, 0);
    const bool branches = broadcast(cached.reaches_root(index));
    bool waits = true;
    ROLLED do {
      bool served = true;
      if (branches) {
        const int deepest = ptx::warp_max(waits ? depth * kStepTokens + own : 0) % kStepTokens;
        const Node leaf = nodes_of<A>()[deepest];
        served = waits && (own == deepest || (depth < leaf.depth && leaf.ancestor(depth) == own));
        tile.patch_keys(cached, index, leaf);
        tile.patch_values(cached, index, leaf);
      }
      softmax.accumulate(tile, softmax.template score<false>(tile, served ? valid : 0));
      waits &= !served;
    } while (ptx::warp_any(waits));
    if ((index += stride) >= task.tiles()) break;
    prefetch_tile(task, cached, index + (kTilesAhead - 1) * stride);
    tile.load_keys(cached, index);
    tile.load_values(cached, index);
  }
}
