// The warp that copies the block's stream into the ring, round and round. Weights never depend on activations,
// so it runs ahead across every hand-off and every token, until the ring is full.
#pragma once
#include "ring.cuh"

DEVICE void fill(Slot slot, const char* from, u32 bytes, u64 policy) {
  char* to = shared().ring + slot.index * kSlotBytes;
  u64* full = &shared().full[slot.index];
  if constexpr (kBulkCopies) {
    ptx::copy_bulk(to, from, bytes, full, policy);
  } else {
    _Pragma("unroll 8") for (u32 i = lane() * 16; i < bytes; i += 32 * 16) ptx::copy_async(to + i, from + i, policy);
    ptx::arrive_after_copies(full);
  }
}

DEVICE void feed(const Launch& launch) {
  if (kBulkCopies && lane() > 0) return;
  const char* stream = launch.streams + stream_start(ptx::block());
  const u64 length = stream_bytes(ptx::block()), policy = ptx::evict_first();
  Slot slot, oldest;
  int in_flight = 0;
  int ahead = 0;
  u32 last = 0;
  for (u64 at = 0;; slot.advance()) {
    // More copies in flight would only queue in front of the hand-offs.
    if (in_flight == kInFlight) {
      wait_until_full(launch, oldest);
      oldest.advance();
      in_flight--;
    }
    // This wait needs no bound of its own: each of the readers' waits has one.
    if constexpr (kAhead > 0) {
      while (!ptx::barrier_test(&shared().empty[slot.index], slot.lap ^ 1) && !shared().finished) {
        if (ahead < kAhead && ptx::cycles() - last > kPace) {
          const u64 from = at + ahead * kSlotBytes;
          if (from + kSlotBytes <= length) ptx::prefetch_bulk(stream + from, kSlotBytes, policy);
          ahead++;
          last = ptx::cycles();
        }
      }
      if (kEagerAhead && ahead > 0) {
        if (ptx::cycles() - last > kPace) {
          const u64 from = at + ahead * kSlotBytes;
          if (from + kSlotBytes <= length) ptx::prefetch_bulk(stream + from, kSlotBytes, policy);
          ahead++;
          last = kEagerAhead == 1 ? ptx::cycles() : greater<int>(kPace, ptx::cycles() - last - kPace) + last;
        }
      } else last = ptx::cycles();
      if (ahead) ahead--;
    } else
    while (!ptx::barrier_try(&shared().empty[slot.index], slot.lap ^ 1) && !shared().finished) ptx::relax();
    if (kBulkCopies ? shared().finished : ptx::warp_any(shared().finished)) break;
    fill(slot, stream + at, static_cast<u32>(lesser<u64>(kSlotBytes, length - at)), policy);
    in_flight++;
    at = at + kSlotBytes < length ? at + kSlotBytes : 0;
  }
  // Shared memory must outlive the copies into it.
  for (; in_flight; in_flight--, oldest.advance()) wait_until_full(launch, oldest);
}
