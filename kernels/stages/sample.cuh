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
  Words<2>* of_warp = shared().ballots[state.surveys % 2];
  best.settle_in_warp();
  if (lane() == 0) of_warp[warp()] = {best.key, best.number()};
  if (state.warp == 0) ptx::fence();
  sync_consumers();
  if (state.warp == 0) {
    best.consider(of_warp[lane() % kWarps].at[0], of_warp[lane() % kWarps].at[1]);
    best.settle_in_warp();
    exchange(state, state.launch.mail->votes[state.votes % 2], state.votes, best.key, best.number(),
             [&](u32 key, u32 number) { best.consider(key, number); });
    best.settle_in_warp();
    if (lane() == 0) shared().choice = {best.key, best.number()};
    ptx::fence();
  }
  state.votes++;
  sync_consumers();
  best.consider(shared().choice.at[0], shared().choice.at[1]);
  return best;
}

DEVICE Candidate sample(State& state, u32 news) {
  const Launch& launch = state.launch;
  if (launch.seen) apply_penalties(launch);
  const float floor = find_floor(state);
  const Noise noise(launch.seed, state.position + 1);
  Candidate best;
  best.news = news;
  for (int i = ptx::thread(); i < own_ids(launch); i += kThreads) {
    const u32 id = first_id() + i;
    const float logit = shared().head.logits[i];
    if (logit < floor) continue;
    const float score = launch.temperature == 0 ? logit : logit / launch.temperature + noise.gumbel(id);
    best.consider(ordered(score), Candidate::kIdMask - id);
  }
  return vote(state, best);
}
