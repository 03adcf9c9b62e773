// Every mixer's first GEMV.
#pragma once
#include "gemv/gemv.cuh"
#include "gemv/rmsnorm.cuh"
#include "layers/vectors.cuh"

template <class A>
DEVICE void publish_qkv(const State& state, int node, int index, float value) {
  publish(mixer_buffers<A>(state, node).qkv + A::Qkv::first(ptx::block()) + index, ptx::bits(value),
          mixer_tag<A>(state, node));
}

// Calls take(node, index within the block's rows, value).
template <class A, int Tokens, class Take>
DEVICE void project_qkv(State& state, const MixerVectors<A>& vectors, bool first_layer, Take take) {
  using Qkv = typename A::Qkv;
  gemv<Qkv, Tokens>(
      state,
      [&](int) {
        const u32 tags = flipped_tags<Tokens>(state);  // The layer before's.
        return load_normed<Qkv, Tokens>(state, Residuals<A>{kAfterMlp, tags, !first_layer}, vectors.attention_norm);
      },
      [&](int node, int index, const float* sums) { take(node, index, sums[0] * inverse_rms(node, A::kRmsEps)); });
}
