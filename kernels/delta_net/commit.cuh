// Moves a sequence's recurrent states past the drafts that were accepted, which lead from its root to `leaf`.
#pragma once
#include "delta_net/conv.cuh"

template <class A>
DEVICE void commit_drafts(const State& state, int sequence, int leaf) {
  const Node& node = shared().tree.nodes[leaf];
  const int depth = broadcast(node.depth), path = broadcast(node.ancestors) | leaf << 3 * depth;
  const auto for_accepted = [&](auto run) {
    ROLLED for (int step = 1; step <= depth; step++) run(path >> 3 * step & 7);
  };
  ROLLED for (int layer = 0; layer < kLayers; layer++) {
    if (!is_of_kind<A>(layer)) continue;
    for_own_heads<A, kStepTokens>(state, layer, [&](int owner, int head) {
      if (owner != sequence) return;
      auto& kept = kept_matrix<A>(state, sequence, layer, head);
      StateMatrix<A> matrix;
      matrix.load(kept);
      for_accepted([&](int draft) { matrix.apply(draft_log<A>(state, layer).updates[head][draft]); });
      matrix.store(kept);
    });
  }
  ROLLED for (int first = 0; first < kLayers * A::Qkv::kMaxRows; first += kThreads) {
    const int layer = (first + ptx::thread()) / A::Qkv::kMaxRows, index = (first + ptx::thread()) % A::Qkv::kMaxRows;
    if (layer >= kLayers || !is_of_kind<A>(layer) || index >= conv_rows<A>()) continue;
    const int row = A::Qkv::first(ptx::block()) + index;
    ConvWindow<A> window(kept_history<A>(state, sequence, layer), row);
    for_accepted([&](int draft) { window.push(draft_log<A>(state, layer).inputs[draft][row]); });
    window.store(kept_history<A>(state, sequence, layer), row);
  }
}
