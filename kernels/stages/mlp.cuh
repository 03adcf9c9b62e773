// The MLP's two stages.
#pragma once
#include "activations.cuh"
#include "normed.cuh"
#include "product.cuh"
#include "residual.cuh"

// The comparisons let NaN through, as fminf would not.
DEVICE float activate(float gate, float up) {
  if constexpr (kClamped) {
    gate = gate > kGateLimit ? kGateLimit : gate;
    up = (up > kGateLimit ? kGateLimit : up < -kGateLimit ? -kGateLimit : up) + 1;
  }
  return ptx::divide(gate, 1 + ptx::exp2(-kGateSlope * kLog2E * gate)) * up;
}

// A run of GateUp's sums makes two activations.
DEVICE void publish_activations(const State& state, int node, int slot, int index, const float* sums, const u16* bias) {
  const int row = GateUp::first(ptx::block()) + index;
  const float scale = inverse_rms(node);
  const auto input = [&](int i) {
    return kMlpBias ? fmaf(sums[i], scale, widen(bias[GateUp::stored_row(row + i)])) : sums[i] * scale;
  };
  const u32 word = pair_word(activate(input(0), input(1)) * kInputScale, activate(input(2), input(3)) * kInputScale);
  publish(desk(state, node).activations[slot] + row / 4, word, tag_of(state.tags, node));
}

template <int Width>
DEVICE void project_gate_up(State& state, const LayerVectors& vectors) {
  project<GateUp, Width>(
      state, [&](int) { return gather_normed<GateUp, Width>(state, {kAfterAttention, state.tags}, vectors.mlp_norm); },
      [&](int node, int index, const float* sums) {
        publish_activations(state, node, 0, index, sums, vectors.gate_up_bias[0]);
      });
}

template <int Width>
DEVICE void project_down(State& state, const LayerVectors& vectors) {
  ActivationWindows<Width> windows;
  project<Down, Width>(
      state,
      [&](int step) {
        if (step == 0) await_announcements(state);
        return Width == 1 ? gather_activations(state) : windows.gather(state, step, 0);
      },
      [&](int node, int index, const float* sums) {
        add_to_residual(state, node, index, with_bias<kMlpBias>(sums[0], vectors.down_bias[0], index), kAfterMlp);
      });
}
