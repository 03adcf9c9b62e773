// What the host passes to one launch. monokernel/backends/cuda/arguments.py mirrors it, field for field.
#pragma once
#include "common/types.cuh"

struct AcceptanceStats;
struct Inbox;
struct Mailboxes;
struct NgramTable;

// One request. `text` and `prediction` each follow kLongestMatch tokens that may be read.
struct Sequence {
  u16* cache;              // As monokernel/reference/cache.py lays it out.
  int* text;               // [position]. The first block appends what is chosen.
  const int* prediction;   // [predicted]
  AcceptanceStats* stats;  // Null without speculation.
  u32* seen;               // [vocab]: kInPrompt, plus the times generated. Null without penalties.
  const float* bias;       // [vocab], added to the logits; or null.
  const u32* mask;         // A bit for each id that may be chosen at position `known`; or null.
  u16* draft_cache;        // The drafter's: [keys, values][head][position][channel]. Null unless it drafts here.
  float* taps;             // [position % kTapPositions][tap][hidden]: the hidden states that the drafter reads.
  float* logits;           // [position - first][vocab], or null.
  u64* records;            // Host memory, [position - first]: see report().
  u64 seed;
  int first;  // The launch takes the tokens at positions from here,
  int end;    // up to here at most.
  int known;  // Tokens in `text` at the start.
  int predicted;
  int tapped;  // How many positions before `first` are in `taps`, for the drafter to catch up on.
  int vocab;   // Ids from here up are never chosen.
  int top_k;
  float temperature;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int eos[kMaxEos];  // Unused entries are -1.
  int long_rope;     // Whether the text is so long that it takes LongRoPE's other table.
  int context;       // The positions that its caches have space for.
};

// How a rank reaches the others: see comm/link.cuh. Ranks may share an inbox. All are zeroed before any rank starts.
struct Link {
  Inbox* inbox;
  Inbox* inboxes[kMaxRanks];  // Every one, its own too.
  int inbox_count;
  int rank;
};

// One rank's. Only the first proposes drafts, reads the stop flag and writes records.
struct Launch {
  const char* streams;     // The packed matrices: see pipeline/layout.cuh.
  const u16* vectors;      // [layer][kVectorValues]: see layers/vectors.cuh.
  const Norm* final_norm;  // [hidden]
  const u16* embedding;    // [vocab][hidden]
  const float* rope;       // [position][pair][cos, sin], with the tables of all layers side by side.
  const int* windows;      // [layer]; 0 attends to everything.
  Mailboxes* mailboxes;    // Zeroed before each launch.
  float* node_logits;      // [node][row of the head]: too many for shared memory.
  NgramTable* ngrams;
  void* draft_log;             // See delta_net/state.cuh.
  u32* routed;                 // [layer][expert]: counts the times that each is chosen.
  Words<4>* trace;             // [block][stage] of the last step, in a traced build.
  const char* draft_streams;   // The drafter's matrices,
  const u16* draft_vectors;    // its DraftVectors and then its layer's,
  const u16* draft_embedding;  // [vocab][hidden]
  const float* draft_rope;     // as `rope`,
  const int* draft_ids;        // and the token of each row of its head.
  u64* stop;                   // Host memory: the host sets it to end the launch.
  u64* fault;                  // Host memory: the kernel sets it before it traps.
  u64 budget_ns;               // The launch ends with the first step after this long.
  int step_tokens;             // The most tokens in a step, up to kStepTokens.
  int opening_threshold;       // What drafting at all must be expected to gain, in tokens times kCertain,
  int draft_threshold;         // each draft,
  int later_threshold;         // and each that comes after a step's fourth token.
  u32 drafting;                // Bit n: the drafter runs for sequence n,
  u32 first_drafting;          // and does so before the launch's first step too,
  int draft_depth;             // at most this many times a step,
  float pass_threshold;        // while the chance that its drafts so far are right is above this.
  int count;                   // The launch ends with the step that ends any of the sequences.
  Sequence sequences[kMaxStepTokens];
  Link link;
};

// The ranks on one card. Each has a row of the grid.
struct Launches {
  Launch of_rank[kCardRanks];
};
