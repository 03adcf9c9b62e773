// Which experts a layer's router has chosen for the step's nodes. Every block works that out alike.
#pragma once
#include "block.cuh"

constexpr int kExpertsPerLane = ceil_div(kExperts, 32);

struct Routes {
  u64 known;                                        // A barrier for the feeder, with a phase for each layer.
  float weights[kWidth][kActive];                   // By slot.
  int count;                                        // Of the experts that any node has chosen,
  u16 woken[kWidth * kActive];                      // and their ids, in rising order.
  signed char slots[kWidth][kExpertsPerLane * 32];  // An expert's place among the node's own, or -1.
};
static_assert(!kRouted || sizeof(Shared) + sizeof(Routes) <= kSharedBytes, "the plan miscounts shared memory");
static_assert(kActive <= 127, "a slot is a byte");

DEVICE Routes& routes() { return view<Routes>(&shared() + 1); }
