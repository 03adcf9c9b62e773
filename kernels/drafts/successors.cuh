// What has followed each token in the model's answers: four entries, each a weight above a token, heaviest first.
// monokernel/drafting.py is the twin of this folder.
#pragma once
#include "../words.cuh"

DEVICE u32 weight_of(u32 entry) { return entry >> kTokenBits; }
DEVICE int token_of(u32 entry) { return entry & ((1u << kTokenBits) - 1); }

// Older sightings fade, which also keeps a weight within its eight bits. A newcomer replaces the lightest entry.
DEVICE void note_successor(Words<4>& stored, int token) {
  Words<4> row = stored;
  bool found = false;
  UNROLL for (int i = 0; i < 4; i++) {
    const bool same = token_of(row.at[i]) == token, here = !found && (same || i == 3);
    const u32 faded = here && !same ? 0 : weight_of(row.at[i]) * kFade / 16;
    row.at[i] = here ? (faded + kSighting) << kTokenBits | token : faded << kTokenBits | token_of(row.at[i]);
    found |= here;
  }
  UNROLL for (int i = 3; i > 0; i--) {
    const u32 heavier = greater(row.at[i], row.at[i - 1]);
    row.at[i] = lesser(row.at[i], row.at[i - 1]);
    row.at[i - 1] = heavier;
  }
  stored = row;
}

// An entry's share of its row, in quarters. Half a sighting of doubt keeps a lone one from being certain.
DEVICE int quarters(const Words<4>& row, u32 entry) {
  u32 total = kSighting / 2;
  UNROLL for (u32 each : row.at) total += weight_of(each);
  const u32 share = 4 * weight_of(entry);
  return (share >= total) + (share >= 2 * total) + (share >= 3 * total);
}
