// Chooses a token by Gumbel-max: the largest of logit / temperature + noise is a draw from the softmax.
#pragma once
#include "noise.cuh"
#include "truncate.cuh"

struct Candidate {
  static constexpr u32 kIdMask = (1u << kTokenBits) - 1;
  u32 key = 0;   // An ordered score; 0 stands for no candidate.
  u32 rank = 0;  // kIdMask - id, so that the lowest id wins a tie.
  u32 news = 0;

  DEVICE int id() const { return kIdMask - rank; }
  DEVICE u32 number() const { return news << kTokenBits | rank; }
  DEVICE void consider(u32 other_key, u32 other_number) {
    const u32 other_rank = other_number & kIdMask;
    news |= other_number >> kTokenBits;
    if (other_key > key || (other_key == key && other_rank > rank)) {
      key = other_key;
      rank = other_rank;
    }
  }
  DEVICE void settle_in_warp() {
    const u32 best = ptx::warp_max(key);
    rank = ptx::warp_max(key == best ? rank : 0);
    key = best;
    news = ptx::warp_or(news);
  }
};

// Every thread of every block returns the same candidate. The fences order this token's cache writes, which warp 0
// makes, before the next token's reads.
DEVICE Candidate vote(State& state, Candidate best) {
  Words<2>* of_warp = shared().ballots[state.rounds.surveys % 2];
  best.settle_in_warp();
  if (lane() == 0) of_warp[warp()] = {best.key, best.number()};
  if (state.warp == 0) ptx::fence();
  sync_consumers();
  if (state.warp == 0) {
    best.consider(of_warp[lane() % kWarps].at[0], of_warp[lane() % kWarps].at[1]);
    best.settle_in_warp();
    exchange(state, state.launch.mail->votes[state.rounds.votes % 2], state.rounds.votes, best.key, best.number(),
             [&](u32 key, u32 number) { best.consider(key, number); });
    best.settle_in_warp();
    if (lane() == 0) shared().choice = best.number();
    ptx::fence();
  }
  state.rounds.votes++;
  sync_consumers();
  const u32 number = agreed(shared().choice);
  return {0, number & Candidate::kIdMask, number >> kTokenBits};
}

DEVICE Candidate sample(State& state, const Sequence& sequence, u32 news) {
  if (sequence.seen) apply_penalties(sequence);
  const float floor = find_floor(state, sequence);
  const Noise noise(sequence.seed, state.position + 1);
  Candidate best;
  best.news = news;
  for (int i = ptx::thread(); i < own_ids(sequence); i += kThreads) {
    const u32 id = first_id() + i;
    const float logit = shared().head.logits[i];
    if (logit < floor) continue;
    const float score = sequence.temperature == 0 ? logit : logit / sequence.temperature + noise.gumbel(id);
    best.consider(ordered(score), Candidate::kIdMask - id);
  }
  return vote(state, best);
}
