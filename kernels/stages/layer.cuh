// A decoder layer: five stages, or six with a router, each of which begins by waiting for the one before.
#pragma once
#include "attention.cuh"
#include "experts.cuh"

template <int Width>
DEVICE void project_qkv(State& state, const LayerVectors& vectors, bool first_layer) {
  project<Qkv, Width>(
      state,
      [&](int) {
        const u32 tags = flipped_tags<Width>(state);  // The layer before's.
        return gather_normed<Qkv, Width>(state, {kAfterMlp, tags, !first_layer}, vectors.attention_norm);
      },
      [&](int node, int index, const float* sums) {
        publish(desk(state, node).qkv + Qkv::first(ptx::block()) + index, ptx::bits(sums[0] * inverse_rms(node)),
                tag_of(state.tags, node));
      });
}

template <int Width>
DEVICE void project_out(State& state, const LayerVectors& vectors, const Spreads<Width>& spreads) {
  const int most_splits = spreads.most_narrow_splits();
  project<Out, Width>(
      state, [&](int) { return gather_attention(state, spreads, most_splits); },
      [&](int node, int index, const float* sums) {
        add_to_residual(state, node, index, with_bias<kOutBias>(sums[0], vectors.out_bias, index), kAfterAttention);
      });
}

template <int Width>
DEVICE void run_layer(State& state, int layer) {
  const LayerVectors& vectors = state.launch.vectors[layer];
  const Spreads<Width> spreads(state, layer);
  state.tags = flipped_tags<Width>(state);
  prefetch_cache(state, spreads, layer);
  project_qkv<Width>(state, vectors, layer == 0);
  state.trace.end_stage(state.launch);
  attend(state, spreads, layer);
  announce(state);
  state.trace.end_stage(state.launch);
  project_out(state, vectors, spreads);
  announce(state);
  if (Width > 1 && layer + 1 < kLayers) plan_attention(state, layer + 1);
  state.trace.end_stage(state.launch);
  if constexpr (kRouted) {
    route<Width>(state, layer);
    state.trace.end_stage(state.launch);
    project_experts_gate_up<Width>(state, vectors);
  } else {
    project_gate_up<Width>(state, vectors);
  }
  announce(state);
  state.trace.end_stage(state.launch);
  if constexpr (kRouted) {
    project_experts_down<Width>(state, vectors);
  } else {
    project_down<Width>(state, vectors);
  }
  announce(state);
  state.trace.end_stage(state.launch);
}
