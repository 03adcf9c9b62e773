// One pass of a drafter. Its position p has the state at p and the token at p + 1. monokernel/reference/drafter.py is
// its reference.
#pragma once
#include "speculate/drafter/head.cuh"
#include "speculate/drafter/mtp.cuh"

// From the nodes' states, or in a catch-up the target's hidden states, to their attention. Returns the first node's
// schedule.
template <class D, int Tokens>
DEVICE Schedule<typename D::Mixer> draft_attention(State& state, const DraftVectors<D>& vectors) {
  if constexpr (D::kMtp) {
    if constexpr (Tokens > 1) load_taps(state, vectors);
    return mtp_attention<D, Tokens>(state, vectors);
  } else {
    if constexpr (Tokens > 1) fuse_taps(state, vectors);
    return eagle_attention<D, Tokens>(state, vectors);
  }
}

// The rest is for the first node alone, which has the last position. It leaves the next state in that one's residual.
template <class D>
DEVICE void draft_token(State& state, const DraftVectors<D>& vectors, const Schedule<typename D::Mixer>& schedule,
                        const Sequence& sequence, DraftChoices& choices) {
  using A = typename D::Mixer;
  project_heads(state, vectors.layer().template mixer<A>(), Schedules<A, 1>(schedule));
  const auto& ffn = vectors.layer().template ffn<typename D::Ffn>();
  if constexpr (D::Ffn::kRouted) {
    route<D, 1>(state, ffn, 0);
    project_experts_gate_up<D, 1>(state, ffn);
    project_experts_down<D, 1>(state, ffn);
  } else {
    project_gate_up<D, 1>(state, ffn);
    project_down<D, 1>(state, ffn);
  }
  score_drafts<D>(state, sequence, vectors.head_weights);
  if constexpr (D::kFeedNormed) {
    for_own_residuals<1>(state, [&](int, int index, float& value) {
      value *= inverse_rms(0, A::kRmsEps) * own_weight(vectors.final_norm, index);
    });
  }
  sync_consumers();
  if (state.warp == 0) choose_drafts<D>(state, choices);
  sync_consumers();
}
