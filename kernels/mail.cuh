// Hand-offs between blocks: publish, and receive.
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
// Every warp of every block reads the masses. One cache line would hold them all up, so each warp has a copy.
struct alignas(128) Split {
  u32 mixed[kQDim / 2];
  alignas(128) u32 log_mass[kWarps][ceil_div(kHeads, 32) * 32];
};

enum Residual { kAfterAttention, kAfterMlp };

// One node's mailboxes. A step that lacks the node leaves them, and their tags, alone.
struct alignas(128) Desk {
  alignas(128) u32 residual[2][kHidden];  // FP32
  alignas(128) u32 activations[kActive][kIntermediate / 2];  // By slot: see routes.cuh.
  alignas(128) u32 scores[kRouted ? Router::kRows : 1];      // The router's, in FP32.
  alignas(128) u32 qkv[kQkvDim];                          // FP32
  Split narrow[kNarrowSplits * (kNarrowSplits + 1) / 2];  // A mailbox for each number of splits, by rule 1.
  Split wide[kWideSplits];
};

constexpr int kLineupWords = sizeof(Lineup) / 4;

struct Mail {
  Desk desks[kWidth];
  // The sampler's exchanges follow one another directly, so rule 2 takes two mailboxes in turn.
  alignas(128) u32 votes[2][kBlocks][2];
  alignas(128) u32 surveys[2][kWarps][kBlocks][2];
  alignas(128) u32 lineup[kLineupWords];
  alignas(128) u32 announcements;
};
static_assert(sizeof(Mail) <= kMailBytes, "the plan miscounts the mailboxes");

DEVICE Desk& desk(const State& state, int node) { return state.launch.mail->desks[node]; }

DEVICE void publish(u32* to, u32 word, u32 tag) { ptx::store_relaxed(to, (word & ~1u) | tag); }

// Two 16-bit values as a word. The tag takes the last bit of `low`, so it is rounded to the bits that are left.
DEVICE u32 pair_word(float low, float high) {
  constexpr u32 kHalfStep = 1u << (23 - Half::kMantissaBits);
  const float rounded = ptx::from_bits((ptx::bits(low) + kHalfStep) & ~(2 * kHalfStep - 1));
  return Half::pack(low == low ? rounded : low, high);
}

// N words that a lane waits for. One that is not `wanted` counts as arrived, and reads as zeros.
template <int N>
struct Letter {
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

template <int N, int Count>
DEVICE void poll_all(Letter<N> (&letters)[Count]) {
  UNROLL for (auto& letter : letters) letter.poll();
}
template <int N, int Count>
DEVICE u32 check_all(Letter<N> (&letters)[Count]) {
  u32 missing = 0;
  UNROLL for (auto& letter : letters) missing |= letter.check();
  return missing;
}

// Whole warps call this, with one or more arrays of letters.
template <class... Letters>
DEVICE void receive(State& state, Letters&... letters) {
  const u32 start = state.trace.now();
  for (Patience patience;; patience.spend(state.launch, kFaultHandOff)) {
    (poll_all(letters), ...);
    if (!ptx::warp_any((check_all(letters) | ...))) break;
  }
  state.trace.on_mail += state.trace.now() - start;
}

// The same for letters that have been polled once already, some time ago.
template <int N, int Count>
DEVICE void finish_receiving(State& state, Letter<N> (&letters)[Count]) {
  const u32 start = state.trace.now();
  for (Patience patience; ptx::warp_any(check_all(letters)); patience.spend(state.launch, kFaultHandOff)) {
    poll_all(letters);
  }
  state.trace.on_mail += state.trace.now() - start;
}

// Where kHinted, blocks count their hand-offs, and one warp of each watches the count before any polls the mail.
// The count orders nothing: the tags still decide. It only keeps early polls out of the writers' way.
DEVICE void announce(State& state) {
  if constexpr (kHinted) {
    if (ptx::thread() == 0) ptx::add_relaxed(&state.launch.mail->announcements, 1);
    state.announcements += kBlocks;
  }
}
DEVICE void await_announcements(State& state, int slack = kHintSlack) {
  if constexpr (kHinted) {
    const u32 start = state.trace.now();
    const u32* count = &state.launch.mail->announcements;
    Patience patience;
    while (state.warp == 0 && ptx::warp_any(ptx::load_relaxed<1>(count).at[0] + slack < state.announcements)) {
      patience.spend(state.launch, kFaultHandOff);
    }
    sync_consumers();
    state.trace.on_mail += state.trace.now() - start;
  }
}
