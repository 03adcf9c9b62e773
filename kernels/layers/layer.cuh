// A decoder layer: a mixer and an FFN, in five stages or a few more, each of which begins by waiting for the one
// before. The stages take the mixer's type A, or the FFN's in L, as a template argument.
#pragma once
#include "attention/latent.cuh"
#include "delta_net/conv.cuh"
#include "delta_net/delta_rule.cuh"
#include "layers/lanes.cuh"
#include "layers/moe.cuh"
#include "layers/output_norm.cuh"
#include "layers/ranks.cuh"

template <class A>
DEVICE void add_mixer_output(const State& state, const MixerVectors<A>& vectors, int node, int index, float sum) {
  if constexpr (A::kOutBias) sum = with_bias<true>(sum, vectors.out_bias, index);
  add_to_residual<A>(state, node, index, sum, kAfterAttention);
}

// Straight from attention's splits.
template <class A, int Tokens>
DEVICE void project_out(State& state, const MixerVectors<A>& vectors, const Schedules<A, Tokens>& schedules) {
  const int max_splits = schedules.max_merged_splits();
  gemv<typename A::Out, Tokens>(
      state, [&](int) { return load_attention<typename A::Out>(state, schedules, max_splits); },
      [&](int node, int index, const float* sums) { add_mixer_output<A>(state, vectors, node, index, sums[0]); });
}

// From what publish_mixed sent.
template <class A, int Tokens>
DEVICE void project_mixed(State& state, const MixerVectors<A>& vectors) {
  signal_arrival<A>(state);
  state.trace.end_stage(state.launch);
  multiply_activations<Beside<A, typename A::Output>, Tokens>(state, [&](int node, int index, const float* sums) {
    add_mixer_output<A>(state, vectors, node, index, sums[0]);
  });
}

template <int Tokens>
DEVICE void flip_tags(State& state, int own_shift) {
  state.tags = flipped_tags<Tokens>(state);
  if (own_shift > 0) state.tags = flipped_tags<Tokens>(state, own_shift);
}

// From QKV's rows to the splits.
template <class A, int Tokens>
DEVICE void attend_heads(State& state, const Schedules<A, Tokens>& schedules, const MixerVectors<A>& vectors,
                         int layer) {
  if constexpr (A::kLatent) {
    project_queries<A, Tokens>(state, vectors);
    state.trace.end_stage(state.launch);
    attend<A, Tokens, LatentHeads<A>>(state, schedules, vectors, layer);
  } else {
    state.trace.end_stage(state.launch);
    attend(state, schedules, vectors, layer);
  }
}

// And from those to the residual.
template <class A, int Tokens>
DEVICE void project_heads(State& state, const MixerVectors<A>& vectors, const Schedules<A, Tokens>& schedules) {
  if constexpr (A::kLatent) {
    signal_arrival<A>(state);
    project_values(state, schedules);
    project_mixed<A, Tokens>(state, vectors);
  } else if constexpr (A::kWide || A::kGated) {
    publish_merged(state, schedules, vectors);
    project_mixed<A, Tokens>(state, vectors);
  } else {
    signal_arrival<A>(state);
    state.trace.end_stage(state.launch);
    project_out(state, vectors, schedules);
  }
}

template <class A, int Tokens>
DEVICE void run_attention(State& state, const MixerVectors<A>& vectors, int layer) {
  const Schedules<A, Tokens> schedules(state, layer);
  flip_tags<Tokens>(state, A::kTagShift);
  prefetch_cache(state, schedules, layer);
  project_qkv<A, Tokens>(state, vectors, layer_input<A, Tokens>(state, layer),
                         [&](int node, int index, float value) { publish_qkv<A>(state, node, index, value); });
  attend_heads(state, schedules, vectors, layer);
  project_heads(state, vectors, schedules);
}

template <class A, int Tokens>
DEVICE void run_delta_net(State& state, const MixerVectors<A>& vectors, int layer) {
  flip_tags<Tokens>(state, A::kTagShift);
  prefetch_matrices<A, Tokens>(state, vectors, layer);
  project_and_convolve<A, Tokens>(state, vectors, layer);
  state.trace.end_stage(state.launch);
  apply_delta_rule<A, Tokens>(state, vectors, layer);
  project_mixed<A, Tokens>(state, vectors);
}

// In a step of several nodes, ahead of the layer.
DEVICE void plan_layer(const State& state, int layer) {
  visit_kind(Mixers{}, layer, [&](auto mixer) {
    if constexpr (!decltype(mixer)::kRecurrent) plan_attention<decltype(mixer)>(state, layer);
  });
}

template <class A, int Tokens>
DEVICE void run_mixer(State& state, const MixerVectors<A>& vectors, int layer) {
  if constexpr (A::kRecurrent) {
    run_delta_net<A, Tokens>(state, vectors, layer);
  } else {
    run_attention<A, Tokens>(state, vectors, layer);
  }
  if constexpr (kOutputNorms) {
    if constexpr (kRanks > 1) {
      sync_consumers();
      all_reduce_outputs<Tokens>(state, kAfterAttention, state.tags, 0);
    }
    publish_normalised<A, Tokens>(state, kAfterAttention, vectors.attention_out_norm, 1, [](int) {});
  } else if constexpr (kLanes) {
    update_lane<Tokens>(state, layer, kAfterAttention);
  } else if constexpr (kRanks > 1) {
    all_reduce_into_residual<Tokens>(state, kAfterAttention);
  }
}

template <class F, int Tokens>
DEVICE void publish_ffn_normalised(State& state, const FfnVectors<F>& vectors) {
  if constexpr (kRanks > 1) {
    sync_consumers();
    all_reduce_outputs<Tokens>(state, kAfterMlp, state.tags, F::kApart);
    if constexpr (F::kApart) all_reduce_outputs<Tokens>(state, kExpertsStage, state.tags >> F::kTagShift, 2);
  }
  float factor = 1;
  if constexpr (F::kScaled) factor = widen(vectors.residual_scale[0]);
  publish_normalised<TargetMixer, Tokens>(
      state, kAfterMlp, vectors.mlp_out_norm, factor, [&]([[maybe_unused]] int node) {
        if constexpr (F::kApart) {
          float* sum = stage_outputs(node);
          add_normalised<TargetMixer>(state, node, kSharedOutput, stage_outputs(node, 1), vectors.shared_out_norm, sum);
          add_normalised<TargetMixer>(state, node, kExpertsOutput, stage_outputs(node, 2), vectors.experts_out_norm,
                                      sum);
        }
      });
}

template <class F, int Tokens>
DEVICE void run_ffn(State& state, const FfnVectors<F>& vectors, int layer) {
  using L = Beside<TargetMixer, F>;
  if (F::kTagShift > 0) state.tags = flipped_tags<Tokens>(state, F::kTagShift);
  if constexpr (F::kRouted) {
    route<L, Tokens>(state, vectors, layer);
    state.trace.end_stage(state.launch);
    project_experts_gate_up<L, Tokens>(state, vectors);
  } else {
    project_gate_up<L, Tokens>(state, vectors);
  }
  signal_arrival<TargetMixer>(state);
  state.trace.end_stage(state.launch);
  if constexpr (F::kRouted) {
    project_experts_down<L, Tokens>(state, vectors);
  } else {
    project_down<L, Tokens>(state, vectors);
    if (kRouted) state.ring.rewind();  // Among routed layers, each is a segment.
  }
  if constexpr (kOutputNorms) {
    publish_ffn_normalised<F, Tokens>(state, vectors);
  } else if constexpr (kLanes) {
    update_lane<Tokens>(state, layer, kAfterMlp);
  } else if constexpr (kRanks > 1) {
    all_reduce_into_residual<Tokens>(state, kAfterMlp);
  }
  signal_arrival<TargetMixer>(state);
  state.trace.end_stage(state.launch);
}

// Each mixer's code is there once, and each FFN's, however layers pair them.
template <int Tokens>
DEVICE void run_layer(State& state, int layer) {
  state.layer = layer;
  const LayerVectors vectors = {state.launch.vectors + static_cast<long long>(layer) * kVectorValues};
  visit_kind(Mixers{}, layer, [&](auto mixer) {
    using A = decltype(mixer);
    run_mixer<A, Tokens>(state, vectors.mixer<A>(), layer);
  });
  signal_arrival<TargetMixer>(state);
  if (Tokens > 1 && layer + 1 < kLayers) plan_layer(state, layer + 1);
  state.trace.end_stage(state.launch);
  visit_kind(Ffns{}, layer, [&](auto ffn) {
    using F = decltype(ffn);
    run_ffn<F, Tokens>(state, vectors.ffn<F>(), layer);
  });
}
