// One pass of an EAGLE-3 drafter: a layer whose QKV reads a token's embedding beside a state. Its position p has the
// state at p and the token at p + 1. monokernel/reference/drafter.py is its reference.
#pragma once
#include "layers/layer.cuh"
#include "speculate/drafter/head.cuh"
#include "speculate/drafter/taps.cuh"

template <class D>
struct DraftVectors {
  u16 tap_weights[D::kTaps][kHidden];  // With any norm's, and the scales that even out the fusion's columns.
  u16 embedding_norm[kHidden];
  u16 final_norm[kHidden];
  u16 head_weights[kHidden];

  DEVICE LayerVectors layer() const { return {&view<u16>(this + 1)}; }
};

// Calls change(node, row of the hidden state, value) for this block's rows of the nodes' residuals.
template <int Tokens, class Change>
DEVICE void for_own_residuals(const State& state, Change change) {
  ROLLED for (int i = ptx::thread(); i < node_count<Tokens>(state) * ResidualRows::kMaxRows; i += kThreads) {
    const int node = Tokens == 1 ? 0 : i / ResidualRows::kMaxRows, index = i - node * ResidualRows::kMaxRows;
    if (index < ResidualRows::rows(ptx::block())) change(node, index, shared().residual[node][index]);
  }
}
DEVICE float own_weight(const u16* weights, int index) {
  return widen(weights[ResidualRows::first(ptx::block()) + index]);
}

// Leaves the nodes' states in their residuals, a GEMV for each tap.
template <class D>
DEVICE void fuse_taps(State& state, const DraftVectors<D>& vectors) {
  using Fc = typename D::Fc;
  constexpr float kEps = D::Mixer::kRmsEps;
  float* squares = draft_shared<D>().tap_squares;
  ROLLED for (int tap = 0; tap < D::kTaps; tap++) {
    gemv<Fc, kStepTokens>(
        state, [&](int) { return load_normed<Fc, kStepTokens>(state, Taps<D>{tap}, vectors.tap_weights[tap]); },
        [&](int node, int index, const float* sums) {
          float& value = shared().residual[node][index];
          value = (tap ? value : 0) + (D::kNormEachTap ? sums[0] * inverse_rms(node, kEps) : sums[0]);
          if (D::kNormAllTaps && index == 0) squares[node] = (tap ? squares[node] : 0) + sum_of_squares(node);
        });
    sync_consumers();
  }
  if constexpr (D::kNormAllTaps) {
    for_own_residuals<kStepTokens>(state, [&](int node, int, float& value) {
      value *= ptx::rsqrt(fmaf(squares[node], 1.0f / (D::kTaps * kTrueHidden), kEps));
    });
  }
}

// From the nodes' states to their attention outputs. Returns the first node's schedule.
template <class D, int Tokens>
DEVICE Schedule<typename D::Mixer> draft_attention(State& state, const DraftVectors<D>& all) {
  using A = typename D::Mixer;
  using Qkv = typename A::Qkv;
  const MixerVectors<A>& vectors = all.layer().template mixer<A>();
  const Schedules<A, Tokens> schedules(state, 0);
  state.tags = flipped_tags<Tokens>(state);
  for_own_residuals<Tokens>(
      state, [&](int node, int index, float value) { publish_residual<A>(state, node, index, value, kDraftState); });
  prefetch_cache(state, schedules, 0);
  // The embedding's half of the columns comes first, while the states are on their way.
  ROLLED for (int of_state = 0; of_state < 2; of_state++) {
    const u16* norm = of_state ? vectors.attention_norm : all.embedding_norm;
    gemv<Qkv, Tokens>(
        state,
        [&](int) {
          return load_normed<Qkv, Tokens>(state, Residuals<A>{kDraftState, state.tags, of_state != 0}, norm);
        },
        [&](int node, int index, const float* sums) {
          float& half = draft_shared<D>().qkv[node][index];
          const float value = sums[0] * inverse_rms(node, A::kRmsEps);
          if (of_state) publish_qkv<A>(state, node, index, half + value);
          half = value;
        });
    if (!of_state) sync_consumers();
  }
  if constexpr (D::kNormBeforeResidual) {
    for_own_residuals<1>(state, [&](int, int index, float& value) {
      value *= inverse_rms(0, A::kRmsEps) * own_weight(vectors.attention_norm, index);
    });
  }
  attend(state, schedules, vectors, 0);
  return schedules.uniformly_of(0);
}

// The rest is for the first node alone, which has the last position. It leaves the next state in that one's residual.
template <class D>
DEVICE void draft_token(State& state, const DraftVectors<D>& vectors, const Schedule<typename D::Mixer>& schedule,
                        const Sequence& sequence, DraftChoices& choices) {
  using A = typename D::Mixer;
  project_out(state, vectors.layer().template mixer<A>(), Schedules<A, 1>(schedule));
  project_gate_up<D, 1>(state, vectors.layer().template ffn<typename D::Ffn>());
  project_down<D, 1>(state, vectors.layer().template ffn<typename D::Ffn>());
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
