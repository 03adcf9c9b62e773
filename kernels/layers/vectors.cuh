// A layer's norm weights and biases. Each mixer and each FFN declares its own `Vectors`: see config.example.cuh.
#pragma once
#include "pipeline/layout.cuh"

template <class A>
using MixerVectors = typename A::Vectors;
template <class F>
using FfnVectors = typename F::Vectors;

// A layer's begin at `start`: its mixer's, then its FFN's.
struct LayerVectors {
  const u16* start;

  template <class A>
  DEVICE const MixerVectors<A>& mixer() const {
    return view<MixerVectors<A>>(start);
  }
  template <class F>
  DEVICE const FfnVectors<F>& ffn() const {
    return view<FfnVectors<F>>(start + F::kVectorsAt);
  }
};
