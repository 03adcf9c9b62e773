// Begins a step: the first block looks for drafts, and sends the lineup to the others. After many misses it looks
// only now and then, and the steps between cost nothing extra.
#pragma once
#include "../mail.cuh"
#include "tree.cuh"

constexpr int kNever = 1 << 30;

DEVICE void plant_roots(const Launch& launch) {
  Lineup& lineup = shared().lineup;
  if (const int root = ptx::thread(); root < launch.count) {
    const Sequence& sequence = launch.sequences[root];
    lineup.nodes[root] = {sequence.text[sequence.first], sequence.first, root};
  }
  if (ptx::thread() == 0) {
    lineup.looks = lineup.next_look = 0;
    shared().rounds = {};
  }
  if (ptx::thread() < kWidth) shared().agenda.spreads[ptx::thread()] = {};
}

// Tokens that are known already are drafts that can't miss.
DEVICE void add_given(const Sequence& sequence, int root, int count) {
  Lineup& lineup = shared().lineup;
  ROLLED for (int rank = 1, parent = root; rank <= count; rank++, parent = lineup.count++) {
    lineup.place(lineup.count, rank, parent, sequence.text[lineup.nodes[parent].position + 1], false);
  }
  lineup.next_look = 0;
}

DEVICE void add_drafts(const State& state, int root, int room) {
  Lineup& lineup = shared().lineup;
  const Sequence& sequence = state.launch.sequences[root];
  Habits& habits = *sequence.habits;
  const int length = lineup.nodes[root].position + 1;
  learn(state.launch, sequence, length);
  const Match match = find_match(sequence, length, length + habits.shift);
  if (state.warp != 0) return;
  const int grown = grow_tree(state.launch, root, match, room);
  if (lane() != 0) return;
  habits.looked = length;
  if (match.predicted && match.length >= kAnchorLength) habits.shift = sequence.predicted - match.left - length;
  lineup.count += grown;
  const bool rests = grown == 0 && habits.misses >= kMissesBeforeRest;
  lineup.next_look = lesser(lineup.next_look, rests ? lineup.nodes[0].position + kRestSteps : 0);
}

// The sequences share the places that their roots leave.
DEVICE void look(const State& state) {
  const Launch& launch = state.launch;
  Lineup& lineup = shared().lineup;
  if (ptx::thread() == 0) {
    lineup.count = launch.count;
    lineup.next_look = kNever;
    lineup.looks++;
  }
  sync_consumers();
  ROLLED for (int root = 0; root < launch.count; root++) {
    const Sequence& sequence = launch.sequences[root];
    const int length = agreed(lineup.nodes[root].position) + 1;
    const int share = ceil_div(launch.width - agreed(lineup.count), launch.count - root);
    const int room = lesser(share, sequence.end - length);
    if (length < sequence.known) {
      if (ptx::thread() == 0) add_given(sequence, root, lesser(room, sequence.known - length));
    } else if (sequence.habits && room > 0) {
      add_drafts(state, root, room);
    }
    sync_consumers();
  }
}

// A vote lies between any two of these, as rule 2 of mail.cuh asks.
DEVICE void share_lineup(State& state, u32 tag) {
  static_assert(kLineupWords <= kThreads, "a thread carries a word");
  if (state.warp >= ceil_div(kLineupWords, 32)) return;
  const bool carries = ptx::thread() < kLineupWords;
  u32* own = &view<u32>(&shared().lineup) + ptx::thread();
  u32* posted = state.launch.mail->lineup + ptx::thread();
  if (ptx::block() == 0) {
    if (carries) publish(posted, *own << 1, tag);
    return;
  }
  Letter<1> letter[1];
  letter[0].expect(posted, tag, carries);
  receive(state, letter);
  if (carries) *own = letter[0].word(0) >> 1;
}

DEVICE void line_up(State& state) {
  Lineup& lineup = shared().lineup;
  sync_consumers();
  const u32 tag = ~lineup.looks & 1;
  if (kWidth > 1 && agreed(lineup.nodes[0].position >= lineup.next_look)) {
    sync_consumers();
    if (ptx::block() == 0) look(state);
    share_lineup(state, tag);
    sync_consumers();
  }
  state.position = agreed(lineup.nodes[0].position);
  if (kWidth > 1) state.nodes = agreed(lineup.count);
}
