// Prefill's grouped GEMM over one layer's experts, in one of two builds.
#pragma once
#include "moe_prefill/direct.cuh"
#include "moe_prefill/staged.cuh"

template <class M, int PicksPerInput>
DEVICE void multiply_matrix(const MoePrefill& job, u64 within_expert) {
  if constexpr (kMoeStaged) {
    multiply_staged<M, PicksPerInput>(job, within_expert);
  } else {
    multiply_expert<M, PicksPerInput>(job, within_expert);
  }
}

template <class M, int PicksPerInput>
DEVICE void multiply_in_format(const MoePrefill& job, [[maybe_unused]] int layer, u64 within_expert) {
  if constexpr (M::kMixed) {
    M::visit_format(layer, 0, [&](auto own) { multiply_matrix<decltype(own), PicksPerInput>(job, within_expert); });
  } else {
    multiply_matrix<M, PicksPerInput>(job, within_expert);
  }
}

CAPPED_KERNEL(kMoeThreads, kMoeResidentBlocks) moe_prefill(BY_VALUE MoePrefill job) {
  const int layer = kMixedFormats ? *job.layer : 0;
  if (job.down) return multiply_in_format<Experts::Down, 1>(job, layer, down_within_expert<Experts>(0, layer));
  multiply_in_format<Experts::GateUp, Experts::kActive>(job, layer, 0);
}
