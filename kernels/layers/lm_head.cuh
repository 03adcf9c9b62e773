// The LM head. Each block keeps the logits of its own rows; they are never gathered in one place.
#pragma once
#include "gemv/gemv.cuh"
#include "gemv/rmsnorm.cuh"

// Status flags that any block may have, and that all learn with the chosen token.
constexpr u32 kStopAsked = 1;
constexpr u32 kNotFinite = 2;

constexpr float kLargestLogit = 1e18f;  // Leaves range for differences, and for dividing by a temperature.

// Each rank has a run of the vocabulary. The last one's may be padded.
DEVICE int first_id() { return Head::first(ptx::block()) + (kRanks > 1 ? shared().rank * Head::kRows : 0); }
DEVICE int own_ids(const Sequence& sequence) { return lesser(Head::rows(ptx::block()), sequence.vocab - first_id()); }

// kSoftcap * tanh(logit / kSoftcap). Infinity stays an error.
DEVICE float soft_capped(float logit) {
  return kSoftcap > 0 ? fmaf(logit, 0, kSoftcap * fmaf(2, sigmoid(logit * (2 / greater(kSoftcap, 1e-9f))), -1)) : logit;
}

// Hands one of this block's logits to the sampler. Returns this thread's status flags.
DEVICE u32 offer_logit(const State& state, const Sequence& sequence, int index, float logit) {
  const int id = first_id() + index;
  const bool finite = fabsf(logit) < kLargestLogit;
  if (sequence.logits && (kRanks == 1 || id < kVocab)) {
    sequence.logits[static_cast<u64>(state.position - sequence.first) * kVocab + id] = logit;
  }
  shared().head.logits[index] = finite ? logit : 0;
  return !finite && id < sequence.vocab ? kNotFinite : 0;
}

// Returns this thread's status flags. With several nodes, the logits wait for fetch_logits.
template <int Tokens>
DEVICE u32 project_head(State& state) {
  const Launch& launch = state.launch;
  u32 status = 0;
  gemv<Head, Tokens>(
      state,
      [&](int) {
        return load_normed<Head, Tokens>(state, Residuals<TargetMixer>{kAfterMlp, state.tags}, launch.final_norm);
      },
      [&](int node, int index, const float* sums) {
        const int id = first_id() + index;
        const float logit = soft_capped(kLaneMean ? sums[0] : sums[0] * inverse_rms(node, kRmsEps));
        if (Tokens == 1) status |= offer_logit(state, launch.sequences[0], index, logit);
        if (Tokens > 1) launch.node_logits[node * Head::kRows + Head::first(ptx::block()) + index] = logit;
        if (node > 0 || id > 0) return;
        // A trip to the host is slow, but here the ring is long enough to hide it.
        if (ptx::load_host(launch.stop) || ptx::nanoseconds() > shared().deadline_ns) status |= kStopAsked;
      });
  state.ring.rewind();
  sync_consumers();
  return status;
}

DEVICE u32 fetch_logits(const State& state, const Sequence& sequence, int node) {
  constexpr int kTogether = lesser(8, ceil_div(Head::kMaxRows, kThreads));
  const float* from = state.launch.node_logits + node * Head::kRows + Head::first(ptx::block());
  const int rows = Head::rows(ptx::block());
  u32 status = 0;
  ROLLED for (int first = ptx::thread(); first < rows; first += kTogether * kThreads) {
    float logits[kTogether];
    UNROLL for (int i = 0; i < kTogether; i++) logits[i] = from[lesser(first + i * kThreads, rows - 1)];
    UNROLL for (int i = 0; i < kTogether; i++) {
      if (first + i * kThreads < rows) status |= offer_logit(state, sequence, first + i * kThreads, logits[i]);
    }
  }
  sync_consumers();
  return status;
}
