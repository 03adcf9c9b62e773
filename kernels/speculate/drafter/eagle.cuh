// The first half of a pass of an EAGLE-3 drafter: a layer whose QKV reads a token's embedding beside a state.
#pragma once
#include "layers/layer.cuh"
#include "speculate/drafter/taps.cuh"

template <class D>
struct DraftVectors {
  // With any norm's, and the scales that even out the fusion's columns. An MTP layer's norm of the state follows.
  u16 tap_weights[D::kTaps + D::kMtp][kHidden];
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

// Begins a pass: publishes the nodes' states, and multiplies them and their tokens' embeddings, each normalised, by an
// M of its own. The embeddings come first, while the states are on their way. Calls take(of_state, node, index, value).
template <class M, class D, int Tokens, class Take>
DEVICE void multiply_halves(State& state, const Schedules<typename D::Mixer, Tokens>& schedules,
                            const DraftVectors<D>& vectors, const u16* state_norm, Take take) {
  using A = typename D::Mixer;
  state.tags = flipped_tags<Tokens>(state);
  for_own_residuals<Tokens>(
      state, [&](int node, int index, float value) { publish_residual<A>(state, node, index, value, kDraftState); });
  prefetch_cache(state, schedules, 0);
  ROLLED for (int of_state = 0; of_state < 2; of_state++) {
    const u16* norm = of_state ? state_norm : vectors.embedding_norm;
    gemv<M, Tokens>(
        state,
        [&](int) { return load_normed<M, Tokens>(state, Residuals<A>{kDraftState, state.tags, of_state != 0}, norm); },
        [&](int node, int index, const float* sums) {
          take(of_state, node, index, sums[0] * inverse_rms(node, A::kRmsEps));
        });
    if (!of_state) sync_consumers();
  }
}

template <class D, int Tokens>
DEVICE Schedule<typename D::Mixer> eagle_attention(State& state, const DraftVectors<D>& all) {
  using A = typename D::Mixer;
  const MixerVectors<A>& vectors = all.layer().template mixer<A>();
  const Schedules<A, Tokens> schedules(state, 0);
  multiply_halves<typename A::Qkv, D>(state, schedules, all, vectors.attention_norm,
                                      [&](bool of_state, int node, int index, float value) {
                                        float& half = draft_shared<D>().qkv[node][index];
                                        if (of_state) publish_qkv<A>(state, node, index, half + value);
                                        half = value;
                                      });
  if constexpr (D::kNormBeforeResidual) {
    for_own_residuals<1>(state, [&](int, int index, float& value) {
      value *= inverse_rms(0, A::kRmsEps) * own_weight(vectors.attention_norm, index);
    });
  }
  attend(state, schedules, vectors, 0);
  return schedules.uniformly_of(0);
}
