// Ends a step by verifying its tree: chooses a sequence's next token and, while that is one of the drafts, the one
// after. Each is sampled just as without drafts, so they can't change the text.
#pragma once
#include "attention/cache.cuh"
#include "delta_net/commit.cuh"
#include "sampling/sample.cuh"
#include "speculate/drafter/taps.cuh"

// A record is the time, then the verdict, then the token + 1. monokernel/backends/cuda/records.py reads it.
DEVICE void report(const Sequence& sequence, int position, const Candidate& choice, bool drafted, u32 predicted) {
  if (ptx::block() != 0 || ptx::thread() != kThreads - 1) return;
  const u64 entry = choice.status & kNotFinite ? kNoToken : choice.id() + 1;
  const u64 verdict = drafted * kMaxStepTokens + predicted;
  const u64 ticks = ptx::nanoseconds() / kTickNs;
  const u64 record = (ticks * 2 * kMaxStepTokens + verdict) << kTokenBits | entry;
  // Only the first rank has records.
  if (kRanks == 1 || sequence.records) ptx::store_host(sequence.records + (position - sequence.first), record);
  if (position + 1 >= sequence.known) sequence.text[position + 1] = choice.id();
}

// Notes a generated token for the penalties, and says whether it ends the answer.
DEVICE bool accept(const Sequence& sequence, int token) {
  const int index = token - first_id();
  if (sequence.seen && ptx::thread() == 0 && index >= 0 && index < own_ids(sequence)) sequence.seen[token]++;
  bool ends = false;
  UNROLL for (int eos : sequence.eos) ends |= token == eos;
  return ends;
}

// Each lane looks at one node, and scores 0 unless that is a draft.
template <class Score>
DEVICE u32 score_of_lanes_draft(Score score) {
  const Node& node = shared().tree.nodes[lane() % kStepTokens];
  return lane() < shared().tree.count && node.depth > 0 ? score(node) : 0;
}
// The draft that has `token` follow `parent`, or 0.
DEVICE int find_draft(int parent, int token) {
  return ptx::warp_max(score_of_lanes_draft(
      [&](const Node& node) { return node.ancestor(node.depth - 1) == parent && node.token == token ? lane() : 0; }));
}
DEVICE u32 count_predicted(int root) {
  return ptx::warp_add(score_of_lanes_draft([&](const Node& node) { return node.sequence == root && node.predicted; }));
}

// Returns whether the launch must end.
DEVICE bool verify(State& state, int root, u32 status) {
  const Sequence& sequence = state.launch.sequences[root];
  Node* nodes = shared().tree.nodes;
  const bool multi = node_count<kStepTokens>(state) > 1;
  u32 unsettled = multi ? count_predicted(root) : 0;
  if (multi) state.position = broadcast(nodes[root].position);
  ROLLED for (int node = root;;) {
    store_taps<Drafter>(state, sequence, node);
    const Candidate choice = sample(state, sequence, status | (multi ? fetch_logits(state, sequence, node) : 0));
    const bool given = ++state.position < sequence.known;
    const int token = given ? broadcast(sequence.text[state.position]) : choice.id();
    note_token<Drafter>(root, state.position, token);
    const bool ends =
        (choice.status & kNotFinite) || (!given && accept(sequence, token)) || state.position == sequence.end;
    const int parent = node;
    node = multi && !ends ? find_draft(node, token) : 0;
    report(sequence, state.position - 1, choice, node, node ? nodes[node].predicted : unsettled);
    if (node == 0) {
      visit_all(Mixers{}, [&](auto mixer) {
        if constexpr (decltype(mixer)::kRecurrent && kStepTokens > 1) {
          if (parent != root) commit_drafts<decltype(mixer)>(state, root, parent);
        }
      });
      if (ptx::thread() == 0) nodes[root] = {token, state.position, root};
      return ends || choice.status;
    }
    unsettled -= nodes[node].predicted;
    visit_all(CachingMixers{}, [&](auto mixer) { compact_cache<decltype(mixer)>(state, sequence, nodes[node]); });
  }
}

DEVICE bool verify_all(State& state, u32 status) {
  bool ended = false;
  state.rounds = shared().rounds;
  ROLLED for (int root = 0; root < (kStepTokens == 1 ? 1 : state.launch.count); root++) {
    ended |= verify(state, root, status);
  }
  if (ptx::thread() == 0) shared().rounds = state.rounds;
  return ended;
}
