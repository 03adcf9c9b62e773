// Hand-offs between blocks: publish or broadcast, and receive.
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

// The mailboxes that every block reads. Readers of one cache line queue behind each other and hold up its writers,
// so there are kBoards copies, each with its own share of the readers.
struct alignas(128) Board {
  alignas(128) u32 after_attention[kHidden];  // FP32
  alignas(128) u32 activations[kIntermediate / 2];
  alignas(128) u32 after_mlp[kHidden];                    // FP32
  Split narrow[kNarrowSplits * (kNarrowSplits + 1) / 2];  // A mailbox for each number of splits, by rule 1.
};

struct Mail {
  Board boards[kBoards];
  alignas(128) u32 qkv[kQkvDim];  // FP32
  Split wide[kWideSplits];
  // The sampler's exchanges follow one another directly, so rule 2 takes two mailboxes in turn.
  alignas(128) u32 votes[2][kBlocks][2];
  alignas(128) u32 surveys[2][kWarps][kBlocks][2];
  alignas(128) u32 announcements;
};
static_assert(sizeof(Mail) <= kMailBytes, "the plan miscounts the mailboxes");

DEVICE const Board& inbox(const State& state) { return state.launch.mail->boards[ptx::block() % kBoards]; }
DEVICE Board& outbox(const State& state) { return state.launch.mail->boards[0]; }

DEVICE void publish(u32* to, u32 word, u32 tag) { ptx::store_relaxed(to, (word & ~1u) | tag); }

// To a place in the outbox, and so on every board.
DEVICE void broadcast(u32* to, u32 word, u32 tag) {
  UNROLL for (int board = 0; board < kBoards; board++) publish(to + board * (sizeof(Board) / 4), word, tag);
}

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
template <class... Letters>
DEVICE void receive(State& state, u32 tag, Letters&... letters) {
  const u32 start = state.trace.now();
  for (Patience patience;; patience.spend(state.launch, kFaultHandOff)) {
    (poll_all(letters), ...);
    if (!ptx::warp_any((check_all(letters, tag) | ...))) break;
  }
  state.trace.on_mail += state.trace.now() - start;
}

// Where kHinted, blocks count their broadcasts, and one thread of each watches the count before any polls the board.
// The count orders nothing: the tags still decide. It only keeps early polls out of the writers' way.
DEVICE void announce(State& state) {
  if constexpr (kHinted) {
    if (ptx::thread() == 0) ptx::add_relaxed(&state.launch.mail->announcements, 1);
    state.announcements += kBlocks;
  }
}
DEVICE void await_announcements(State& state) {
  if constexpr (kHinted) {
    const u32 start = state.trace.now();
    Patience patience;
    while (ptx::thread() == 0 &&
           ptx::load_relaxed<1>(&state.launch.mail->announcements).at[0] + kHintSlack < state.announcements) {
      patience.spend(state.launch, kFaultHandOff);
    }
    sync_consumers();
    state.trace.on_mail += state.trace.now() - start;
  }
}
