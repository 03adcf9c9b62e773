// Reading 16-bit values in the model's format.
#pragma once
#include "formats/half.cuh"

constexpr float kLog2E = 1.4426950408889634f;

template <int N>
DEVICE float half_at(const Words<N>& pairs, int i) {
  return i % 2 ? Half::high(pairs.at[i / 2]) : Half::low(pairs.at[i / 2]);
}
DEVICE float sigmoid(float x) { return ptx::divide(1, 1 + ptx::exp2(-kLog2E * x)); }
DEVICE float widen(u16 half) { return Half::low(half); }
DEVICE float widen(float value) { return value; }

// A norm's weights are in 16 bits, or in FP32 where a family adds 1 to them, or absent.
struct Unweighted {};
template <class Where, int N>
struct NormWeights {
  DEVICE void load(Unweighted, int) {}
  DEVICE float at(int) const { return 1; }
};
template <class Weight, int N>
struct NormWeights<const Weight*, N> {
  static constexpr int kWords = N * sizeof(Weight) / 4;
  Words<kWords> words = {};

  DEVICE void load(const Weight* from, int first) { words = ptx::load_early<kWords>(from + first); }
  DEVICE float at(int i) const { return kWords == N ? ptx::from_bits(words.at[i % kWords]) : half_at(words, i); }
};
