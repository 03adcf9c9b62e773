// The MLP's two stages, for each active expert in turn. Every block has some rows of every expert, so the work is even
// whatever the router chooses. A node's experts are added in the order of their ids, whatever shares its step.
#pragma once
#include "layers/mlp.cuh"
#include "layers/router.cuh"

template <class L, int Tokens>
DEVICE int active_count() {
  return Tokens == 1 ? L::Ffn::kActive : broadcast(routes().count);
}

// They are on their way while the first expert's weights are.
template <class L, int Tokens>
DEVICE void prefetch_biases(const State& state, const FfnVectors<typename L::Ffn>& vectors) {
  using F = typename L::Ffn;
  const int block = ptx::block(), count = active_count<L, Tokens>();
  const auto spaced = [](int rows) { return (rows - 1) * (lane() / 2) / 15; };  // From the first row to the last.
  const int gate_up =
      F::GateUp::stored_row(F::GateUp::first(block) + spaced(F::GateUp::rows(block) / 2) * 2 + lane() % 2);
  const int down = F::Down::first(block) + spaced(F::Down::rows(block));
  ROLLED for (int turn = state.warp; turn < count; turn += kWarps) {
    ptx::prefetch_line(vectors.gate_up_bias[routes().active[turn]] + gate_up);
    ptx::prefetch_line(vectors.down_bias[routes().active[turn]] + down);
  }
}

template <class F>
DEVICE const auto* experts_norm(const FfnVectors<F>& vectors) {
  if constexpr (F::kApart) {
    return vectors.experts_norm;
  } else {
    return vectors.mlp_norm;
  }
}

// The router's input is still there, unless it is `Lost`. But in FP16 each warp has scaled its own K-tiles, and M's may
// differ.
template <class M, class L, int Tokens, bool Lost, class Weight>
DEVICE Reused after_router(State& state, const Weight* norm) {
  if constexpr (Lost || Half::kNarrowRange) {
    return {load_ffn_input<M, L, Tokens>(state, norm).settle()};
  } else {
    return {Unscaled{}.settle()};
  }
}

// A shared expert's two stages lie on either side of the choice, so that each hides the other's exchange.
template <class L, int Tokens>
DEVICE void project_shared_gate_up(State& state, const FfnVectors<typename L::Ffn>& vectors) {
  using Own = Beside<typename L::Mixer, typename L::Ffn::SharedExpert>;
  using GateUp = typename Own::Ffn::GateUp;
  if (L::Ffn::kApart || Half::kNarrowRange) sync_consumers();  // The router may still be reading Shared::squares.
  gemv<GateUp, Tokens>(
      state, [&](int) { return after_router<GateUp, L, Tokens, L::Ffn::kApart>(state, vectors.mlp_norm); },
      [&](int node, int index, const float* sums) { publish_activations<Own>(state, node, 0, index, sums, nullptr); });
}
template <class L, int Tokens>
DEVICE void project_shared_down(State& state) {
  using F = typename L::Ffn;
  multiply_activations<Beside<typename L::Mixer, typename F::SharedExpert>, Tokens>(
      state, [&](int node, int index, const float* sums) {
        float& value = stage_outputs<typename L::Mixer>(node, F::kApart)[index];
        value = fmaf(F::kSharedGate ? routes().weights[node][F::kActive + F::kSharedGate - 1] : 1, sums[0], value);
      });
}

// Up to the experts' own matrices.
template <class L, int Tokens>
DEVICE void route(State& state, const FfnVectors<typename L::Ffn>& vectors, int layer) {
  static_assert(kStepTokens <= kWarps, "a warp takes a node");
  score_experts<L, Tokens>(state, vectors);
  if constexpr (L::Ffn::kShared) {
    project_shared_gate_up<L, Tokens>(state, vectors);
    signal_arrival<typename L::Mixer>(state);
  } else {
    state.ring.rewind();
  }
  if (state.warp < node_count<Tokens>(state)) choose_experts<L>(state, vectors, layer, state.warp);
  if (Tokens > 1) sync_consumers();
  if (state.warp == 0) list_active_experts<Tokens>(state);
  sync_consumers();
  if constexpr (L::Ffn::kShared) {
    project_shared_down<L, Tokens>(state);
    state.ring.rewind();
  }
}

template <class L, int Tokens>
DEVICE void project_experts_gate_up(State& state, const FfnVectors<typename L::Ffn>& vectors) {
  using F = typename L::Ffn;
  if constexpr (F::kBias) prefetch_biases<L, Tokens>(state, vectors);
  const Reused input = after_router<typename F::GateUp, L, Tokens, F::kShared>(state, experts_norm<F>(vectors));
  const int count = active_count<L, Tokens>();
  ROLLED for (int turn = 0; turn < count; turn++) {
    gemv<typename F::GateUp, Tokens>(
        state, [&](int) { return input; },
        [&](int node, int index, const float* sums) {
          const int expert = routes().active[turn], slot = routes().slots[node][expert];
          if (slot >= 0) publish_activations<L>(state, node, slot, index, sums, vectors.gate_up_bias[expert]);
        });
    state.ring.rewind();
  }
}

// A lone node loads all its experts' activations at once. Several have space for one expert's at a time.
template <class L, int Tokens>
DEVICE void project_experts_down(State& state, const FfnVectors<typename L::Ffn>& vectors) {
  using F = typename L::Ffn;
  const int count = active_count<L, Tokens>();
  await_arrivals<typename L::Mixer>(state);
  if constexpr (Tokens == 1) load_activations<L>(state);
  ROLLED for (int turn = 0; turn < count; turn++) {
    const int expert = routes().active[turn];
    const auto slot_of = [&](int node) { return routes().slots[node][expert]; };
    ActivationWindows<L, Tokens> windows;
    gemv<typename F::Down, Tokens>(
        state,
        [&](int k_tile) {
          return Tokens == 1 ? Unscaled{} : windows.load(state, k_tile, slot_of(windows.own_node(state) % Tokens));
        },
        [&](int node, int index, const float* sums) {
          float& value = stage_outputs<typename L::Mixer>(node, 2 * F::kApart)[index];
          if (const int slot = slot_of(node); slot >= 0) {
            const float output = with_bias<F::kBias>(sums[0], vectors.down_bias[expert], index);
            value = fmaf(routes().weights[node][slot], output, value);
          }
          if (!kOutputsWait<typename L::Mixer> && turn + 1 == count)
            publish_residual<typename L::Mixer>(state, node, index, value, kAfterMlp);
        },
        Tokens == 1 ? slot_of(0) * F::Down::kKTiles : 0);
    state.ring.rewind();
  }
}
