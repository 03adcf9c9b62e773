// The warp that copies the block's stream into the ring, round and round. Weights never depend on activations,
// so it runs ahead across every hand-off and every token, until the ring is full.
#pragma once
#include "ring.cuh"

// The block's stream, in chunks of one slot. The last chunk may be short.
struct Chunks {
  const char* start;
  u32 count;
  u32 last_bytes;
  u64 policy = ptx::evict_first();

  DEVICE explicit Chunks(const Launch& launch) : start(launch.streams + stream_start(ptx::block())) {
    const u64 last_byte = stream_bytes(ptx::block()) - 1;
    count = last_byte / kSlotBytes + 1;
    last_bytes = last_byte % kSlotBytes + 1;
  }
  DEVICE const char* address(u32 chunk) const { return start + static_cast<u64>(chunk) * kSlotBytes; }
  DEVICE u32 bytes(u32 chunk) const { return chunk + 1 < count ? kSlotBytes : last_bytes; }
  DEVICE u32 after(u32 chunk) const { return chunk + 1 < count ? chunk + 1 : 0; }

  DEVICE void prefetch(u32 chunk) const {
    if constexpr (kBulkCopies) {
      ptx::prefetch_bulk(address(chunk), bytes(chunk), policy);
    } else {
      UNROLL for (u32 i = 0; i < kSlotBytes; i += 32 * kPrefetchBytes) {
        ptx::prefetch_line(address(chunk) + lesser(i + lane() * kPrefetchBytes, bytes(chunk) - 1));
      }
    }
  }
  DEVICE void copy(u32 chunk, Slot slot) const {
    char* to = shared().ring + slot.index * kSlotBytes;
    u64* full = &shared().full[slot.index];
    if constexpr (kBulkCopies) {
      ptx::copy_bulk(to, address(chunk), bytes(chunk), full, policy);
    } else {
      UNROLL_8 for (u32 i = lane() * 16; i < bytes(chunk); i += 32 * 16) {
        ptx::copy_async(to + i, address(chunk) + i, policy);
      }
      ptx::arrive_after_copies(full);
    }
  }
};

// While the ring is full, up to kAhead more chunks go to L2, so that memory stays busy through a long wait. A
// prefetch never says that it is done, so they are paced by the clock, at about the rate that memory delivers.
struct LookAhead {
  u32 next = 0;  // The first chunk that is neither copied nor prefetched.
  int lead = 0;
  u32 last = 0;  // When memory was last asked for a chunk.

  DEVICE void extend(const Chunks& chunks) {
    if (lead >= kAhead || ptx::cycles() - last < kPaceCycles) return;
    chunks.prefetch(next);
    next = chunks.after(next);
    lead++;
    last = ptx::cycles();
  }
  DEVICE void note_copy(const Chunks& chunks) {
    if (lead == 0) {
      next = chunks.after(next);
    } else {
      lead--;
    }
    last = ptx::cycles();
  }
};

// Returns false once the readers have finished. It needs no bound of its own: each of their waits has one.
DEVICE bool wait_until_empty(Slot slot, const Chunks& chunks, LookAhead& ahead) {
  u64* empty = &shared().empty[slot.index];
  if constexpr (kAhead > 0) {
    for (; !ptx::barrier_test(empty, slot.lap ^ 1) && !shared().finished; ptx::relax()) ahead.extend(chunks);
  } else {
    while (!ptx::barrier_try(empty, slot.lap ^ 1) && !shared().finished) ptx::relax();
  }
  return !(kBulkCopies ? shared().finished : ptx::warp_any(shared().finished));
}

DEVICE void feed(const Launch& launch) {
  if (kBulkCopies && lane() > 0) return;
  const Chunks chunks(launch);
  LookAhead ahead;
  Slot slot, oldest;
  int in_flight = 0;
  for (u32 chunk = 0; wait_until_empty(slot, chunks, ahead); chunk = chunks.after(chunk), slot.advance()) {
    chunks.copy(chunk, slot);
    if constexpr (kAhead > 0) ahead.note_copy(chunks);
    // More copies in flight would only queue in front of the hand-offs.
    if (++in_flight < kInFlight) continue;
    wait_until_full(launch, oldest);
    oldest.advance();
    in_flight--;
  }
  // Shared memory must outlive the copies into it.
  for (; in_flight; in_flight--, oldest.advance()) wait_until_full(launch, oldest);
}
