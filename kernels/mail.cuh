// Hand-offs between blocks: publish and receive.
//
// Bit 0 of every word is a tag that flips each time its mailbox is used, so data is its own ready flag and
// needs no fence. That is sound under two rules:
//  1. Every word of a mailbox is rewritten in every use. Otherwise a word from two uses ago would pass as new.
//  2. A word is rewritten only after something has arrived that its readers sent after reading it.
// Mailboxes start zeroed, and the first tag is 1.
#pragma once
#include "state.cuh"
#include "values.cuh"

// Attention over one split of the positions: each head's normalised output, and the log2 of its softmax mass.
struct alignas(128) Split {
  u32 mixed[kQDim / 2];
  u32 log_mass[kHeads];
};

struct alignas(128) Copy {
  alignas(128) u32 after_attention[kHidden];  // FP32
  alignas(128) u32 activations[kIntermediate / 2];
  alignas(128) u32 after_mlp[kHidden];  // FP32
  Split narrow[kNarrowSplits * (kNarrowSplits + 1) / 2];  // A mailbox for each number of splits, by rule 1.
};
struct Mail {
  Copy copies[kCopies];
  alignas(128) u32 qkv[kQkvDim];  // FP32
  Split wide[kWideSplits];
  // The sampler's exchanges follow one another directly, so rule 2 takes two mailboxes in turn.
  alignas(128) u32 votes[2][kBlocks][2];
  alignas(128) u32 surveys[2][kWarps][kBlocks][2];
  alignas(128) u32 arrivals;
};
static_assert(sizeof(Mail) <= kMailBytes, "the plan miscounts the mailboxes");

DEVICE Copy& inbox(const State& state) { return state.launch.mail->copies[ptx::block() % kCopies]; }
DEVICE Copy& outbox(const State& state) { return state.launch.mail->copies[0]; }

template <int Copies = 1>
DEVICE void publish(u32* to, u32 word, u32 tag) {
  UNROLL for (int c = 0; c < Copies; c++) ptx::store_relaxed(to + c * (sizeof(Copy) / 4), (word & ~1u) | tag);
}
template <int Copies = 1>
DEVICE void publish_float(u32* to, float value, u32 tag) { publish<Copies>(to, ptx::bits(value), tag); }

// The tag takes the last bit of `low`, so round it to the bits that are left.
template <int Copies = 1>
DEVICE void publish_pair(u32* to, float low, float high, u32 tag) {
  constexpr u32 kHalfStep = 1u << (23 - Half::kMantissaBits);
  const float rounded = ptx::from_bits((ptx::bits(low) + kHalfStep) & ~(2 * kHalfStep - 1));
  publish<Copies>(to, Half::pack(low == low ? rounded : low, high), tag);
}

// N words that a lane waits for. One that is not `wanted` counts as arrived, and reads as zeros.
template <int N>
struct Letter {
  const u32* from;
  u32 missing;
  Words<N> words;

  DEVICE void expect(const u32* address, u32 tag, bool wanted = true) {
    from = address;
    missing = wanted;
    UNROLL for (u32& word : words.at) word = tag;
  }
  DEVICE void poll() { ptx::load_relaxed_if(missing, words, from); }
  DEVICE u32 check(u32 tag) {
    u32 differs = 0;
    UNROLL for (u32 word : words.at) differs |= word ^ tag;
    return missing &= differs;
  }
  // Without the tag, which depends on where the launch began.
  DEVICE u32 word(int i) const { return words.at[i] & ~1u; }
  DEVICE float value(int i) const { return ptx::from_bits(word(i)); }
};

template <int N, int Count>
DEVICE void poll_all(Letter<N> (&letters)[Count]) {
  UNROLL for (auto& letter : letters) letter.poll();
}
template <int N, int Count>
DEVICE u32 check_all(Letter<N> (&letters)[Count], u32 tag) {
  u32 missing = 0;
  UNROLL for (auto& letter : letters) missing |= letter.check(tag);
  return missing;
}

// Whole warps call this, with one or more arrays of letters.
template <class First, class... Letters>
DEVICE void receive(State& state, u32 tag, First& first, Letters&... letters) {
  const u32 start = state.trace.now();
  Patience patience;
  for (;; patience.spend(state.launch, kFaultHandOff)) {
    poll_all(first);
    (poll_all(letters), ...);
    if (!ptx::warp_any((check_all(first, tag) | ... | check_all(letters, tag)))) break;
  }
  state.trace.on_mail += state.trace.now() - start;
}

template <int Bit>
DEVICE void announce(State& state) {
  if constexpr (kHints >> Bit & 1) {
    if (ptx::thread() == 0) ptx::add_relaxed(&state.launch.mail->arrivals, 1);
    state.arrivals += kBlocks;
  }
}
template <int Bit>
DEVICE void await_hint(State& state) {
  const u32 start = state.trace.now();
  if constexpr (kHints >> Bit & 1) {
    Patience patience;
    if (ptx::thread() == 0) while (ptx::load_relaxed<1>(&state.launch.mail->arrivals).at[0] + kSlack < state.arrivals) patience.spend(state.launch, kFaultHandOff);
    sync_consumers();
  }
  state.trace.on_mail += state.trace.now() - start;
}
