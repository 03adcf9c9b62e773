// A block keeps the rows of the residual that it updates, in FP32.
#pragma once
#include "gemv/rmsnorm.cuh"

// Whether a stage's outputs wait beside the residual, to be summed over ranks or normalised. A drafter's never do.
template <class A>
constexpr bool kOutputsWait = kOutputSets > 0 && !A::kDrafts;

// Where a stage adds its outputs. Experts that are apart have two more sets. Those beside the residual are zero between
// stages.
template <class A = TargetMixer>
DEVICE float* stage_outputs(int node, int set = 0) {
  return shared().residual[kOutputsWait<A> * (1 + set) * kStepTokens + node];
}

template <int Tokens>
DEVICE void embed(const State& state) {
  const int items = node_count<Tokens>(state) * ResidualRows::kMaxRows;
  ROLLED for (int i = ptx::thread(); i < items; i += kThreads) {
    const int node = Tokens == 1 ? 0 : i / ResidualRows::kMaxRows, index = i - node * ResidualRows::kMaxRows;
    const u16* row =
        state.launch.embedding + static_cast<u64>(node_at<TargetMixer, Tokens>(state, node).token) * kHidden;
    if (index < ResidualRows::rows(ptx::block())) {
      shared().residual[node][index] = scaled_embedding(widen(row[ResidualRows::first(ptx::block()) + index]));
      UNROLL for (int set = 0; set < kOutputSets; set++) stage_outputs(node, set)[index] = 0;
    }
  }
}

template <bool Biased>
DEVICE float with_bias(float sum, const u16* bias, int index) {
  return Biased ? sum + widen(bias[ResidualRows::first(ptx::block()) + index]) : sum;
}

template <class A>
DEVICE void publish_residual(const State& state, int node, int index, float value, Residual mailbox) {
  u32* to = node_buffers<A>(state, node).residual[mailbox] + (ResidualRows::first(ptx::block()) + index);
  publish(to, ptx::bits(value), tag_of(state.tags, node));
}

template <class A>
DEVICE void add_to_residual(const State& state, int node, int index, float sum, Residual mailbox) {
  if constexpr (kOutputsWait<A>) {
    stage_outputs(node)[index] += sum;
  } else {
    publish_residual<A>(state, node, index, shared().residual[node][index] += sum, mailbox);
  }
}
