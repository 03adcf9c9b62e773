// Which experts a layer's router has chosen for the step's nodes. Every block works that out alike.
#pragma once
#include "common/smem.cuh"

constexpr int kExpertsPerLane = ceil_div(Experts::kExperts, 32);

struct Routes {
  u64 known;  // A barrier for the producer, with a phase for each layer.
  float weights[kStepTokens][Experts::kActive + Experts::kSharedGate];  // By slot, and then the shared expert's.
  int count;                                                            // Of the experts that any node has chosen,
  u16 active[kStepTokens * Experts::kActive];                           // and their ids, in rising order.
  signed char slots[kStepTokens][kExpertsPerLane * 32];  // An expert's place among the node's own, or -1.
};
static_assert(Experts::kActive <= 127, "a slot is a byte");

static_assert(!kRouted || sizeof(Shared) + sizeof(Routes) <= kDraftSharedOffset, "the plan miscounts shared memory");

DEVICE Routes& routes() { return view<Routes>(&shared() + 1); }
