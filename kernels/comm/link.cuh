// Exchanges between ranks, by the protocol of comm/mailbox.cuh at system scope. A rank pushes its words into every
// rank's inbox, and polls only its own. Each word has its tag, so nothing relies on a fence, a remote atomic, or the
// order in which stores arrive.
#pragma once
#include "comm/mailbox.cuh"

struct Inbox {
  u32 partials[kLinkStages][kStepTokens][kRanks][kHidden];  // FP32: see comm/all_reduce.cuh.
  // The sampler's, two in turn as in Mailboxes.
  alignas(128) u32 argmaxes[2][kMaxRanks][2];
  alignas(128) u32 searches[2][kWarps][kMaxRanks][2];
  alignas(128) u32 tree[kTreeWords];
  alignas(128) u32 sent_ns[kLinkLatencyNs ? kLinkStages : 1][kRanks][kBlocks];
};
static_assert(kRanks == 1 || sizeof(Inbox) <= kInboxBytes, "the plan miscounts the inbox");

// `own` is the word's place in this rank's inbox.
DEVICE void push(const Link& link, const u32* own, u32 word, u32 tag) {
  const u32 offset = own - &view<u32>(link.inbox);
  ROLLED for (int i = 0; i < link.inbox_count; i++) {
    ptx::store_system(&view<u32>(link.inboxes[i]) + offset, (word & ~1u) | tag);
  }
}

struct PendingPush : PendingLoad<1> {
  DEVICE void poll() { ptx::load_system_if(missing, words.at[0], from); }
};

// For whole warps. Its polls count for more, so that it times out before the waits that it holds up, and names the
// cause.
template <int Count>
DEVICE void receive_pushed(State& state, PendingPush (&pending)[Count]) {
  const u32 start = state.trace.now();
  for (SpinWatchdog watchdog;; watchdog.tick(state.launch, kFaultRank, 8)) {
    poll_all(pending);
    if (!ptx::warp_any(check_all(pending))) break;
  }
  state.trace.on_exchange += state.trace.now() - start;
}

// The second level of an all_gather, whose result every block of a rank has. Lane r gets rank r's word and number, and
// the other lanes zeros. The first block alone polls the inbox, and passes on what it gets: reads of one address in
// host memory queue behind each other. The next all_gather shows it that the others have read `relay`, as rule 2 asks.
DEVICE Words<2> gather_ranks(State& state, u32 (*inbox)[2], u32 (*relay)[2], u32 round, u32 word, u32 number) {
  const u32 tag = ~round >> 1 & 1;
  const Link& link = state.launch.link;
  if (ptx::block() == 0) {
    if (lane() < 2) push(link, &inbox[link.rank][lane()], lane() ? number << 2 | (word & 1) << 1 : word, tag);
    const bool carries = lane() < 2 * kRanks;
    PendingPush pushed[1];
    pushed[0].expect(inbox[0] + lane() % (2 * kMaxRanks), tag, carries);
    receive_pushed(state, pushed);
    if (carries) publish(relay[0] + lane(), pushed[0].word(0), tag);
  }
  PendingLoad<1> own[2];
  UNROLL for (int i = 0; i < 2; i++) own[i].expect(&relay[lane() % kMaxRanks][i], tag, lane() < kRanks);
  receive(state, own);
  return {own[0].word(0) | (own[1].word(0) >> 1 & 1), own[1].word(0) >> 2};
}
