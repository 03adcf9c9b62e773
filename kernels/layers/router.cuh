// The router: the blocks share its rows, and after one exchange each of them picks the same experts.
#pragma once
#include "comm/all_gather.cuh"
#include "layers/mlp.cuh"
#include "layers/routes.cuh"

template <class L, int Tokens>
DEVICE void score_experts(State& state, const FfnVectors<typename L::Ffn>& vectors) {
  using F = typename L::Ffn;
  using Router = typename F::Router;
  const int first = Router::first(ptx::block());
  if (F::kRouterBias && ptx::thread() == 0) ptx::prefetch_line(vectors.router_bias + first);
  gemv<Router, Tokens>(
      state,
      [&](int) {
        if constexpr (F::kApart) {
          return load_ffn_input<Router, L, Tokens>(state, vectors.router_norm);
        } else {
          return load_ffn_input<Router, L, Tokens>(state, vectors.mlp_norm);
        }
      },
      [&](int node, int index, const float* sums) {
        const float score =
            sums[0] * inverse_rms(node, F::kRmsEps) + (F::kRouterBias ? widen(vectors.router_bias[first + index]) : 0);
        publish(ffn_buffers<L>(state, node).scores + first + index, ptx::bits(score), ffn_tag<F>(state, node));
      });
}

DEVICE int expert_at(int i) { return i * 32 + lane(); }

// An expert's id replaces the last bits of its score, so one reduction finds each next best, ties go to the lower id,
// and even NaN gives kActive different experts. A key of 0 stands for no expert.
template <class F>
constexpr u32 kExpertIdMask = F::kExperts < 256 ? 255 : 4095;

// Leaves only their ids in the keys of experts outside the groups whose best two have the greatest sums.
template <class F>
DEVICE void keep_best_groups(u32 (&keys)[kExpertsPerLane]) {
  static_assert(F::kGroups <= 32, "a lane holds a group");
  const auto group_of = [](int i) { return expert_at(i) / (F::kExperts / F::kGroups); };
  u32 own = 0;
  ROLLED for (int group = 0; group < F::kGroups; group++) {
    u32 best[2] = {};
    UNROLL for (int place = 0; place < 2; place++) {
      UNROLL for (int i = 0; i < kExpertsPerLane; i++) {
        if (group_of(i) == group && (place == 0 || keys[i] != best[0])) best[place] = greater(best[place], keys[i]);
      }
      best[place] = ptx::warp_max(best[place]);
    }
    const float sum = from_ordered(best[0] | kExpertIdMask<F>) + from_ordered(best[1] | kExpertIdMask<F>);
    if (lane() == group) own = (ordered(sum) | 63) - group;
  }
  u32 kept = 0;
  UNROLL for (int turn = 0; turn < F::kActiveGroups; turn++) {
    const bool best = ptx::warp_max(own) == own;
    kept |= ptx::warp_or(best << lane());
    own = best ? 0 : own;
  }
  UNROLL for (int i = 0; i < kExpertsPerLane; i++) keys[i] &= kept >> group_of(i) % 32 & 1 ? ~0u : kExpertIdMask<F>;
}

// One warp's work.
template <class L>
DEVICE void choose_experts(State& state, const FfnVectors<typename L::Ffn>& vectors, int layer, int node) {
  using F = typename L::Ffn;
  constexpr u32 kIdMask = kExpertIdMask<F>;
  static_assert(F::kExperts <= kIdMask, "see the plan");
  PendingLoad<1> scores[kExpertsPerLane + F::kSharedGate];
  [[maybe_unused]] float own[kExpertsPerLane];  // Each expert's bias to the choice, or the scale of its weight.
  UNROLL for (int i = 0; i < kExpertsPerLane + F::kSharedGate; i++) {
    const bool gate = i == kExpertsPerLane;
    scores[i].expect(ffn_buffers<L>(state, node).scores + (gate ? F::kExperts : expert_at(i)), ffn_tag<F>(state, node),
                     gate || expert_at(i) < F::kExperts);
    if constexpr (F::kSigmoid) own[i % kExpertsPerLane] = vectors.choice_bias[expert_at(i % kExpertsPerLane)];
    if constexpr (F::kApart) own[i % kExpertsPerLane] = widen(vectors.expert_scales[expert_at(i % kExpertsPerLane)]);
  }
  receive(state, scores);

  u32 keys[kExpertsPerLane], top = 0;
  int slots[kExpertsPerLane];
  UNROLL for (int i = 0; i < kExpertsPerLane; i++) {
    const float merit = F::kSigmoid ? sigmoid(scores[i].value(0)) + own[i] : scores[i].value(0);
    const u32 key = expert_at(i) < F::kExperts ? ordered(merit) : 0;
    top = greater(top, key);
    keys[i] = expert_at(i) < F::kExperts ? (key | kIdMask) - expert_at(i) : 0;
    slots[i] = -1;
  }
  const float best_score = from_ordered(ptx::warp_max(top));
  if constexpr (F::kActiveGroups < F::kGroups) keep_best_groups<F>(keys);
  UNROLL_8 for (int slot = 0; slot < F::kActive; slot++) {
    u32 best = 0;
    UNROLL for (u32 key : keys) best = greater(best, key);
    best = ptx::warp_max(best);
    UNROLL for (int i = 0; i < kExpertsPerLane; i++) {
      slots[i] = keys[i] == best ? slot : slots[i];
      keys[i] = keys[i] == best ? 0 : keys[i];
    }
  }

  float shares[kExpertsPerLane], total = 0;
  UNROLL for (int i = 0; i < kExpertsPerLane; i++) {
    const bool counts = F::kRenormalise ? slots[i] >= 0 : expert_at(i) < F::kExperts;
    const float score = scores[i].value(0);
    total += shares[i] = !counts ? 0 : F::kSigmoid ? sigmoid(score) : ptx::exp2((score - best_score) * kLog2E);
  }
  total = warp_sum(total);
  if (F::kSigmoid) total = (F::kRenormalise ? total + 1e-20f : 1) * (1 / F::kRoutedScale);
  UNROLL for (int i = 0; i < kExpertsPerLane; i++) {
    routes().slots[node][expert_at(i)] = slots[i];
    if (slots[i] >= 0)
      routes().weights[node][slots[i]] = ptx::divide(F::kApart ? shares[i] * own[i] : shares[i], total);
    if (slots[i] >= 0 && ptx::block() == 0 && !L::Mixer::kDrafts) {
      ptx::add_relaxed(state.launch.routed + layer * F::kExperts + expert_at(i), 1);
    }
  }
  if constexpr (F::kSharedGate) routes().weights[node][F::kActive] = sigmoid(scores[kExpertsPerLane].value(0));
}

// One warp's work. It lets the producer go.
template <int Tokens>
DEVICE void list_active_experts(const State& state) {
  const int nodes = node_count<Tokens>(state);
  int count = 0;
  UNROLL for (int i = 0; i < kExpertsPerLane; i++) {
    u32 chosen = 0;
    UNROLL for (int node = 0; node < Tokens; node++) {
      chosen |= node < nodes && routes().slots[node][i * 32 + lane()] >= 0;
    }
    const u32 lanes = ptx::warp_or(chosen << lane());
    if (chosen) routes().active[count + ptx::count_bits(lanes & ((1u << lane()) - 1))] = i * 32 + lane();
    count += ptx::count_bits(lanes);
  }
  if (lane() == 0) routes().count = count;
  ptx::sync_warp();
  if (lane() == 0) ptx::barrier_arrive(&routes().known);
}
