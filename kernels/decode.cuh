// The decode loop: one cooperative launch, one block an SM, many tokens. docs/kernel.md explains the design.
// monokernel/backends/cuda/source.py declares the constants and the layers' kinds before this file, as in
// config.example.cuh.
#pragma once
#include "layers/layer.cuh"
#include "pipeline/producer.cuh"
#include "speculate/drafter/chain.cuh"
#include "speculate/propose.cuh"
#include "speculate/verify.cuh"

// One read of the weights. Returns this thread's status flags.
template <int Tokens>
DEVICE u32 forward(State& state) {
  embed<Tokens>(state);
  if (kLanes) state.step_tags ^= low_bits(node_count<Tokens>(state));
  if constexpr (Tokens > 1) {
    plan_layer(state, 0);
    sync_consumers();
  }
  ROLLED for (int layer = 0; layer < kLayers; layer++) {
    run_layer<Tokens>(state, layer);
    keep_taps<Drafter, Tokens>(state, layer);
  }
  return project_head<Tokens>(state);
}

DEVICE void consume(const Launch& launch, int own_warp) {
  State state = {launch, own_warp};
  plant_roots(launch);
  ROLLED while (true) {
    state.trace.begin_step(launch);
    sync_consumers();
    run_drafter<Drafter>(state);
    propose(state);
    plan_drafter<Drafter>(state);
    const u32 status = node_count<kStepTokens>(state) == 1 ? forward<1>(state) : forward<kStepTokens>(state);
    state.trace.end_stage(launch);
    const bool ended = verify_all(state, status);
    state.trace.end_stage(launch);
    if (ended) break;
  }
  if (ptx::thread() == 0) shared().finished = 1;
}

KERNEL(kThreads + 32) decode(BY_VALUE Launches launches) {
  const Launch& launch = launches.of_rank[kCardRanks > 1 ? ptx::grid_row() : 0];
  if (!ptx::shared_memory_is_in_place()) trap_with(launch, kFaultSharedMemory);
  if (ptx::thread() == 0) shared().deadline_ns = ptx::nanoseconds() + launch.budget_ns;
  if (kRanks > 1 && ptx::thread() == 0) shared().rank = launch.link.rank;
  if (kRouted && ptx::thread() == 0) ptx::barrier_init(&routes().known, 1);
  open_drafter<Drafter>(launch);
  open_ring();
  const int own_warp = ptx::uniform_warp();
  if (own_warp == kWarps) {
    produce(launch);
  } else {
    consume(launch, own_warp);
  }
}
