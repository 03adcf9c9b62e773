// Chooses a token by Gumbel-max: the largest of logit / temperature + noise is a draw from the softmax.
#pragma once
#include "sampling/gumbel.cuh"
#include "sampling/penalties.cuh"
#include "sampling/top_k_top_p.cuh"

struct Candidate {
  static constexpr u32 kIdMask = (1u << kTokenBits) - 1;
  u32 key = 0;   // An ordered score; 0 stands for no candidate.
  u32 rank = 0;  // kIdMask - id, so that the lowest id wins a tie.
  u32 status = 0;

  DEVICE int id() const { return kIdMask - rank; }
  DEVICE u32 number() const { return status << kTokenBits | rank; }
  DEVICE void consider(u32 other_key, u32 other_number) {
    const u32 other_rank = other_number & kIdMask;
    status |= other_number >> kTokenBits;
    if (other_key > key || (other_key == key && other_rank > rank)) {
      key = other_key;
      rank = other_rank;
    }
  }
  DEVICE void settle_in_warp() {
    const u32 best = ptx::warp_max(key);
    rank = ptx::warp_max(key == best ? rank : 0);
    key = best;
    status = ptx::warp_or(status);
  }
};

// Every thread of every rank returns the same candidate. The fences order this token's cache writes before the next
// token's reads.
DEVICE Candidate grid_argmax(State& state, Candidate best) {
  Words<2>* of_warp = shared().warp_results[state.rounds.searches % 2];
  best.settle_in_warp();
  if (lane() == 0) of_warp[warp()] = {best.key, best.number()};
  if (state.warp == 0) ptx::fence();
  sync_consumers();
  if (state.warp == 0) {
    best.consider(of_warp[lane() % kWarps].at[0], of_warp[lane() % kWarps].at[1]);
    best.settle_in_warp();
    all_gather(state, state.launch.mailboxes->argmaxes[state.rounds.argmaxes % 2], state.rounds.argmaxes, best.key,
               best.number(), [&](int, u32 key, u32 number) { best.consider(key, number); });
    best.settle_in_warp();
    if constexpr (kRanks > 1) {
      const u32 round = state.rank_argmaxes++;
      const Words<2> theirs =
          gather_ranks(state, state.launch.link.inbox->argmaxes[round % 2],
                       state.launch.mailboxes->relayed_argmaxes[round % 2], round, best.key, best.number());
      best.consider(theirs.at[0], theirs.at[1]);
      best.settle_in_warp();
    }
    if (lane() == 0) shared().choice = best.number();
    ptx::fence();
  }
  state.rounds.argmaxes++;
  sync_consumers();
  const u32 number = broadcast(shared().choice);
  return {0, number & Candidate::kIdMask, number >> kTokenBits};
}

DEVICE Candidate sample(State& state, const Sequence& sequence, u32 status) {
  adjust_logits(state, sequence);
  const float threshold = find_threshold(state, sequence);
  const Noise noise(sequence.seed, state.position + 1);
  Candidate best;
  best.status = status;
  for (int i = ptx::thread(); i < own_ids(sequence); i += kThreads) {
    const u32 id = first_id() + i;
    const float logit = shared().head.logits[i];
    if (logit < threshold) continue;
    const float score = sequence.temperature == 0 ? logit : logit / sequence.temperature + noise.gumbel(id);
    best.consider(ordered(score), Candidate::kIdMask - id);
  }
  return grid_argmax(state, best);
}
