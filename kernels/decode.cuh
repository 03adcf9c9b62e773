// The decode loop: one cooperative launch, one block an SM, many tokens. docs/kernel.md explains the design.
// The constants (kHidden, kBlocks, ...) and formats are declared before this file by monokernel/cuda/source.py.
#pragma once
#include "feeder.cuh"
#include "stages/layer.cuh"
#include "stages/sample.cuh"

DEVICE void report(const Launch& launch, int step, const Candidate& choice) {
  const u64 entry = choice.news & kNotFinite ? kNoToken : choice.id() + 1;
  if (ptx::block() == 0 && ptx::thread() == kThreads - 1) {
    ptx::store_host(launch.records + step, ptx::nanoseconds() << kTokenBits | entry);
  }
}

// Notes a generated token for the penalties, and says whether it ends the answer.
DEVICE bool accept(const Launch& launch, int token) {
  const int index = token - first_id();
  if (launch.seen && ptx::thread() == 0 && index >= 0 && index < own_ids(launch)) launch.seen[token]++;
  bool ends = false;
  UNROLL for (int eos : launch.eos) ends |= token == eos;
  return ends;
}

KERNEL(kThreads + 32) decode(BY_VALUE Launch launch) {
  if (ptx::thread() == 0) shared().deadline_ns = ptx::nanoseconds() + launch.budget_ns;
  open_ring();
  const int own_warp = ptx::uniform_warp();
  if (own_warp == kWarps) return feed(launch);

  State state = {launch, own_warp, 0, launch.position};
  ROLLED for (int step = 0; step < launch.steps; step++, state.position++) {
    if (step < launch.given) state.token = launch.inputs[step];
    state.trace.begin_step(launch);
    embed(state);
    ROLLED for (int layer = 0; layer < kLayers; layer++) run_layer(state, layer);
    const u32 news = project_head(state, step);
    state.trace.end_stage(launch);
    const Candidate choice = sample(state, news);
    state.trace.end_stage(launch);
    report(launch, step, choice);
    state.token = choice.id();
    if (choice.news || (step + 1 >= launch.given && accept(launch, state.token))) break;
  }
  if (ptx::thread() == 0) shared().finished = 1;
}
