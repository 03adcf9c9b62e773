// The spin watchdog, which bounds every wait. It counts polls, not time, so that being switched out for another process
// is no fault.
#pragma once
#include <common/ptx.cuh>

#include "common/params.cuh"

DEVICE void trap_with(const Launch& launch, u32 fault) {
  ptx::store_host(launch.fault, static_cast<u64>(ptx::block_afresh()) << 32 | fault);
  ptx::fence_host();
  ptx::trap();
}

struct SpinWatchdog {
  u32 polls = 0;

  DEVICE void tick(const Launch& launch, u32 fault, u32 weight = 1) {
    ptx::relax();
    if ((polls += weight) >= kMaxPolls) trap_with(launch, fault);
  }
};
