// Runs a learned drafter before a step. For each sequence in turn, it catches up on the positions that the target has
// accepted, and then feeds its own guesses back, a pass for each. Every block takes the same decisions.
#pragma once
#include "speculate/drafter/pass.cuh"

template <class D>
DEVICE void open_drafter(const Launch& launch) {
  if constexpr (kDrafter) {
    DraftShared<D>& own = draft_shared<D>();
    if (const int root = ptx::thread() / kStepTokens; root < launch.count) {
      const Sequence& sequence = launch.sequences[root];
      const int position = sequence.first - ptx::thread() % kStepTokens;
      if (position >= 0) own.recent_tokens[root][position % kStepTokens] = sequence.text[position];
      own.caught_up[root] = sequence.first - sequence.tapped;
    }
    if (ptx::thread() < kStepTokens) own.attention_plan.schedules[ptx::thread()] = {};
    if (ptx::thread() == 0) {
      own.tags[1][0] = own.tags[1][1] = 0;
      own.sequences = launch.first_drafting;
      ptx::barrier_init(&own.announced, 1);
    }
    if (kRanks > 1 && launch.link.rank > 0) return;  // Only the first rank has the drafter.
    for (int i = ptx::thread(); i < D::Head::rows(ptx::block()); i += kThreads) {
      own.ids[i] = launch.draft_ids[D::Head::first(ptx::block()) + i];
    }
  }
}

// The drafter has mailboxes of its own, and so tags of its own.
template <class D>
DEVICE void swap_tags(State& state, bool to_drafter) {
  auto& tags = draft_shared<D>().tags;
  if (ptx::thread() == 0) {
    tags[!to_drafter][0] = state.tags;
    tags[!to_drafter][1] = state.split_tags;
  }
  state.tags = broadcast(tags[to_drafter][0]);
  state.split_tags = broadcast(tags[to_drafter][1]);
}

// A chain of the positions before the root that the drafter has not seen. If there are more than a step's worth, the
// earliest keep whatever keys and values they had, which can only cost drafts.
template <class D>
DEVICE void line_up_accepted(State& state, int root, int root_position) {
  DraftShared<D>& own = draft_shared<D>();
  const int count = state.nodes = lesser(root_position - broadcast(own.caught_up[root]), kStepTokens);
  if (const int node = ptx::thread(); node < count) {
    const int position = root_position - 1 - node;
    Node entry = {own.recent_tokens[root][(position + 1) % kStepTokens], position, root};
    entry.rank = entry.depth = count - 1 - node;
    UNROLL for (int above = 0; above < kStepTokens - 1; above++) {
      entry.ancestors |= greater(count - 1 - above, 0) << 3 * above;
    }
    own.nodes[node] = entry;
  }
  sync_consumers();
  if (ptx::thread() == 0) own.caught_up[root] = root_position;
  plan_attention<typename D::Mixer>(state, 0);
}

// Returns the chain's length. The producer hears of a pass as the one before begins, so whether there is one rests on
// the chance that the drafts before that one are right.
template <class D>
DEVICE int draft_chain(State& state, int root, int limit, Work afterwards, DraftChoices* chain) {
  DraftShared<D>& own = draft_shared<D>();
  const auto& vectors = view<DraftVectors<D>>(state.launch.draft_vectors);
  const int root_position = broadcast(shared().tree.nodes[root].position);
  float reach = 1;
  ROLLED for (int pass = 0;; pass++) {
    const bool more = pass + 1 < limit && reach > state.launch.pass_threshold;
    announce_next<D>(more ? kDraftPass : afterwards);
    state.position = root_position - 1 + pass;
    Schedule<typename D::Mixer> schedule;
    if (pass == 0) {
      line_up_accepted<D>(state, root, root_position);
      schedule = draft_attention<D, kStepTokens>(state, vectors);
    } else {
      if (ptx::thread() == 0) own.nodes[0].token = chain[pass - 1].at[0] & low_bits(kTokenBits);
      sync_consumers();
      schedule = draft_attention<D, 1>(state, vectors);
    }
    draft_token(state, vectors, schedule, state.launch.sequences[root], chain[pass]);
    if (!more) return pass + 1;
    reach *= ptx::shuffle(own.chance, 0);
  }
}

template <class D>
DEVICE void run_drafter(State& state) {
  if constexpr (kDrafter) {
    DraftShared<D>& own = draft_shared<D>();
    if (ptx::thread() < kStepTokens) own.chain_lengths[ptx::thread()] = 0;
    u32 left = broadcast(own.sequences);
    if (!left) return sync_consumers();  // Before plan_drafter rewrites it.
    swap_tags<D>(state, true);
    const u32 resting = broadcast(shared().tree.next_proposal > 0 ? left : shared().tree.resting);
    ROLLED for (int start = 0; left;) {
      const int root = lowest_bit(left);
      left &= left - 1;
      const Sequence& sequence = state.launch.sequences[root];
      const int length = broadcast(shared().tree.nodes[root].position) + 1;
      const bool one_pass = (resting >> root & 1) || length < sequence.known;
      const int limit = one_pass ? 1 : lesser(state.launch.draft_depth, sequence.end - length);
      const int drafted = draft_chain<D>(state, root, limit, left ? kCatchUp : kTargetStep, own.chains + start);
      if (ptx::thread() == 0) {
        own.chain_starts[root] = start;
        own.chain_lengths[root] = drafted;
      }
      start += drafted;
    }
    swap_tags<D>(state, false);
  }
}

// As the target's step begins. While proposals are backed off, a step is one position long. A resting drafter runs
// only as often as it must to see every position.
template <class D>
DEVICE void plan_drafter(const State& state) {
  if constexpr (kDrafter) {
    DraftShared<D>& own = draft_shared<D>();
    const TokenTree& tree = shared().tree;
    const int root = lane() % kStepTokens, unseen = tree.nodes[root].position + 1 - own.caught_up[root];
    const bool proposes = tree.nodes[0].position + 1 >= tree.next_proposal;
    const bool wanted = proposes && (tree.next_proposal > 0 || !(tree.resting >> root & 1));
    const bool runs = lane() < state.launch.count && (wanted || unseen >= kRestSteps);
    const u32 sequences = ptx::warp_or(runs << root) & state.launch.drafting;
    if (ptx::thread() == 0) own.sequences = sequences;
    announce_next<D>(sequences ? kCatchUp : kTargetStep);
  }
}
