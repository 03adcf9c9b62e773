// Delayed tensor parallelism. A rank is a lane with a residual of its own, to which it adds its own outputs at once and
// the other lanes' kLaneDelay layers later. By then they have long arrived. monokernel/model/lanes.py has the maths.
#pragma once
#include "comm/all_reduce.cuh"
#include "layers/output_norm.cuh"

// Each stage of each layer has a mailbox of its own in the inbox, so it is used once a step, with an argmax between.
DEVICE int lane_stage(int layer, Residual stage) { return 2 * layer + stage; }
constexpr int kHeadStage = 2 * kLayers;

// For one warp: divides a node's residual by its root mean square, and by the number of lanes.
template <class A>
DEVICE void normalise_lane(State& state, int node) {
  float *residual = shared().residual[node], squares = 0;
  for_own_rows([&](int index, int) { squares = fmaf(residual[index], residual[index], squares); });
  const float scale = grid_inverse_rms<A>(state, node, kMlpOutput, state.step_tags >> node & 1, squares);
  for_own_rows([&](int index, int) { residual[index] *= scale * (1.0f / kRanks); });
}

// Publishes the sum of the lanes' last residuals, for the LM head.
template <int Tokens, class A = TargetMixer>
DEVICE void merge_lanes(State& state) {
  if constexpr (kLaneMean) {
    sync_consumers();
    if (state.warp < node_count<Tokens>(state)) normalise_lane<A>(state, state.warp);
    sync_consumers();
  }
  push_partials<Tokens>(state, kHeadStage, state.step_tags,
                        [](int node, int index) { return shared().residual[node][index]; });
  sum_partials<Tokens>(state, kHeadStage, state.step_tags, [&](int node, int index, float sum) {
    publish_residual<TargetMixer>(state, node, index, sum, kAfterMlp);
  });
}

// Ends a stage.
template <int Tokens>
DEVICE void update_lane(State& state, int layer, Residual stage) {
  const bool early = layer < kLaneDelay, merges = kLanesMerge && stage == kAfterMlp && layer + 1 == kLayers;
  const auto add = [&](int node, int index, float update) {
    const float value = shared().residual[node][index] += update;
    if (!merges) publish_residual<TargetMixer>(state, node, index, value, stage);
    stage_outputs(node)[index] = 0;
  };
  const auto own = [](int node, int index) { return stage_outputs(node)[index]; };
  sync_consumers();
  if (layer + kLaneDelay < kLayers || (early && kLaneEarlySum)) {
    push_partials<Tokens>(state, lane_stage(layer, stage), state.step_tags, own);
  }
  if (early && !kLaneEarlySum) {
    for_own_values<Tokens>(state, [&](int node, int index, bool exists) {
      if (exists) add(node, index, own(node, index) * kLaneEarlyScale);
    });
  } else {
    sum_partials<Tokens>(
        state, lane_stage(early ? layer : layer - kLaneDelay, stage), state.step_tags,
        [&](int node, int index, float others) { add(node, index, own(node, index) + others); },
        state.launch.link.rank);
  }
  if constexpr (kLanesMerge) {
    if (merges) merge_lanes<Tokens>(state);
  }
}
