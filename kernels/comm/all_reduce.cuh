// A one-shot all-reduce of a stage's outputs. A block pushes its rows to the same block of every rank, and adds up what
// it gets in rank order, so all ranks have the same bits and runs repeat. The producer streams weights meanwhile.
#pragma once
#include "comm/link.cuh"

// For whole warps. Calls take(node, index within the block's rows of the residual, whether there is such a value).
template <int Tokens, class Take>
DEVICE void for_own_values(const State& state, Take take) {
  const int items = node_count<Tokens>(state) * ResidualRows::kMaxRows;
  ROLLED for (int first = state.warp * 32; first < items; first += kThreads) {
    const int item = first + lane(), node = Tokens == 1 ? 0 : item / ResidualRows::kMaxRows;
    const int index = item - node * ResidualRows::kMaxRows;
    take(node, index, item < items && index < ResidualRows::rows(ptx::block()));
  }
}

DEVICE const u32* partial_at(const Link& link, int stage, int node, int rank, int index) {
  return link.inbox->partials[stage][node][rank] + (ResidualRows::first(ptx::block()) + index);
}

// Sends value_of(node, index). Bit n of `tags` is node n's.
template <int Tokens, class ValueOf>
DEVICE void push_partials(const State& state, int stage, u32 tags, ValueOf value_of) {
  const Link& link = state.launch.link;
  for_own_values<Tokens>(state, [&](int node, int index, bool exists) {
    if (!exists) return;
    push(link, partial_at(link, stage, node, link.rank, index), ptx::bits(value_of(node, index)), tags >> node & 1);
  });
  if (kLinkLatencyNs > 0 && ptx::thread() == 0) {
    push(link, &link.inbox->sent_ns[stage][link.rank][ptx::block()], ptx::nanoseconds(), tags & 1);
  }
}

// For experiments on one card, whose ranks share a clock: waits as if the link took kLinkLatencyNs.
DEVICE void add_latency(State& state, int stage, u32 tag) {
  const Link& link = state.launch.link;
  const bool other = lane() < kRanks && lane() != link.rank;
  PendingPush sent[1];
  sent[0].expect(&link.inbox->sent_ns[stage][lane() % kRanks][ptx::block()], tag, other);
  receive_pushed(state, sent);
  const u32 due = sent[0].word(0) + kLinkLatencyNs;
  while (ptx::warp_any(other && static_cast<int>(due - static_cast<u32>(ptx::nanoseconds())) > 0)) ptx::relax();
}

// Calls take(node, index, sum) in the thread that pushed that value. The sum leaves out the rank `skipped`.
template <int Tokens, class Take>
DEVICE void sum_partials(State& state, int stage, u32 tags, Take take, int skipped = -1) {
  if constexpr (kLinkLatencyNs > 0) add_latency(state, stage, tags & 1);
  for_own_values<Tokens>(state, [&](int node, int index, bool exists) {
    const u32* first = partial_at(state.launch.link, stage, exists ? node : 0, 0, index);
    PendingPush pending[kRanks];
    UNROLL for (int rank = 0; rank < kRanks; rank++) {
      pending[rank].expect(first + rank * kHidden, tags >> node & 1, exists && rank != skipped);
    }
    receive_pushed(state, pending);
    float sum = 0;
    UNROLL for (const PendingPush& one : pending) sum += one.value(0);
    if (exists) take(node, index, sum);
  });
}
