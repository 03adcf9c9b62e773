// Guesses at the next token, and how often each kind of guess has come true for this sequence.
#pragma once
#include "match.cuh"
#include "successors.cuh"

constexpr int kOptions = 4;  // The match's, then the three heaviest successors.
constexpr int kMatchKinds = 4 * kLongestMatch;

struct Guess {
  int token = -1;
  int kind = 0;
};

// It lasts from launch to launch, and only the first block touches it. monokernel/cuda/arguments.py mirrors it.
struct Habits {
  int looked;  // The text's length at the last look.
  int shift;   // The place in the prediction, less the text's length, when they last agreed.
  int misses;  // Looks in a row at which every guess was wrong.
  Guess guesses[kOptions];
  int rates[kMatchKinds + 12];  // Out of kCertain.
};

// A match's kind is its source, whether the successors agree, and its length. A successor's is how strong a match
// it contradicts, and its share.
DEVICE Guess guess(const Words<4>& row, const Match& match, int option) {
  const int matched = match.length ? *match.next : -1;
  bool agree = false;
  UNROLL for (u32 entry : row.at) agree |= token_of(entry) == matched && quarters(row, entry) > 0;
  if (option == 0) return {matched, (2 * match.predicted + agree) * kLongestMatch + greater(match.length - 1, 0)};
  const u32 entry = option == 1 ? row.at[0] : option == 2 ? row.at[1] : row.at[2];
  if (!weight_of(entry) || token_of(entry) == matched) return {};
  return {token_of(entry), kMatchKinds + 4 * ((match.length > 0) + (match.length > 2)) + quarters(row, entry)};
}

// The last look's guesses count whether or not they were drafted, so a kind that was given up on can come back.
DEVICE void score_guesses(Habits& habits, int token) {
  bool any = false;
  ROLLED for (const Guess& past : habits.guesses) {
    if (past.token < 0) continue;
    habits.rates[past.kind] += ((past.token == token) * kCertain - habits.rates[past.kind]) >> kLearningShift;
    any |= past.token == token;
  }
  habits.misses = any ? 0 : habits.misses + 1;
}

// Takes in the tokens chosen since the last look. It is done by the next barrier.
DEVICE void learn(const Launch& launch, const Sequence& sequence, int length) {
  const int looked = sequence.habits->looked;
  if (ptx::thread() == kThreads - 33 && looked < length) score_guesses(*sequence.habits, sequence.text[looked]);
  if (ptx::thread() != kThreads - 1) return;
  ROLLED for (int i = greater(looked, length - kMostLearnt); i < length; i++) {
    note_successor(launch.successors[sequence.text[i - 1]], sequence.text[i]);
  }
}
