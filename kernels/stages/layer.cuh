// A decoder layer: five stages, each of which begins by waiting for the one before.
#pragma once
#include "attention.cuh"
#include "product.cuh"

// A block keeps the rows of the residual that it updates, in FP32.
template <int Width>
DEVICE void embed(const State& state) {
  const int items = node_count<Width>() * Out::kMostRows;
  ROLLED for (int i = ptx::thread(); i < items; i += kThreads) {
    const int node = Width == 1 ? 0 : i / Out::kMostRows, index = i - node * Out::kMostRows;
    const u16* row = state.launch.embedding + static_cast<u64>(node_at<Width>(state, node).token) * kHidden;
    if (index < Out::rows(ptx::block())) shared().residual[node][index] = widen(row[Out::first(ptx::block()) + index]);
  }
}

template <bool Biased>
DEVICE void add_to_residual(const State& state, int node, int index, float sum, const u16* bias, Residual mailbox) {
  const int row = Out::first(ptx::block()) + index;
  if (Biased) sum += widen(bias[row]);
  const float value = shared().residual[node][index] += sum;
  publish(desk(state, node).residual[mailbox] + row, ptx::bits(value), tag_of(state.tags, node));
}

template <int Width>
DEVICE void project_qkv(State& state, const LayerVectors& vectors, bool first_layer) {
  project<Qkv, Width>(
      state,
      [&](int) {
        const u32 tags = flipped<Width>(state.tags);  // The layer before's.
        return gather_normed<Qkv, Width>(state, kAfterMlp, tags, vectors.attention_norm, !first_layer);
      },
      [&](int node, int index, const float* sums) {
        publish(desk(state, node).qkv + Qkv::first(ptx::block()) + index, ptx::bits(sums[0] * inverse_rms(node)),
                tag_of(state.tags, node));
      });
}

template <int Width>
DEVICE void project_out(State& state, const LayerVectors& vectors, const Spreads<Width>& spreads) {
  project<Out, Width>(
      state, [&](int) { return gather_attention(state, spreads); },
      [&](int node, int index, const float* sums) {
        add_to_residual<kOutBias>(state, node, index, sums[0], vectors.out_bias, kAfterAttention);
      });
}

template <int Width>
DEVICE void project_gate_up(State& state, const LayerVectors& vectors) {
  project<GateUp, Width>(
      state, [&](int) { return gather_normed<GateUp, Width>(state, kAfterAttention, state.tags, vectors.mlp_norm); },
      [&](int node, int index, const float* sums) {
        const int row = GateUp::first(ptx::block()) + index;
        const float scale = inverse_rms(node);
        const auto input = [&](int i) {
          return kMlpBias ? fmaf(sums[i], scale, widen(vectors.gate_up_bias[GateUp::stored_row(row + i)]))
                          : sums[i] * scale;
        };
        const auto gated = [&](int i) {
          return ptx::divide(input(i), 1 + ptx::exp2(-kLog2E * input(i))) * input(i + 1);
        };
        publish(desk(state, node).activations + row / 4, pair_word(gated(0), gated(2)), tag_of(state.tags, node));
      });
}

template <int Width>
DEVICE void project_down(State& state, const LayerVectors& vectors) {
  project<Down, Width>(
      state, [&](int step) { return gather_activations<Width>(state, step); },
      [&](int node, int index, const float* sums) {
        add_to_residual<kMlpBias>(state, node, index, sums[0], vectors.down_bias, kAfterMlp);
      });
}

template <int Width>
DEVICE void run_layer(State& state, int layer) {
  const LayerVectors& vectors = state.launch.vectors[layer];
  const Spreads<Width> spreads(state, layer);
  state.tags = flipped<Width>(state.tags);
  prefetch_cache(state, spreads, layer);
  project_qkv<Width>(state, vectors, layer == 0);
  state.trace.end_stage(state.launch);
  attend(state, spreads, layer);
  announce(state);
  state.trace.end_stage(state.launch);
  project_out(state, vectors, spreads);
  announce(state);
  state.trace.end_stage(state.launch);
  project_gate_up<Width>(state, vectors);
  announce(state);
  state.trace.end_stage(state.launch);
  project_down<Width>(state, vectors);
  announce(state);
  state.trace.end_stage(state.launch);
}
