// What each computing thread carries through a launch. All threads of all blocks agree on the tags and rounds.
#pragma once
#include "ring.cuh"

struct State {
  const Launch& launch;
  const int warp;  // Branch on this rather than on warp(): see ptx::uniform_warp.
  int token;
  int position;
  RingReader ring;
  Trace trace;
  u32 tag = 0;          // Of the mailboxes that every layer uses.
  u32 split_tags = 0;   // Bit n: of the mailbox for n narrow splits. Bit 0: of the wide one.
  u32 votes = 0;        // Rounds so far.
  u32 surveys = 0;      // Likewise.
  u32 partial_set = 0;  // Which of Shared::partial the next batch takes.
  u32 announcements = 0;
};
