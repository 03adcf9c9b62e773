// The ring that weights pass through. The producer fills whole slots from the block's stream and knows nothing
// of matrices; consumers take any number of bytes, across slots and around the end.
#pragma once
#include "common/smem.cuh"
#include "common/trace.cuh"
#include "common/watchdog.cuh"

struct Slot {
  u32 index = 0;
  u32 lap = 0;  // Its parity.

  DEVICE void advance() {
    if (++index < kSlots) return;
    index = 0;
    lap ^= 1;
  }
};

DEVICE void wait_until_full(const Launch& launch, Slot slot) {
  SpinWatchdog watchdog;
  while (!ptx::barrier_try(&shared().full[slot.index], slot.lap)) watchdog.tick(launch, kFaultWeights);
}

DEVICE void open_ring() {
  if (ptx::thread() < kSlots) {
    ptx::barrier_init(&shared().full[ptx::thread()], kTma ? 1 : 32);
    ptx::barrier_init(&shared().empty[ptx::thread()], kWarps);
  }
  if (ptx::thread() == 0) shared().finished = shared().reads_cache = 0;
  ptx::sync_block();
}

// Each warp keeps its own copy, and all take the same bytes in the same order.
struct RingReader {
  u32 cursor = 0;   // Where the next byte is.
  u32 arrived = 0;  // Bytes from there that are known to be in.
  Slot next;        // The first slot not yet known to be in.

  // The cursor may stand anywhere in a slot, so this is the most that can be awaited at once.
  static constexpr int kReach = kRingBytes - kSlotBytes;

  DEVICE void await(const Launch& launch, Trace& trace, u32 bytes) {
    const u32 start = trace.now();
    for (; arrived < bytes; arrived += kSlotBytes, next.advance()) wait_until_full(launch, next);
    trace.on_weights += trace.now() - start;
  }
  template <int N>
  DEVICE Words<N> read(u32 offset) const {
    return view<Words<N>>(shared().ring + wrap(cursor + offset));
  }
  DEVICE u32 read_half(u32 offset) const { return view<u16>(shared().ring + wrap(cursor + offset)); }
  DEVICE void release(u32 bytes, int lane) {
    // TMA writes through another proxy than these reads went through, and a barrier alone does not order the two.
    if (kTma && cursor / kSlotBytes != (cursor + bytes) / kSlotBytes) ptx::fence_proxy_async();
    ptx::sync_warp();
    const u32 slot = cursor / kSlotBytes + lane;
    if (slot < (cursor + bytes) / kSlotBytes) ptx::barrier_arrive(&shared().empty[lesser(slot, slot - kSlots)]);
    cursor = wrap(cursor + bytes);
    arrived -= bytes;
  }
  // The next segment starts in a fresh slot: see pipeline/chunks.cuh.
  DEVICE void rewind() { release(arrived, lane()); }

 private:
  static DEVICE u32 wrap(u32 offset) { return lesser(offset, offset - kRingBytes); }
  static_assert(kSlots <= 32, "a lane releases a slot");
};
