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

// What a layer of the target reads, once its own tags are flipped.
template <class A, int Tokens>
DEVICE Residuals<A> layer_input(const State& state, int layer) {
  return {kAfterMlp, flipped_tags<Tokens>(state), layer != 0};
}

// Calls take(node, index within the block's rows, value).
template <class A, int Tokens, class Take>
DEVICE void project_qkv(State& state, const MixerVectors<A>& vectors, const Residuals<A>& input, Take take) {
  using Qkv = typename A::Qkv;
  gemv<Qkv, Tokens>(
      state, [&](int) { return load_normed<Qkv, Tokens>(state, input, vectors.attention_norm); },
      [&](int node, int index, const float* sums) { take(node, index, sums[0] * inverse_rms(node, A::kRmsEps)); });
}
