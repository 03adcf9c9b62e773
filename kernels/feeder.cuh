// The warp that copies weights into the ring. The block's stream never depends on activations, so the feeder runs ahead
// across every hand-off and every token, until the ring is full. Only for experts must it wait, for the router.
#pragma once
#include "chunks.cuh"
#include "routes.cuh"

// While the feeder waits, up to kAhead more chunks of the stream go to L2, so that memory stays busy. A prefetch never
// says that it is done, so they are paced by the clock, at about the rate that memory delivers.
struct LookAhead {
  u32 next = 0;  // The first chunk that is neither copied nor prefetched.
  int lead = 0;
  u32 last = 0;  // When memory was last asked for a chunk.

  template <class Stream>
  DEVICE void extend(const Stream& stream) {
    if (lead >= kAhead || ptx::cycles() - last < kPaceCycles) return;
    // In a routed model they must outlast the experts that pass through L2 before them.
    stream.at(next).prefetch(kRouted ? ptx::evict_normal() : ptx::evict_first());
    next = stream.after(next);
    lead++;
    last = ptx::cycles();
  }
  template <class Stream>
  DEVICE void note_copy(const Stream& stream) {
    if (lead == 0) {
      next = stream.after(next);
    } else {
      lead--;
    }
  }
};

// Its functions return false once the readers have finished. Its waits need no bound: each of theirs has one.
template <class Stream>
struct Feeder {
  const Launch& launch;
  const Stream stream;
  const u64 policy = ptx::evict_first();
  LookAhead ahead;
  Slot slot, oldest;
  int in_flight = 0;

  DEVICE explicit Feeder(const Launch& launch) : launch(launch), stream(launch) {}

  DEVICE bool wait(u64* barrier, u32 parity) {
    if constexpr (kAhead > 0) {
      for (; !ptx::barrier_test(barrier, parity) && !shared().finished; ptx::relax()) ahead.extend(stream);
    } else {
      while (!ptx::barrier_try(barrier, parity) && !shared().finished) ptx::relax();
    }
    return !(kBulkCopies ? shared().finished : ptx::warp_any(shared().finished));
  }
  DEVICE bool send(Chunk chunk) {
    if (!wait(&shared().empty[slot.index], slot.lap ^ 1)) return false;
    chunk.copy(slot, policy);
    slot.advance();
    if constexpr (kAhead > 0) ahead.last = ptx::cycles();
    // More copies in flight would only queue in front of the hand-offs.
    if (++in_flight == kInFlight) retire();
    return true;
  }
  DEVICE bool send_from_stream(u32 chunk) {
    if (!send(stream.at(chunk))) return false;
    if constexpr (kAhead > 0) ahead.note_copy(stream);
    return true;
  }
  DEVICE void retire() {
    wait_until_full(launch, oldest);
    oldest.advance();
    in_flight--;
  }
  // Shared memory must outlive the copies into it.
  DEVICE void drain() {
    while (in_flight) retire();
  }
};

// The routes can't change meanwhile: the next ones need the next layer's router, which is sent after these.
DEVICE bool send_experts(Feeder<LayeredStream>& feeder, int layer) {
  const int count = routes().count, block = ptx::block();
  ROLLED for (int turn = 0; turn < 2 * count; turn++) {
    const bool down = turn >= count;
    const char* expert = feeder.launch.streams + expert_start(layer, routes().woken[turn - down * count]);
    const Leg leg(expert + (down ? down_within_expert(block) : GateUp::bytes_before(block)),
                  down ? Down::bytes(block) : GateUp::bytes(block));
    ROLLED for (u32 chunk = 0; chunk < leg.count; chunk++) {
      if (!feeder.send(leg.at(chunk))) return false;
    }
  }
  return true;
}

DEVICE void feed(const Launch& launch) {
  if (kBulkCopies && lane() > 0) return;
  if constexpr (kRouted) {
    Feeder<LayeredStream> feeder(launch);
    for (u32 chunk = 0, parity = 0; feeder.send_from_stream(chunk); chunk = feeder.stream.after(chunk)) {
      const int layer = LayeredStream::layer_of(chunk);
      if (layer == kLayers || !feeder.stream.ends_leg(chunk)) continue;
      if (!feeder.wait(&routes().known, parity) || !send_experts(feeder, layer)) break;
      parity ^= 1;
    }
    feeder.drain();
  } else {
    Feeder<WholeStream> feeder(launch);
    for (u32 chunk = 0; feeder.send_from_stream(chunk);) chunk = feeder.stream.after(chunk);
    feeder.drain();
  }
}
