// The first half of a pass where the drafter is a model's own multi-token prediction (MTP) layer: one matrix makes a
// residual from a token's embedding and a state, and an ordinary layer follows.
#pragma once
#include "speculate/drafter/eagle.cuh"

// The target's last hidden states, times its final norm's weights. The next norm divides them anyway.
template <class D>
DEVICE void load_taps(const State& state, const DraftVectors<D>& vectors) {
  for_own_residuals<kStepTokens>(state, [&](int node, int index, float& value) {
    const Node& entry = draft_shared<D>().nodes[node];
    const float* tap = taps_at<D>(state.launch.sequences[entry.sequence], entry.position, 0);
    value = ptx::from_bits(ptx::load_relaxed<1>(tap + ResidualRows::first(ptx::block()) + index).at[0]) *
            own_weight(vectors.tap_weights[0], index);
  });
  sync_consumers();  // The catch-up's AttentionPlan is read next.
}

// As eagle_attention.
template <class D, int Tokens>
DEVICE Schedule<typename D::Mixer> mtp_attention(State& state, const DraftVectors<D>& all) {
  using A = typename D::Mixer;
  const MixerVectors<A>& vectors = all.layer().template mixer<A>();
  const Schedules<A, Tokens> schedules(state, 0);
  multiply_halves<typename D::Fc, D>(state, schedules, all, all.tap_weights[D::kTaps],
                                     [&](bool of_state, int node, int index, float value) {
                                       float& sum = shared().residual[node][index];
                                       sum = of_state ? sum + value : value;
                                       if (of_state) publish_residual<A>(state, node, index, sum, kDraftInput);
                                     });
  sync_consumers();  // Before Shared::squares is written again.
  project_qkv<A, Tokens>(state, vectors, Residuals<A>{kDraftInput, state.tags},
                         [&](int node, int index, float value) { publish_qkv<A>(state, node, index, value); });
  attend_heads(state, schedules, vectors, 0);
  return schedules.uniformly_of(0);
}
