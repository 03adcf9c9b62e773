// Tensor parallelism. A rank has some of each layer's heads and channels, so its stages' outputs are partial sums. All
// ranks keep the same residual.
#pragma once
#include "comm/all_reduce.cuh"
#include "layers/residual.cuh"

// Inbox::partials has a mailbox for each stage, so rule 2 holds. Experts that are apart take a third.
constexpr int kExpertsStage = 2;

// The outputs stay beside the residual, to be normalised. The caller has synchronised the consumers.
template <int Tokens>
DEVICE void all_reduce_outputs(State& state, int stage, u32 tags, int set) {
  push_partials<Tokens>(state, stage, tags, [&](int node, int index) { return stage_outputs(node, set)[index]; });
  sum_partials<Tokens>(state, stage, tags,
                       [&](int node, int index, float sum) { stage_outputs(node, set)[index] = sum; });
}

// Ends a stage.
template <int Tokens>
DEVICE void all_reduce_into_residual(State& state, Residual stage) {
  sync_consumers();
  push_partials<Tokens>(state, stage, state.tags, [](int node, int index) { return stage_outputs(node)[index]; });
  sum_partials<Tokens>(state, stage, state.tags, [&](int node, int index, float sum) {
    publish_residual<TargetMixer>(state, node, index, shared().residual[node][index] += sum, stage);
    stage_outputs(node)[index] = 0;
  });
}
