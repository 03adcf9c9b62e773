// The producer warp, which copies weights into the ring. A block's stream never depends on activations, so it runs
// ahead across every exchange and every token, until the ring is full. It waits only for a router's choice of experts,
// and to hear how deep a drafter goes.
#pragma once
#include "layers/routes.cuh"
#include "pipeline/chunks.cuh"
#include "speculate/drafter/smem.cuh"

// While the producer waits, up to kPrefetchSlots more chunks of the stream go to L2, so that memory stays busy. A
// prefetch never says that it is done, so they are paced by the clock, at about the rate that memory delivers.
struct L2Prefetcher {
  u32 next = 0;  // The first chunk that is neither copied nor prefetched.
  int lead = 0;
  u32 last = 0;  // When memory was last asked for a chunk.

  template <class Stream>
  DEVICE void extend(const Stream& stream) {
    if (lead >= kPrefetchSlots || shared().reads_cache || ptx::cycles() - last < kPaceCycles) return;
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
      if (kSteadyPrefetch) extend(stream);
      lead--;
    }
  }
};

// Its functions return false once the consumers have finished. Its waits need no bound: each of theirs has one.
template <class Stream>
struct Producer {
  const Launch& launch;
  const Stream stream;
  const u64 policy = ptx::evict_first();
  L2Prefetcher ahead;
  Slot slot, oldest;
  int in_flight = 0;

  DEVICE explicit Producer(const Launch& launch) : launch(launch), stream(launch) {}

  DEVICE bool wait(u64* barrier, u32 parity) {
    if constexpr (kPrefetchSlots > 0) {
      for (; !ptx::barrier_test(barrier, parity) && !shared().finished; ptx::relax()) ahead.extend(stream);
    } else {
      while (!ptx::barrier_try(barrier, parity) && !shared().finished) ptx::relax();
    }
    return !(kTma ? shared().finished : ptx::warp_any(shared().finished));
  }
  DEVICE bool send(Chunk chunk, bool prefetched = false) {
    if (!wait(&shared().empty[slot.index], slot.lap ^ 1)) return false;
    chunk.copy(slot, policy);
    slot.advance();
    if (kPrefetchSlots > 0 && !prefetched) ahead.last = ptx::cycles();
    // More copies in flight would only queue in front of the exchanges.
    if (++in_flight == kInFlight) retire();
    return true;
  }
  DEVICE bool send_all(const Segment& segment) {
    ROLLED for (u32 chunk = 0; chunk < segment.count; chunk++) {
      if (!send(segment.at(chunk))) return false;
    }
    return true;
  }
  DEVICE bool send_from_stream(u32 chunk) {
    if (!send(stream.at(chunk), kSteadyPrefetch && ahead.lead > 0)) return false;
    if constexpr (kPrefetchSlots > 0) ahead.note_copy(stream);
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

// This block's rows of an expert of F, which begins at start_of(expert).
template <class F, class StartOf>
DEVICE auto expert_segments(StartOf start_of) {
  return [=](int block, int expert, bool down) {
    return Segment(start_of(expert) + (down ? down_within_expert<F>(block) : F::GateUp::bytes_before(block)),
                   down ? F::Down::bytes(block) : F::GateUp::bytes(block));
  };
}
// The same for a layer of the target. Where formats are mixed, all that they decide is worked out before the wait.
template <class F, class Stream>
DEVICE auto layer_expert_segments(const Producer<Stream>& producer, int layer) {
  const Launch& launch = producer.launch;
  if constexpr (kMixedFormats) {
    const int block = ptx::block();
    const char* first = launch.streams + Layout{launch.streams}.expert(layer, 0);
    const u32 each = expert_bytes<F>(layer);
    const u32 gate_up_at = F::GateUp::bytes_before(block, layer), down_at = down_within_expert<F>(block, layer);
    const u32 gate_up_bytes = F::GateUp::bytes(block, layer), down_bytes = F::Down::bytes(block, layer);
    return [=](int, int expert, bool down) {
      return Segment(first + static_cast<u64>(each) * expert + (down ? down_at : gate_up_at),
                     down ? down_bytes : gate_up_bytes);
    };
  } else {
    return expert_segments<F>([&, layer](int expert) { return launch.streams + Layout{}.expert(layer, expert); });
  }
}

// Waits for the router's choice, and sends those experts. The routes can't change meanwhile: the next ones need the
// next router, which is sent after these.
template <class SegmentOf>
DEVICE bool send_experts(Producer<LayeredStream>& producer, u32& parity, SegmentOf segment_of) {
  if (!producer.wait(&routes().known, parity)) return false;
  const int count = routes().count, block = ptx::block();
  ROLLED for (int turn = 0; turn < 2 * count; turn++) {
    const bool down = turn >= count;
    if (!producer.send_all(segment_of(block, routes().active[turn - down * count], down))) return false;
  }
  parity ^= 1;
  return true;
}

// Follows the consumers' announcements, and sends the drafter's weights between the target's steps.
template <class D, bool = kDrafter>
struct DraftSender {
  Work next;
  u32 parity = 0;

  DEVICE explicit DraftSender(const Launch& launch) : next(launch.first_drafting ? kCatchUp : kTargetStep) {}

  // For the last chunk of every unit of work.
  template <class Stream>
  DEVICE bool listen(Producer<Stream>& producer) {
    if (!producer.wait(&draft_shared<D>().announced, parity)) return false;
    next = draft_shared<D>().next;
    parity ^= 1;
    return true;
  }
  template <class Stream>
  DEVICE bool send(Producer<Stream>& producer, [[maybe_unused]] u32& routes_parity) {
    ROLLED while (next != kTargetStep) {
      const int block = ptx::block();
      const u32 fusion = D::Fusion::bytes(block), skipped = next == kCatchUp ? 0 : fusion;
      const char* start = producer.launch.draft_streams + drafter_start<D>(block) + skipped;
      u32 bytes = fusion + D::Pass::bytes(block) - skipped;
      if constexpr (D::Ffn::kRouted) {  // Its experts come between its layer and its head.
        const u32 layer = bytes - D::Head::bytes(block);
        const auto segments = expert_segments<typename D::Ffn>(
            [&](int expert) { return producer.launch.draft_streams + drafter_expert_start<D>(expert); });
        if (!producer.send_all({start, layer}) || !send_experts(producer, routes_parity, segments)) return false;
        start += layer;
        bytes -= layer;
      }
      const Segment segment(start, bytes);
      ROLLED for (u32 chunk = 0; chunk < segment.count; chunk++) {
        if ((chunk + 1 == segment.count && !listen(producer)) || !producer.send(segment.at(chunk))) return false;
      }
    }
    return true;
  }
};

template <class D>
struct DraftSender<D, false> {
  DEVICE explicit DraftSender(const Launch&) {}
};

template <class Stream, class D>
DEVICE void send_steps(const Launch& launch) {
  Producer<Stream> producer(launch);
  [[maybe_unused]] DraftSender<D> drafts(launch);
  [[maybe_unused]] u32 routes_parity = 0;
  for (u32 chunk = 0;; chunk = producer.stream.after(chunk)) {
    if constexpr (kDrafter) {
      if (chunk == 0 && !drafts.send(producer, routes_parity)) break;
      if (producer.stream.after(chunk) == 0 && !drafts.listen(producer)) break;
    }
    if (!producer.send_from_stream(chunk)) break;
    if constexpr (Stream::kLayered) {
      const int layer = Stream::layer_of(chunk);
      if (layer == kLayers || !producer.stream.ends_segment(chunk) || !is_of_kind<Experts>(layer)) continue;
      if (!send_experts(producer, routes_parity, layer_expert_segments<Experts>(producer, layer))) break;
    }
  }
  producer.drain();
}

DEVICE void produce(const Launch& launch) {
  if (kTma && lane() > 0) return;
  if constexpr (kRouted) {
    send_steps<LayeredStream, Drafter>(launch);
  } else {
    send_steps<WholeStream, Drafter>(launch);
  }
}
