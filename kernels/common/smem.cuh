// A block: its warps and its shared memory. kWarps consumer warps compute, and a producer warp brings them weights.
#pragma once
#include <common/ptx.cuh>

#include "pipeline/layout.cuh"
#include "speculate/tree.cuh"

constexpr int kThreads = kWarps * 32;  // The consumers'.
constexpr int kRingBytes = kSlots * kSlotBytes;
constexpr int kInputPitch = kInputColumns + 32;  // Between nodes' inputs. Padded against bank conflicts.

// The sampler's exchanges so far.
struct Rounds {
  u32 argmaxes = 0;
  u32 searches = 0;
};

// A layer's attention in a step of several nodes: see attention/schedule.cuh.
struct AttentionPlan {
  Words<4> schedules[kStepTokens];
  Words<2> bundles[kStepTokens];  // That each node leads.
  int first_tasks[kStepTokens];   // This block's.
  u32 busy;                       // Bit n: this block has a task of node n's bundle.
  u32 long_nodes;                 // Bit n: node n's splits take an exchange to merge.
  int max_merged_splits;
};

struct HeadScratch {
  u16 x[kHidden];
  float logits[kLogitRows];
};

struct Shared {
  char ring[kRingBytes];
  // Stages use these in turn, with a barrier between one's last read and the next one's first write.
  union {
    // A GEMV's input. A warp writes and reads only its own K-tiles, so it needs no barrier of its own.
    alignas(16) u16 x[kInputValues];
    alignas(16) char attention[kAttentionBytes];  // See AttentionScratch.
    HeadScratch head;
  };
  union {  // Two sets, so that a batch of rows costs one barrier.
    alignas(16) float partial[2][kWarps][kBatchRows];
    alignas(16) float multi_partial[2][kWarps][kStepTokens][kMultiBatchRows + 8];
  };
  alignas(16) float squares[kStepTokens][kWarps];
  float residual[(1 + kOutputSets) * kStepTokens][ResidualRows::kMaxRows];  // See layers/residual.cuh.
  AttentionPlan attention_plan;
  TokenTree tree;
  u32 matches[kWarps];
  Words<2> warp_results[2][kWarps];
  u32 choice;
  Rounds rounds;
  u64 full[kSlots];
  u64 empty[kSlots];
  u64 deadline_ns;
  volatile u32 finished;
  volatile u32 reads_cache;  // Much of the KV cache is on its way, and L2 has no room for prefetched weights too.
  int rank;
};
static_assert(sizeof(Shared) <= kSharedBytes, "the plan miscounts shared memory");

DEVICE Shared& shared() { return view<Shared>(ptx::shared_memory()); }
DEVICE int warp() { return static_cast<u32>(ptx::thread()) / 32; }
DEVICE int lane() { return static_cast<u32>(ptx::thread()) % 32; }
// What follows Shared, in a build that needs it.
template <class T, int Offset>
DEVICE T& shared_at() {
  static_assert(sizeof(Shared) <= Offset && Offset + sizeof(T) <= kSharedBytes, "the plan miscounts shared memory");
  return view<T>(static_cast<char*>(ptx::shared_memory()) + Offset);
}
// For a value that all lanes read from memory and then branch on: see ptx::uniform_warp.
DEVICE int broadcast(int value) { return ptx::from_lane(value, 0); }
DEVICE void sync_consumers() { ptx::sync_first<kThreads>(); }

DEVICE int lowest_bit(u32 bits) { return ptx::count_bits(~bits & (bits - 1)); }

DEVICE float warp_sum(float x) {
  UNROLL for (int mask = 16; mask; mask /= 2) x += ptx::shuffle_xor(x, mask);
  return x;
}

// Adds in pairs, which is shorter than a chain and as repeatable.
template <int N>
DEVICE float tree_sum(const float* values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    return tree_sum<N / 2>(values) + tree_sum<N - N / 2>(values + N / 2);
  }
}
