// Top-k, top-p and min-p. Each keeps the logits from some threshold upwards, so nothing is sorted: the blocks search
// for it together, each warp trying one candidate in each round.
#pragma once
#include "comm/all_gather.cuh"
#include "comm/link.cuh"
#include "layers/lm_head.cuh"

// The logits at or above a threshold, in the whole vocabulary.
struct Tally {
  float threshold;
  float mass;  // The likeliest token has a mass of 1.
  u32 count;
};

struct ThresholdSearch {
  State& state;
  const Sequence& sequence;
  float most, least;

  DEVICE ThresholdSearch(State& state, const Sequence& sequence) : state(state), sequence(sequence) {
    const u32 flip = warp() % 2 ? ~0u : 0;  // Odd warps seek the least.
    u32 key = 0;
    for (int i = lane(); i < own_ids(sequence); i += 32) {
      const float logit = shared().head.logits[i];
      key = greater(key, logit < -kLargestLogit ? 0 : ordered(logit) ^ flip);  // Masked ones don't count.
    }
    all_gather(state, mailbox(), state.rounds.searches, ptx::warp_max(key), 0,
               [&](int, u32 theirs, u32) { key = greater(key, theirs); });
    if constexpr (kRanks > 1) key = of_ranks(ptx::warp_max(key), 0).at[0];
    const Words<2>* found = pool({ptx::warp_max(key) ^ flip, 0});
    most = from_ordered(found[0].at[0]);
    least = from_ordered(found[1].at[0]);
  }

  // Tallies each warp's own threshold. Returns every warp's (mass, count).
  DEVICE const Words<2>* tally(float threshold) {
    const float scale = ptx::divide(kLog2E, sequence.temperature);
    float mass = 0;
    u32 count = 0;
    _Pragma("unroll 4") for (int i = lane(); i < own_ids(sequence); i += 32) {
      const float logit = shared().head.logits[i];
      mass += logit >= threshold ? ptx::exp2((logit - most) * scale) : 0;
      count += logit >= threshold;
    }
    float all_mass = 0;
    u32 all_count = 0;
    all_gather(state, mailbox(), state.rounds.searches, ptx::bits(warp_sum(mass)), ptx::warp_add(count),
               [&](int, u32 theirs, u32 number) {
                 all_mass += ptx::from_bits(theirs);
                 all_count += number;
               });
    if constexpr (kRanks > 1) {
      const Words<2> theirs = of_ranks(ptx::bits(warp_sum(all_mass)), ptx::warp_add(all_count));
      all_mass = ptx::from_bits(theirs.at[0]);
      all_count = theirs.at[1];
    }
    return pool({ptx::bits(warp_sum(all_mass)), ptx::warp_add(all_count)});
  }

  // Raises `kept` to the fewest logits that still make `goal`, by mass or by count. Ties stay together.
  DEVICE Tally tighten(Tally kept, bool by_mass, float goal) {
    Tally short_of = {most + 0.01f * (1 + fabsf(most)), 0, 0};
    bool moved = true;
    while (moved && kept.count - short_of.count > 1 && (by_mass || kept.count > goal)) {
      const float low = kept.threshold, stride = (short_of.threshold - low) * (1.0f / (kWarps + 1));
      const Words<2>* found = tally(fmaf(stride, warp() + 1, low));
      moved = false;
      ROLLED for (int w = 0; w < kWarps; w++) {
        const Tally tried = {fmaf(stride, w + 1, low), ptx::from_bits(found[w].at[0]), found[w].at[1]};
        if (tried.threshold <= kept.threshold || tried.threshold >= short_of.threshold) continue;
        moved = true;
        if (tried.count > 0 && (by_mass ? tried.mass : tried.count) >= goal) {
          kept = tried;
        } else {
          short_of = tried;
        }
      }
    }
    return kept;
  }

 private:
  DEVICE u32 (*mailbox())[2] { return state.launch.mailboxes->searches[state.rounds.searches % 2][warp()]; }
  DEVICE Words<2> of_ranks(u32 word, u32 number) {
    const u32 round = state.rounds.searches;
    return gather_ranks(state, state.launch.link.inbox->searches[round % 2][warp()],
                        state.launch.mailboxes->relayed_searches[round % 2][warp()], round, word, number);
  }

  // Ends a round: shares each warp's finding with the block.
  DEVICE const Words<2>* pool(Words<2> finding) {
    Words<2>* found = shared().warp_results[state.rounds.searches++ % 2];
    if (lane() == 0) found[warp()] = finding;
    sync_consumers();
    return found;
  }
};

// The least logit that may be chosen.
DEVICE float find_threshold(State& state, const Sequence& sequence) {
  const bool by_count = sequence.top_k > 0 && sequence.top_k < sequence.vocab;
  if (sequence.temperature == 0 || !(by_count || sequence.top_p < 1 || sequence.min_p > 0)) return -kLargestLogit;
  ThresholdSearch search(state, sequence);
  Tally kept = {search.least, 0, static_cast<u32>(sequence.vocab)};
  if (by_count) kept = search.tighten(kept, false, sequence.top_k);
  if (sequence.top_p < 1) {
    if (kept.mass == 0) kept.mass = ptx::from_bits(search.tally(kept.threshold)[0].at[0]);
    kept = search.tighten(kept, true, sequence.top_p * kept.mass);
  }
  return sequence.min_p > 0 ? fmaxf(kept.threshold, search.most + sequence.temperature * logf(sequence.min_p))
                            : kept.threshold;
}
