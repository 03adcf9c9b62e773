// Bounds every wait. It counts polls, not time, so that being switched out for another process is no fault.
#pragma once
#include <ptx.cuh>

#include "launch.cuh"

DEVICE void give_up(const Launch& launch, u32 fault) {
  ptx::store_host(launch.fault, static_cast<u64>(ptx::block_afresh()) << 32 | fault);
  ptx::fence_host();
  ptx::trap();
}

struct Patience {
  u32 polls = 0;

  DEVICE void spend(const Launch& launch, u32 fault) {
    ptx::relax();
    if (++polls >= kMostPolls) give_up(launch, fault);
  }
};
