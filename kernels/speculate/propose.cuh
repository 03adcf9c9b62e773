// Begins a step: the first block proposes a token tree, and sends it to the others. After many misses it backs off, and
// proposes only now and then, so that the steps between cost nothing extra.
#pragma once
#include "comm/link.cuh"
#include "speculate/grow.cuh"

constexpr int kNever = 1 << 30;
constexpr int kDrafterMissesBeforeRest = 6;  // Its misses cost far more than others.

DEVICE void plant_roots(const Launch& launch) {
  TokenTree& tree = shared().tree;
  if (const int root = ptx::thread(); root < launch.count) {
    const Sequence& sequence = launch.sequences[root];
    tree.nodes[root] = {sequence.text[sequence.first], sequence.first, root};
  }
  if (ptx::thread() == 0) {
    tree.proposals = tree.next_proposal = tree.resting = 0;
    shared().rounds = {};
  }
  if (ptx::thread() < kStepTokens) shared().attention_plan.schedules[ptx::thread()] = {};
}

// Tokens that are known already are drafts that can't miss.
DEVICE void add_given(const Sequence& sequence, int root, int count) {
  TokenTree& tree = shared().tree;
  ROLLED for (int rank = 1, parent = root; rank <= count; rank++, parent = tree.count++) {
    tree.place(tree.count, rank, parent, sequence.text[tree.nodes[parent].position + 1], false);
  }
  tree.next_proposal = 0;
}

DEVICE void add_drafts(const State& state, int root, int limit) {
  TokenTree& tree = shared().tree;
  const Sequence& sequence = state.launch.sequences[root];
  AcceptanceStats& stats = *sequence.stats;
  const int length = tree.nodes[root].position + 1;
  learn(state.launch, sequence, length);
  const Match match = find_match(sequence, length, length + stats.shift);
  if (state.warp != 0) return;
  // A resting drafter's guesses are only scored, so that it can come back.
  const DraftChain chain = chain_of<Drafter>(root);
  const bool rests = kDrafter && stats.drafter_misses >= kDrafterMissesBeforeRest;
  const int grown = grow_tree(state.launch, root, match, {chain.choices, rests ? 0 : chain.length}, limit);
  if (lane() != 0) return;
  if constexpr (kDrafter) {
    UNROLL for (int i = 0; i < kDraftOptions; i++) stats.drafter_guesses[i] =
        chain.length ? token_of(chain.choices[0].at[i]) : -1;
    tree.resting = (tree.resting & ~(1 << root)) | rests << root;
  }
  stats.proposed_at = length;
  if (match.predicted && match.length >= kAnchorLength) stats.shift = sequence.predicted - match.left - length;
  tree.count += grown;
  const bool backs_off = grown == 0 && stats.misses >= kMissesBeforeRest;
  tree.next_proposal = lesser(tree.next_proposal, backs_off ? tree.nodes[0].position + kRestSteps : 0);
}

// The sequences share the places that their roots leave.
DEVICE void propose_drafts(const State& state) {
  const Launch& launch = state.launch;
  TokenTree& tree = shared().tree;
  if (ptx::thread() == 0) {
    tree.count = launch.count;
    tree.next_proposal = kNever;
    tree.proposals++;
  }
  sync_consumers();
  ROLLED for (int root = 0; root < launch.count; root++) {
    const Sequence& sequence = launch.sequences[root];
    const int length = broadcast(tree.nodes[root].position) + 1;
    const int share = ceil_div(launch.step_tokens - broadcast(tree.count), launch.count - root);
    const int limit = lesser(share, sequence.end - length);
    if (length < sequence.known) {
      if (ptx::thread() == 0) add_given(sequence, root, lesser(limit, sequence.known - length));
    } else if (sequence.stats && limit > 0) {
      add_drafts(state, root, limit);
    }
    sync_consumers();
  }
}

// From the first rank's first block to the others'.
DEVICE void pass_between_ranks(State& state, u32* own, bool carries, u32 tag) {
  const Link& link = state.launch.link;
  const u32* posted = link.inbox->tree + ptx::thread();
  if (link.rank == 0) {
    if (carries) push(link, posted, *own << 1, tag);
    return;
  }
  PendingPush one[1];
  one[0].expect(posted, tag, carries);
  receive_pushed(state, one);
  if (carries) *own = one[0].word(0) >> 1;
}

// An argmax lies between any two of these, as rule 2 of comm/mailbox.cuh asks.
DEVICE void broadcast_tree(State& state, u32 tag) {
  static_assert(kTreeWords <= kThreads, "a thread carries a word");
  if (state.warp >= ceil_div(kTreeWords, 32)) return;
  const bool carries = ptx::thread() < kTreeWords;
  u32* own = &view<u32>(&shared().tree) + ptx::thread();
  u32* posted = state.launch.mailboxes->tree + ptx::thread();
  if (ptx::block() == 0) {
    if constexpr (kRanks > 1) pass_between_ranks(state, own, carries, tag);
    if (carries) publish(posted, *own << 1, tag);
    return;
  }
  PendingLoad<1> one[1];
  one[0].expect(posted, tag, carries);
  receive(state, one);
  if (carries) *own = one[0].word(0) >> 1;
}

DEVICE void propose(State& state) {
  TokenTree& tree = shared().tree;
  const u32 tag = ~tree.proposals & 1;
  if (kStepTokens > 1 && broadcast(tree.nodes[0].position >= tree.next_proposal)) {
    sync_consumers();
    if (ptx::block() == 0 && (kRanks == 1 || state.launch.link.rank == 0)) propose_drafts(state);
    broadcast_tree(state, tag);
    sync_consumers();
  }
  state.position = broadcast(tree.nodes[0].position);
  if (kStepTokens > 1) state.nodes = broadcast(tree.count);
}
