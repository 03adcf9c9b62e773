// What each consumer thread carries through a launch. All threads of all blocks agree on the tags and rounds.
#pragma once
#include "pipeline/ring.cuh"
#include "speculate/drafter/smem.cuh"

struct State {
  const Launch& launch;
  const int warp;  // Branch on this rather than on warp(): see ptx::uniform_warp.
  int position;    // Of the step's only node, or of the one being sampled.
  int nodes;
  int lane;  // Read afresh as each GEMV begins, and valid until its end: see ptx::thread.
  RingReader ring;
  Trace trace;
  u32 tags = 0;         // Bit n: of node n's mailboxes. Mixers or FFNs that some layers lack have a byte each.
  u32 split_tags = 0;   // The first node's: see Schedule.
  u32 step_tags = 0;    // Bit n: of node n's mailboxes that are used once a step.
  u32 partial_set = 0;  // Which of Shared::partial the next batch takes.
  u32 arrivals = 0;
  u32 rank_argmaxes = 0;  // Across ranks. Rounds counts the drafter's too.
  Rounds rounds;          // While sampling; otherwise they wait in shared memory, to spare registers.
  int layer = 0;          // Only a matrix whose format varies by layer reads it.
};

// Every stage is compiled for one token, and for kStepTokens, which serves steps of two or more nodes. A node's
// arithmetic is the same in both, operation for operation, so its logits don't depend on what shares its step. That is
// batch invariance.
template <int Tokens>
DEVICE int node_count(const State& state) {
  return Tokens == 1 ? 1 : state.nodes;
}

// The nodes that pass through a mixer: the step's tree, or a drafter's own.
template <class A>
DEVICE Node* nodes_of() {
  if constexpr (A::kDrafts) {
    return draft_shared<typename A::Model>().nodes;
  } else {
    return shared().tree.nodes;
  }
}
template <class A, int Tokens>
DEVICE Node node_at(const State& state, int node) {
  if (Tokens > 1) return nodes_of<A>()[node];
  return {nodes_of<A>()[0].token, state.position, A::kDrafts ? nodes_of<A>()[0].sequence : 0};
}

DEVICE u32 tag_of(u32 tags, int node) {
  return kStepTokens == 1 && Mixers::kCount == 1 && Ffns::kCount == 1 ? tags : tags >> node & 1;
}
template <class F>
DEVICE u32 ffn_tag(const State& state, int node) {
  static_assert(F::kTagShift + kStepTokens <= 32, "see the plan");
  return tag_of(state.tags >> F::kTagShift, node);
}
template <class A>
DEVICE u32 mixer_tag(const State& state, int node) {
  return ffn_tag<A>(state, node);
}
template <int Tokens>
DEVICE u32 flipped_tags(const State& state, int shift = 0) {
  return state.tags ^ low_bits(node_count<Tokens>(state)) << shift;
}
