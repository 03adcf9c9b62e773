// The MLP's two stages, for each woken expert in turn. Every block has some rows of every expert, so the work is even
// whatever the router chooses. A node's experts are added in the order of their ids, whatever shares its step.
#pragma once
#include "mlp.cuh"
#include "router.cuh"

template <int Width>
DEVICE int woken_count() {
  return Width == 1 ? kActive : agreed(routes().count);
}

// They are on their way while the first expert's weights are.
template <int Width>
DEVICE void prefetch_biases(const State& state, const LayerVectors& vectors) {
  const int block = ptx::block(), count = woken_count<Width>();
  const auto spread = [](int rows) { return (rows - 1) * (lane() / 2) / 15; };  // From the first row to the last.
  const int gate_up = GateUp::stored_row(GateUp::first(block) + spread(GateUp::rows(block) / 2) * 2 + lane() % 2);
  const int down = Down::first(block) + spread(Down::rows(block));
  ROLLED for (int turn = state.warp; turn < count; turn += kWarps) {
    ptx::prefetch_line(vectors.gate_up_bias[routes().woken[turn]] + gate_up);
    ptx::prefetch_line(vectors.down_bias[routes().woken[turn]] + down);
  }
}

template <int Width>
DEVICE void project_experts_gate_up(State& state, const LayerVectors& vectors) {
  if constexpr (kMlpBias) prefetch_biases<Width>(state, vectors);
  // The router's input is still there. But in FP16 each warp has scaled its own steps, and the experts' may differ.
  Gathered input = {Plain{}.settle()};
  if constexpr (Half::kNarrowRange) {
    input = {gather_normed<GateUp, Width>(state, {kAfterAttention, state.tags}, vectors.mlp_norm).settle()};
  }
  const int count = woken_count<Width>();
  ROLLED for (int turn = 0; turn < count; turn++) {
    project<GateUp, Width>(
        state, [&](int) { return input; },
        [&](int node, int index, const float* sums) {
          const int expert = routes().woken[turn], slot = routes().slots[node][expert];
          if (slot >= 0) publish_activations(state, node, slot, index, sums, vectors.gate_up_bias[expert]);
        });
    state.ring.rewind();
  }
}

// A lone node gathers all its experts' activations at once. Several have room for one expert's at a time.
template <int Width>
DEVICE void project_experts_down(State& state, const LayerVectors& vectors) {
  const int count = woken_count<Width>();
  await_announcements(state);
  if constexpr (Width == 1) gather_activations(state);
  ROLLED for (int turn = 0; turn < count; turn++) {
    const int expert = routes().woken[turn];
    const auto slot_of = [&](int node) { return routes().slots[node][expert]; };
    ActivationWindows<Width> windows;
    project<Down, Width>(
        state,
        [&](int step) {
          return Width == 1 ? Plain{} : windows.gather(state, step, slot_of(windows.own_node(state) % Width));
        },
        [&](int node, int index, const float* sums) {
          float& value = shared().residual[node][index];
          if (const int slot = slot_of(node); slot >= 0) {
            const float output = with_bias<kMlpBias>(sums[0], vectors.down_bias[expert], index);
            value = fmaf(routes().weights[node][slot], output, value);
          }
          if (turn + 1 == count) publish_residual(state, node, index, value, kAfterMlp);
        },
        Width == 1 ? slot_of(0) * Down::kSteps : 0);
    state.ring.rewind();
  }
}
