// What a gated delta net keeps: a matrix for each value head, and the convolution's last inputs. Neither can be cut
// back as a KV cache can, so only a step's roots change them. Drafts leave a log, which delta_net/commit.cuh applies
// once they are accepted. A block touches only its own heads and rows of all this, so none of it needs a fence.
#pragma once
#include "comm/mailbox.cuh"

template <class A>
using KeptMatrix = float[A::kKeyDim][A::kValueDim];
template <class A>
using ConvHistory = float[A::kConvWidth - 1][A::kConvDim];  // Oldest first.

// One sequence's, at the front of its cache.
template <class A>
struct RecurrentState {
  KeptMatrix<A> matrices[A::kCount][A::kHeads];
  ConvHistory<A> histories[A::kCount];
};

template <class A>
DEVICE KeptMatrix<A>& kept_matrix(const State& state, int sequence, int layer, int head) {
  static_assert(sizeof(RecurrentState<A>) == 4ull * kStateValues, "a model has one kind of delta net");
  return view<RecurrentState<A>>(state.launch.sequences[sequence].cache).matrices[layers_before<A>(layer)][head];
}
template <class A>
DEVICE ConvHistory<A>& kept_history(const State& state, int sequence, int layer) {
  return view<RecurrentState<A>>(state.launch.sequences[sequence].cache).histories[layers_before<A>(layer)];
}

// What a token does to a head's matrix: it becomes decay * matrix + key x write.
template <class A>
struct alignas(16) Update {
  float key[A::kKeyDim];
  float write[A::kValueDim];
  float decay;
};

// One layer's, by node.
template <class A>
struct DraftLog {
  Update<A> updates[A::kHeads][kStepTokens];
  float inputs[kStepTokens][A::kConvDim];
};

template <class A>
DEVICE DraftLog<A>& draft_log(const State& state, int layer) {
  static_assert(kStepTokens == 1 || A::kCount * sizeof(DraftLog<A>) <= kDraftLogBytes, "the plan miscounts the log");
  return (&view<DraftLog<A>>(state.launch.draft_log))[layers_before<A>(layer)];
}

// Calls run(sequence, head) for this block's tasks. Each layer begins its deal where the one before would have ended.
template <class A, int Tokens, class Run>
DEVICE void for_own_heads(const State& state, int layer, Run run) {
  const int tasks = (Tokens == 1 ? 1 : state.launch.count) * A::kHeads;
  const int first =
      kBlocks - 1 - static_cast<u32>(layers_before<A>(layer) * tasks + kBlocks - 1 - ptx::block()) % kBlocks;
  ROLLED for (u32 task = first; task < tasks; task += kBlocks) run(task / A::kHeads, task % A::kHeads);
}

// A head's matrix, in registers. A warp has 16 columns; lane (g, t) has four of them, in rows 4g to 4g + 3
// of every 32. Spare warps repeat others' columns. With `BlockWarps`, each block has only so many warps' share.
template <class A, int BlockWarps = 0>
struct StateMatrix {
  static constexpr int kRuns = A::kKeyDim / 32;
  static_assert(A::kKeyDim % 32 == 0 && kRuns <= 4 && A::kValueDim % 16 == 0 && A::kValueDim <= 16 * kWarps,
                "see the plan");
  Floats<4> rows[kRuns][4];

  static DEVICE bool owned() { return warp() * 16 < A::kValueDim; }
  static DEVICE int column() { return (BlockWarps * ptx::block() + warp()) * 16 % A::kValueDim + lane() % 4 * 4; }
  static DEVICE int row(int run) { return run * 32 + lane() / 4 * 4; }

  static DEVICE void prefetch(const KeptMatrix<A>& from) {
    ROLLED for (int i = ptx::thread() * 32; i < A::kKeyDim * A::kValueDim; i += kThreads * 32)
        ptx::prefetch_line(from[0] + i);
  }
  DEVICE void load(const KeptMatrix<A>& from) {
    UNROLL for (int i = 0; i < 4 * kRuns; i++) {
      const Words<4> words = ptx::load_relaxed<4>(from[row(i / 4) + i % 4] + column());
      UNROLL for (int j = 0; j < 4; j++) rows[i / 4][i % 4].at[j] = ptx::from_bits(words.at[j]);
    }
  }
  DEVICE void store(KeptMatrix<A>& to) const {
    UNROLL for (int i = 0; i < 4 * kRuns; i++) {
      if (owned()) view<Floats<4>>(to[row(i / 4) + i % 4] + column()) = rows[i / 4][i % 4];
    }
  }

  // vector x matrix, in this lane's columns.
  DEVICE Floats<4> read(const float* vector) const {
    Floats<4> sums = {};
    UNROLL for (int run = 0; run < kRuns; run++) {
      const auto own = view<Floats<4>>(vector + row(run));
      UNROLL for (int i = 0; i < 16; i++) sums.at[i % 4] =
          fmaf(own.at[i / 4], rows[run][i / 4].at[i % 4], sums.at[i % 4]);
    }
    UNROLL for (int mask = 4; mask < 32; mask *= 2) {
      UNROLL for (float& sum : sums.at) sum += ptx::shuffle_xor(sum, mask);
    }
    return sums;
  }
  DEVICE void apply(const float* key, const Floats<4>& write, float decay) {
    UNROLL for (int run = 0; run < kRuns; run++) {
      const auto own = view<Floats<4>>(key + row(run));
      UNROLL for (int i = 0; i < 16; i++) {
        float& value = rows[run][i / 4].at[i % 4];
        value = fmaf(own.at[i / 4], write.at[i % 4], decay * value);
      }
    }
  }
  // The delta rule: what the key recalls is moved towards the value. Returns the write.
  DEVICE Floats<4> step(const float* key, Floats<4> value, float strength, float decay) {
    const Floats<4> recalled = read(key);
    UNROLL for (int i = 0; i < 4; i++) value.at[i] = strength * fmaf(-decay, recalled.at[i], value.at[i]);
    apply(key, value, decay);
    return value;
  }
  DEVICE void apply(const Update<A>& update) {
    apply(update.key, view<Floats<4>>(update.write + column()), update.decay);
  }
};
