// Weights in pieces of one slot of the ring, as the feeder takes them.
#pragma once
#include "ring.cuh"

struct Chunk {
  const char* address;
  u32 bytes;

  DEVICE void prefetch(u64 policy) const {
    if constexpr (kBulkCopies) {
      ptx::prefetch_bulk(address, bytes, policy);
    } else {
      UNROLL for (u32 i = 0; i < kSlotBytes; i += 32 * kPrefetchBytes) {
        ptx::prefetch_line(address + lesser(i + lane() * kPrefetchBytes, bytes - 1));
      }
    }
  }
  DEVICE void copy(Slot slot, u64 policy) const {
    char* to = shared().ring + slot.index * kSlotBytes;
    u64* full = &shared().full[slot.index];
    if constexpr (kBulkCopies) {
      ptx::copy_bulk(to, address, bytes, full, policy);
    } else {
      // With constant offsets, no copy waits for the one before it to let go of its address registers.
      const u32 own = lane() * 16;
      if (bytes == kSlotBytes) {
        to = ptx::in_one_register(to + own);
        UNROLL for (int i = 0; i < kSlotBytes; i += 32 * 16) ptx::copy_async(to + i, address + own + i, policy);
      } else {
        ROLLED for (u32 i = 0; i < bytes; i += 32 * 16) {
          char* own_to = ptx::in_one_register(to + own + i);
          if (own + i < bytes) ptx::copy_async(own_to, address + own + i, policy);
        }
      }
      ptx::arrive_after_copies(full);
    }
  }
};

// Bytes that begin in a fresh slot, so their last chunk may be short. Readers call `rewind` at their end.
struct Leg {
  const char* start;
  u32 count;
  u32 last_bytes;

  DEVICE Leg(const char* start, u64 bytes)
      : start(start), count((bytes - 1) / kSlotBytes + 1), last_bytes((bytes - 1) % kSlotBytes + 1) {}
  DEVICE Chunk at(u32 chunk) const {
    return {start + static_cast<u64>(chunk) * kSlotBytes, chunk + 1 < count ? kSlotBytes : last_bytes};
  }
};

// A dense model's stream is one leg, round and round.
struct WholeStream : Leg {
  DEVICE explicit WholeStream(const Launch& launch)
      : Leg(launch.streams + stream_start(ptx::block()), stream_bytes(ptx::block())) {}
  DEVICE u32 after(u32 chunk) const { return chunk + 1 < count ? chunk + 1 : 0; }
};

// Experts come between the layers, so each layer is a leg, and the LM head one more. A chunk's number has its leg in
// the upper half.
struct LayeredStream {
  static constexpr u32 kLeg = 1 << 16;
  const char* start;
  u32 each_layer = layer_bytes(ptx::block());
  u32 head = Head::bytes(ptx::block());

  DEVICE explicit LayeredStream(const Launch& launch) : start(launch.streams + stream_start(ptx::block())) {}
  static DEVICE u32 layer_of(u32 chunk) { return chunk / kLeg; }
  DEVICE Leg leg_of(u32 chunk) const {
    return {start + static_cast<u64>(layer_of(chunk)) * each_layer, layer_of(chunk) < kLayers ? each_layer : head};
  }
  DEVICE Chunk at(u32 chunk) const { return leg_of(chunk).at(chunk % kLeg); }
  DEVICE bool ends_leg(u32 chunk) const { return chunk % kLeg + 1 == leg_of(chunk).count; }
  DEVICE u32 after(u32 chunk) const {
    return !ends_leg(chunk) ? chunk + 1 : layer_of(chunk) < kLayers ? (layer_of(chunk) + 1) * kLeg : 0;
  }
};
static_assert(!kRouted || Head::bytes_of(Head::kMostRows) / kSlotBytes < LayeredStream::kLeg, "a leg is too long");
