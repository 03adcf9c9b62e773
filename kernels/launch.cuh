// What the host passes to one launch. monokernel/cuda/arguments.py mirrors it, field for field.
#pragma once
#include "words.cuh"

struct Mail;
struct LayerVectors;

struct Launch {
  const char* streams;          // The packed matrices: see layout.cuh.
  const LayerVectors* vectors;  // [layer]
  const u16* final_norm;        // [hidden]
  const u16* embedding;         // [vocab][hidden]
  const float* rope;            // [position][pair][cos, sin]
  const int* windows;           // [layer]; 0 attends to everything.
  u16* cache;                   // [layer][keys, values][head][position][channel]
  Mail* mail;                   // Zeroed before each launch.
  const int* inputs;            // The tokens of the first `given` steps. Later steps take the one just chosen.
  u32* seen;                    // [vocab]: kInPrompt, plus the times generated. Null without penalties.
  float* logits;                // [step][vocab], or null.
  Words<4>* trace;              // [block][stage] of the last step, in a traced build.
  u64* records;                 // Host memory, [step]: nanoseconds << kTokenBits | token + 1.
  u64* stop;                    // Host memory: the host sets it to end the launch.
  u64* fault;                   // Host memory: the kernel sets it before it traps.
  u64 seed;
  u64 budget_ns;  // The launch ends with the first token after this long.
  int context;
  int position;  // Of the first step's token.
  int steps;
  int given;
  int vocab;  // Ids from here up are never chosen.
  int top_k;
  float temperature;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int eos[kMostEos];  // Unused entries are -1.
};
