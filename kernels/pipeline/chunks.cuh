// Weights in pieces of one slot of the ring, as the producer takes them.
#pragma once
#include "pipeline/ring.cuh"

struct Chunk {
  const char* address;
  u32 bytes;

  DEVICE void prefetch(u64 policy) const {
    if constexpr (kTma) {
      ptx::tma_prefetch(address, bytes, policy);
    } else {
      UNROLL for (u32 i = 0; i < kSlotBytes; i += 32 * kPrefetchBytes) {
        ptx::prefetch_line(address + lesser(i + lane() * kPrefetchBytes, bytes - 1));
      }
    }
  }
  DEVICE void copy(Slot slot, u64 policy) const {
    char* to = shared().ring + slot.index * kSlotBytes;
    u64* full = &shared().full[slot.index];
    if constexpr (kTma) {
      ptx::tma_load(to, address, bytes, full, policy);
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

// Bytes that begin in a fresh slot, so their last chunk may be short. Consumers call `rewind` at their end.
struct Segment {
  const char* start;
  u32 count;
  u32 last_bytes;

  DEVICE Segment(const char* start, u64 bytes)
      : start(start), count((bytes - 1) / kSlotBytes + 1), last_bytes((bytes - 1) % kSlotBytes + 1) {}
  DEVICE Chunk at(u32 chunk) const {
    return {start + static_cast<u64>(chunk) * kSlotBytes, chunk + 1 < count ? kSlotBytes : last_bytes};
  }
};

// A dense model's stream is one segment, round and round.
struct WholeStream : Segment {
  static constexpr bool kLayered = false;

  DEVICE explicit WholeStream(const Launch& launch)
      : Segment(launch.streams + Layout{launch.streams}.start(ptx::block()),
                Layout{launch.streams}.bytes(ptx::block())) {}
  DEVICE u32 after(u32 chunk) const { return chunk + 1 < count ? chunk + 1 : 0; }
};

// A block's layers, and its rows of the LM head after them.
template <class K, bool Listed = kMixedFormats>
struct LayerSegments;
template <class... L>
struct LayerSegments<Types<L...>, false> {
  const char* start;
  u32 head = Head::bytes(ptx::block());
  u32 layer_bytes[Kinds::kCount];

  DEVICE explicit LayerSegments(const char* streams)
      : start(streams + stream_start(Types<L...>{}, ptx::block())), layer_bytes{L::Stream::bytes(ptx::block())...} {}
  DEVICE Segment at(u32 layer) const {
    return {start + ((static_cast<u64>(static_cast<u32>(layers_before<L>(layer))) * layer_bytes[L::kIndex]) + ...),
            layer < kLayers ? ((is_of_kind<L>(layer) ? layer_bytes[L::kIndex] : 0) + ...) : head};
  }
};
template <class K>
struct LayerSegments<K, true> {
  const Layout layout;

  DEVICE explicit LayerSegments(const char* streams) : layout{streams} {}
  DEVICE Segment at(u32 layer) const {
    const u64 start = layout.layer(ptx::block(), layer);
    return {layout.streams + start, static_cast<u32>(layout.layer(ptx::block(), layer + 1) - start)};
  }
};

// Experts come between the layers, so each layer is a segment, and the LM head one more. A chunk's number has its
// segment in the upper half.
struct LayeredStream {
  static constexpr bool kLayered = true;
  static constexpr u32 kSegment = 1 << 16;
  const LayerSegments<Kinds> layers;

  DEVICE explicit LayeredStream(const Launch& launch) : layers(launch.streams) {}
  static DEVICE u32 layer_of(u32 chunk) { return chunk / kSegment; }
  DEVICE Segment segment_of(u32 chunk) const { return layers.at(layer_of(chunk)); }
  DEVICE Chunk at(u32 chunk) const { return segment_of(chunk).at(chunk % kSegment); }
  DEVICE bool ends_segment(u32 chunk) const { return chunk % kSegment + 1 == segment_of(chunk).count; }
  DEVICE u32 after(u32 chunk) const {
    return !ends_segment(chunk) ? chunk + 1 : layer_of(chunk) < kLayers ? (layer_of(chunk) + 1) * kSegment : 0;
  }
};
static_assert(!kRouted || Head::bytes_of(Head::kMaxRows) / kSlotBytes < LayeredStream::kSegment,
              "a segment is too long");
