// The MLP's two stages.
#pragma once
#include "gemv/activations.cuh"
#include "gemv/gemv.cuh"
#include "gemv/rmsnorm.cuh"
#include "layers/residual.cuh"
#include "layers/vectors.cuh"

// The comparisons let NaN through, as fminf would not.
template <class F>
DEVICE float activate(float gate, float up) {
  if constexpr (F::kClamped) {
    gate = gate > F::kGateLimit ? F::kGateLimit : gate;
    up = (up > F::kGateLimit ? F::kGateLimit : up < -F::kGateLimit ? -F::kGateLimit : up) + 1;
  }
  const float curved =
      F::kGelu ? fmaf(0.044715f * gate * gate, gate, gate) : gate;  // tanh's GELU is a sigmoid of this.
  return ptx::divide(gate, 1 + ptx::exp2(-F::kGateSlope * kLog2E * curved)) * up;
}

// A run of GateUp's sums makes two activations.
template <class L>
DEVICE void publish_activations(const State& state, int node, int slot, int index, const float* sums, const u16* bias) {
  using F = typename L::Ffn;
  const int row = F::GateUp::first(ptx::block()) + index;
  const float scale = inverse_rms(node, F::kRmsEps);
  const auto input = [&](int i) {
    return F::kBias ? fmaf(sums[i], scale, widen(bias[F::GateUp::stored_row(row + i)])) : sums[i] * scale;
  };
  const auto output = [&](int i) { return activate<F>(input(i), input(i + 1)) * F::Down::kInputScale; };
  const float low = output(0), high = output(2);
  publish(ffn_buffers<L>(state, node).activations[slot] + row / 4, pair_word(low, high), ffn_tag<F>(state, node));
}

// For a matrix that reads the residual after attention.
template <class M, class L, int Tokens, class Weight>
DEVICE Normed<M, Tokens> load_ffn_input(State& state, const Weight* norm) {
  return load_normed<M, Tokens>(state, Residuals<typename L::Mixer>{kAfterAttention, state.tags}, norm);
}

template <class L, int Tokens>
DEVICE void project_gate_up(State& state, const FfnVectors<typename L::Ffn>& vectors) {
  using GateUp = typename L::Ffn::GateUp;
  gemv<GateUp, Tokens>(
      state, [&](int) { return load_ffn_input<GateUp, L, Tokens>(state, vectors.mlp_norm); },
      [&](int node, int index, const float* sums) {
        publish_activations<L>(state, node, 0, index, sums, vectors.gate_up_bias[0]);
      });
}

// `Down` times the activations in its mailbox.
template <class L, int Tokens, class Epilogue>
DEVICE void multiply_activations(State& state, Epilogue epilogue) {
  using Down = typename L::Ffn::Down;
  [[maybe_unused]] ActivationWindows<L, Tokens> windows;
  gemv<Down, Tokens>(
      state,
      [&](int k_tile) {
        if (k_tile == 0) await_arrivals<typename L::Mixer>(state);
        if constexpr (Tokens == 1 && !kWindowed<Down, 1>) {
          return load_activations<L>(state);
        } else {
          return windows.load(state, k_tile, 0);
        }
      },
      epilogue);
}

template <class L, int Tokens>
DEVICE void project_down(State& state, const FfnVectors<typename L::Ffn>& vectors) {
  multiply_activations<L, Tokens>(state, [&](int node, int index, const float* sums) {
    const float output = with_bias<L::Ffn::kBias>(sums[0], vectors.down_bias[0], index);
    add_to_residual<typename L::Mixer>(state, node, index, output, kAfterMlp);
  });
}
