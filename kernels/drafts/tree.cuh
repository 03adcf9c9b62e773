// Grows a sequence's tree, likeliest draft first, while a draft is expected to save more time than it takes.
#pragma once
#include "guess.cuh"

// For one warp, whose lanes each hold one option of one node. Returns how many drafts joined the lineup.
DEVICE int grow_tree(const Launch& launch, int root, const Match& match, int room) {
  static_assert(kOptions * kWidth <= 32, "a lane holds an option");
  Lineup& lineup = shared().lineup;
  Habits& habits = *launch.sequences[root].habits;
  const int before = lineup.count - 1;  // The draft of rank r stands at before + r.
  int token = lineup.nodes[root].token, grown = 0, followed = 0, gain = 0;
  int earlier = launch.sequences[root].text[lineup.nodes[root].position - 1];  // Than `token`.
  int reach = kCertain;  // The chance that the newest node is accepted.
  bool on_match = true;
  int own_token = 0, own_earlier = 0, own_reach = 0;
  ROLLED while (grown < room) {
    const Guess option = guess(launch.successors->of_tokens[token], Pair(earlier, token).successor(*launch.successors),
                               on_match ? match.after(followed) : Match{}, lane() % kOptions);
    if (lane() / kOptions == grown) {
      own_token = option.token;
      own_earlier = token;
      own_reach = option.token < 0 ? 0 : reach * habits.rates[option.kind] / kCertain;
      if (grown == 0) habits.guesses[lane()] = option;
    }
    const u32 best = ptx::warp_max(own_reach * 32 + 31 - lane());
    const int chosen = 31 - best % 32, parent = chosen / kOptions;
    const int price = before + grown < 3 ? launch.draft_price : launch.later_price;
    if ((reach = best / 32) <= price) break;
    earlier = ptx::from_lane(own_earlier, chosen);
    token = ptx::from_lane(own_token, chosen);
    followed += on_match = chosen % kOptions == 0;
    gain += reach - price;
    grown++;
    if (lane() == chosen) {
      own_reach = 0;
      lineup.place(before + grown, grown, parent ? before + parent : root, token, on_match && match.predicted);
    }
    ptx::sync_warp();
  }
  return gain > launch.opening_price ? grown : 0;
}
