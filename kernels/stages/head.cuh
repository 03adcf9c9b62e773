// The LM head. Each block keeps the logits of its own rows; they are never gathered in one place.
#pragma once
#include "gather.cuh"
#include "product.cuh"

// News that any block may have, and that all learn with the chosen token.
constexpr u32 kStopAsked = 1;
constexpr u32 kNotFinite = 2;

constexpr float kLargestLogit = 1e18f;  // Leaves room for differences, and for dividing by a temperature.

DEVICE int first_id() { return Head::first(ptx::block()); }
DEVICE int own_ids(const Launch& launch) { return lesser(Head::rows(ptx::block()), launch.vocab - first_id()); }

// Returns this thread's news.
DEVICE u32 project_head(State& state, int step) {
  const Launch& launch = state.launch;
  u32 news = 0;
  project<Head>(
      state, [&] { return gather_normed<Head>(state, inbox(state).after_mlp, state.tag, launch.final_norm); },
      [&](int index, const float* sums) {
        const int id = first_id() + index;
        const float logit = sums[0] * inverse_rms();
        const bool finite = fabsf(logit) < kLargestLogit;
        if (launch.logits) launch.logits[static_cast<u64>(step) * kVocab + id] = logit;
        if (!finite && id < launch.vocab) news |= kNotFinite;
        shared().head.logits[index] = finite ? logit : 0;
        // A trip to the host is slow, but here the ring has room to hide it.
        if (id == 0 && (ptx::load_host(launch.stop) || ptx::nanoseconds() > shared().deadline_ns)) news |= kStopAsked;
      });
  state.ring.rewind();
  sync_consumers();
  return news;
}

DEVICE void apply_penalties(const Launch& launch) {
  UNROLL_8 for (int i = ptx::thread(); i < own_ids(launch); i += kThreads) {
    const u32 seen = launch.seen[first_id() + i], times = seen & ~kInPrompt;
    if (!seen) continue;
    float logit = shared().head.logits[i];
    logit = logit < 0 ? logit * launch.repetition_penalty : logit / launch.repetition_penalty;
    if (times) logit -= launch.presence_penalty + launch.frequency_penalty * times;
    shared().head.logits[i] = fminf(fmaxf(logit, -kLargestLogit), kLargestLogit);
  }
  sync_consumers();
}
