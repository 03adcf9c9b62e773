// Guesses at the next token, and how often each kind of guess has come true for this sequence.
#pragma once
#include "speculate/ngram/lookup.cuh"
#include "speculate/ngram/table.cuh"

// The match's; then a learned drafter's three best, or else the pair's successor and the token's two heaviest.
constexpr int kOptions = 4;

struct Guess {
  int token = -1;
  int kind = 0;
};

// It lasts from launch to launch, and only the first block touches it. monokernel/backends/cuda/arguments.py mirrors
// it.
struct AcceptanceStats {
  int proposed_at;                     // The text's length at the last proposal.
  int shift;                           // The place in the prediction, less the text's length, when they last agreed.
  int misses;                          // Proposals in a row at which every guess was wrong.
  int drafter_misses;                  // The same for a learned drafter's guesses, among the proposals that had any.
  int drafter_guesses[kDraftOptions];  // At the last proposal, or -1.
  Guess guesses[kOptions];
  int rates[kGuessKinds];  // Out of kCertain.
};

// A match's kind is its source, which successors agree, and its length. A successor's is how strong a rival it has,
// and its share or its trust.
DEVICE Guess guess(const Words<4>& row, const Paired& paired, const Match& match, int option) {
  const int matched = match.length ? *match.next : -1, of_pair = paired.trust ? paired.token : -1;
  bool agree = false;
  UNROLL for (u32 entry : row.at) agree |= token_of(entry) == matched && quarters(row, entry) > 0;
  const int support = paired.trust && of_pair == matched ? 2 : agree, rival = (match.length > 0) + (match.length > 2);
  if (option == 0) return {matched, (3 * match.predicted + support) * kLongestMatch + greater(match.length - 1, 0)};
  if (option == 1) return {of_pair == matched ? -1 : of_pair, kFirstPairKind + 3 * rival + paired.trust - 1};
  const u32 entry = option == 2 ? row.at[0] : row.at[1];
  if (!weight_of(entry) || token_of(entry) == matched || token_of(entry) == of_pair) return {};
  return {token_of(entry), kFirstTokenKind + 4 * greater(rival, paired.trust ? 1 : 0) + quarters(row, entry)};
}

// Where a learned drafter has spoken. Its best guess's kind is its share and how the match stands to it; if they agree,
// the match's option stands for both. A match that disagrees has kinds of its own, and so do the runners-up.
DEVICE Guess guess(const DraftChoices& choices, const Match& match, int option) {
  const int matched = match.length ? *match.next : -1;
  const u32 best = choices.at[0], own = choices.at[greater(option - 1, 0)];
  const bool agree = token_of(best) == matched, strong = match.length > 3;
  const int best_kind = kFirstDraftKind + kDraftShares * (2 * agree + strong) + weight_of(best);
  if (option == 0) {
    return {matched,
            agree ? best_kind : kFirstRivalKind + kLongestMatch * match.predicted + greater(match.length - 1, 0)};
  }
  if (token_of(own) == matched) return {};
  return {token_of(own), option == 1 ? best_kind : kFirstRunnerUpKind + static_cast<int>(weight_of(own))};
}

// The last proposal's guesses count whether or not they were drafted, so a kind that has fallen out of use can come
// back.
DEVICE void score_guesses(AcceptanceStats& stats, int token) {
  bool any = false;
  ROLLED for (const Guess& past : stats.guesses) {
    if (past.token < 0) continue;
    stats.rates[past.kind] += ((past.token == token) * kCertain - stats.rates[past.kind]) >> kLearningShift;
    any |= past.token == token;
  }
  stats.misses = any ? 0 : stats.misses + 1;
  if (kDrafter && stats.drafter_guesses[0] >= 0) {
    bool right = false;
    UNROLL for (int past : stats.drafter_guesses) right |= past == token;
    stats.drafter_misses = right ? 0 : stats.drafter_misses + 1;
  }
}

// Takes in the tokens chosen since the last proposal. It is done by the next barrier.
DEVICE void learn(const Launch& launch, const Sequence& sequence, int length) {
  NgramTable& ngrams = *launch.ngrams;
  const int* text = sequence.text;
  const int proposed_at = sequence.stats->proposed_at, first = greater(proposed_at, length - kMaxLearnt);
  if (ptx::thread() == kThreads - 65 && proposed_at < length) score_guesses(*sequence.stats, text[proposed_at]);
  // The entries must be written in turn, but can come from memory together. The last are the next root's.
  if (const int i = length - lane(); warp() == kWarps - 4 && i >= first) {
    ptx::prefetch_line(&ngrams.of_tokens[text[i - 1]]);
    ptx::prefetch_line(&Pair(text[i - 2], text[i - 1]).entry(ngrams));
  }
  if (ptx::thread() == kThreads - 33) {
    ROLLED for (int i = first; i < length; i++) Pair(text[i - 2], text[i - 1]).note(ngrams, text[i]);
  }
  if (ptx::thread() == kThreads - 1) {
    ROLLED for (int i = first; i < length; i++) note_successor(ngrams.of_tokens[text[i - 1]], text[i]);
  }
}
