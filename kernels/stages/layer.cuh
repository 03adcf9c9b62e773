// A decoder layer: five stages, each of which begins by waiting for the one before.
#pragma once
#include "attention.cuh"
#include "product.cuh"

// A block keeps the rows of the residual that it updates, in FP32.
DEVICE void embed(const State& state) {
  const u16* row = state.launch.embedding + static_cast<u64>(state.token) * kHidden + Out::first(ptx::block());
  for (int i = ptx::thread(); i < Out::rows(ptx::block()); i += kThreads) shared().residual[i] = widen(row[i]);
}

template <bool Biased>
DEVICE void add_to_residual(const State& state, int index, float sum, const u16* bias, u32* mailbox) {
  const int row = Out::first(ptx::block()) + index;
  if (Biased) sum += widen(bias[row]);
  broadcast(mailbox + row, ptx::bits(shared().residual[index] += sum), state.tag);
}

DEVICE void project_qkv(State& state, const LayerVectors& vectors, bool first_layer) {
  project<Qkv>(
      state,
      [&] {
        return gather_normed<Qkv>(state, inbox(state).after_mlp, state.tag ^ 1, vectors.attention_norm, !first_layer);
      },
      [&](int index, const float* sums) {
        publish(state.launch.mail->qkv + Qkv::first(ptx::block()) + index, ptx::bits(sums[0] * inverse_rms()),
                state.tag);
      });
}

DEVICE void project_out(State& state, const LayerVectors& vectors, const Spread& spread) {
  project<Out>(
      state, [&] { return gather_attention(state, spread); },
      [&](int index, const float* sums) {
        add_to_residual<kOutBias>(state, index, sums[0], vectors.out_bias, outbox(state).after_attention);
      });
}

DEVICE void project_gate_up(State& state, const LayerVectors& vectors) {
  project<GateUp>(
      state, [&] { return gather_normed<GateUp>(state, inbox(state).after_attention, state.tag, vectors.mlp_norm); },
      [&](int index, const float* sums) {
        const int row = GateUp::first(ptx::block()) + index;
        const float scale = inverse_rms();
        const auto input = [&](int i) {
          return kMlpBias ? sums[i] * scale + widen(vectors.gate_up_bias[GateUp::stored_row(row + i)])
                          : sums[i] * scale;
        };
        const auto gated = [&](int i) {
          return ptx::divide(input(i), 1 + ptx::exp2(-kLog2E * input(i))) * input(i + 1);
        };
        broadcast(outbox(state).activations + row / 4, pair_word(gated(0), gated(2)), state.tag);
      });
}

DEVICE void project_down(State& state, const LayerVectors& vectors) {
  project<Down>(
      state, [&] { return gather_activations(state); },
      [&](int index, const float* sums) {
        add_to_residual<kMlpBias>(state, index, sums[0], vectors.down_bias, outbox(state).after_mlp);
      });
}

DEVICE void run_layer(State& state, int layer) {
  const LayerVectors& vectors = state.launch.vectors[layer];
  const Spread spread(state, layer);
  state.tag ^= 1;
  prefetch_cache(state, spread, layer);
  project_qkv(state, vectors, layer == 0);
  state.trace.end_stage(state.launch);
  attend(state, spread, layer);
  announce(state);
  state.trace.end_stage(state.launch);
  project_out(state, vectors, spread);
  announce(state);
  state.trace.end_stage(state.launch);
  project_gate_up(state, vectors);
  announce(state);
  state.trace.end_stage(state.launch);
  project_down(state, vectors);
  announce(state);
  state.trace.end_stage(state.launch);
}
