// Exchanges between blocks, with the flag in the data as in NCCL's LL protocol: publish, and receive.
//
// Bit 0 of every word is a tag that flips each time its mailbox is used, so data is its own ready flag and
// needs no fence. That is sound under two rules:
//  1. Every word of a mailbox is rewritten in every use. Otherwise a word from two uses ago would pass as new.
//  2. A word is rewritten only after something has arrived that its readers sent after reading it.
// Mailboxes start zeroed, and the first tag is 1.
#pragma once
#include "comm/buffers.cuh"
#include "formats/values.cuh"

DEVICE void publish(u32* to, u32 word, u32 tag) { ptx::store_relaxed(to, (word & ~1u) | tag); }

// Two 16-bit values as a word. The tag takes the last bit of `low`, so it is rounded to the bits that are left.
DEVICE u32 pair_word(float low, float high) {
  constexpr u32 kHalfStep = 1u << (23 - Half::kMantissaBits);
  const float rounded = ptx::from_bits((ptx::bits(low) + kHalfStep) & ~(2 * kHalfStep - 1));
  return Half::pack(low == low ? rounded : low, high);
}

// Two channels of what a mixer gives its output projection, where that has an exchange of its own.
template <class A>
DEVICE void publish_mixed(const State& state, int node, int column, float low, float high) {
  u32* to = ffn_buffers<Beside<A, typename A::Output>>(state, node).activations[0] + column / 2;
  publish(to, pair_word(low, high), mixer_tag<A>(state, node));
}

// N words that a lane waits for. One that is not `wanted` counts as arrived, and reads as zeros.
template <int N>
struct PendingLoad {
  const u32* from;
  u32 tag;
  u32 missing;
  Words<N> words;

  DEVICE void expect(const u32* address, u32 new_tag, bool wanted = true) {
    from = address;
    tag = new_tag;
    missing = wanted;
    UNROLL for (u32& word : words.at) word = tag;
  }
  DEVICE void poll() { ptx::load_relaxed_if(missing, words, from); }
  DEVICE u32 check() {
    u32 differs = 0;
    UNROLL for (u32 word : words.at) differs |= word ^ tag;
    return missing &= differs;
  }
  // Without the tag, which depends on where the launch began.
  DEVICE u32 word(int i) const { return words.at[i] & ~1u; }
  DEVICE float value(int i) const { return ptx::from_bits(word(i)); }
};

// These take pending loads, or anything else that has their `poll` and `check`.
template <class Pending, int Count>
DEVICE void poll_all(Pending (&pending)[Count]) {
  UNROLL for (auto& one : pending) one.poll();
}
template <class Pending, int Count>
DEVICE u32 check_all(Pending (&pending)[Count]) {
  u32 missing = 0;
  UNROLL for (auto& one : pending) missing |= one.check();
  return missing;
}

// Whole warps call this, with one or more arrays of pending loads.
template <class... Pending>
DEVICE void receive(State& state, Pending&... pending) {
  const u32 start = state.trace.now();
  for (SpinWatchdog watchdog;; watchdog.tick(state.launch, kFaultExchange)) {
    (poll_all(pending), ...);
    if (!ptx::warp_any((check_all(pending) | ...))) break;
  }
  state.trace.on_exchange += state.trace.now() - start;
}

// The same for loads that have been polled once already, some time ago.
template <int N, int Count>
DEVICE void finish_receiving(State& state, PendingLoad<N> (&pending)[Count]) {
  const u32 start = state.trace.now();
  for (SpinWatchdog watchdog; ptx::warp_any(check_all(pending)); watchdog.tick(state.launch, kFaultExchange)) {
    poll_all(pending);
  }
  state.trace.on_exchange += state.trace.now() - start;
}

// The arrival counter. Blocks count their exchanges, and one warp of each watches the count before any polls a mailbox.
// The count orders nothing: the tags still decide. It only keeps early polls out of the writers' way.
template <class A>
DEVICE void signal_arrival(State& state) {
  if constexpr (A::kCountArrivals) {
    if (ptx::thread() == 0) ptx::add_relaxed(&state.launch.mailboxes->arrivals, 1);
    state.arrivals += kBlocks;
  }
}
template <class A>
DEVICE void await_arrivals(State& state, int slack = kArrivalSlack) {
  if constexpr (A::kCountArrivals) {
    const u32 start = state.trace.now();
    const u32* count = &state.launch.mailboxes->arrivals;
    SpinWatchdog watchdog;
    while (state.warp == 0 && ptx::warp_any(ptx::load_relaxed<1>(count).at[0] + slack < state.arrivals)) {
      watchdog.tick(state.launch, kFaultExchange);
    }
    sync_consumers();
    state.trace.on_exchange += state.trace.now() - start;
  }
}
