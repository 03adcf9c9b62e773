// The mailboxes in global memory. comm/mailbox.cuh has their protocol.
#pragma once
#include "common/state.cuh"

// Attention over one split of the positions: each head's normalised output, and the log2 of its softmax denominator.
// Every warp of every block reads the latter. One cache line would hold them all up, so each warp has a copy.
template <class A>
struct alignas(128) Split {
  u32 output[A::kHeads * A::kValueDim / 2];
  alignas(128) u32 lse[kWarps][ceil_div(A::kHeads, 32) * 32];
};

enum Residual { kAfterAttention, kAfterMlp, kDraftState, kDraftInput };
enum OutputNorm { kMixerOutput, kMlpOutput, kSharedOutput, kExpertsOutput };

template <int Residuals>
struct alignas(128) ResidualBuffers {
  u32 residual[Residuals][kHidden];  // FP32
};

template <bool Present>
struct OutputNormBuffers {};
template <>
struct alignas(128) OutputNormBuffers<true> {
  u32 squares[4][ceil_div(kBlocks, 32) * 32];  // By OutputNorm.
};

// All but the splits hold FP32.
template <class A, bool = A::kRecurrent, bool = A::kLatent>
struct alignas(128) MixerBuffers {
  alignas(128) u32 qkv[A::Qkv::kRows];
  Split<A> short_splits[A::kShortSplits * (A::kShortSplits + 1) / 2];  // One for each number of splits, by rule 1.
  Split<A> long_splits[A::kLongSplits];
};
template <class A>
struct MixerBuffers<A, false, true> : MixerBuffers<A, false, false> {
  alignas(128) u32 queries[A::kHeads * (A::kPlainDim + A::kRopeDim)];
  alignas(128) u32 absorbed[A::kHeads * A::kValueDim];
};
template <class A>
struct alignas(128) MixerBuffers<A, true, false> {
  u32 qkv[A::Qkv::kRows];
};

// For an MLP, or anything else that ends in a GEMV `Down` of 16-bit activations.
template <class F>
struct alignas(128) FfnBuffers {
  alignas(128) u32 activations[F::kActive][F::Down::kColumns / 2];  // By slot: see layers/routes.cuh.
  alignas(128) u32 scores[F::kScores];                              // The router's, in FP32.
};

// One node's. A step that lacks the node leaves them and their tags alone, as a layer does those of other kinds.
template <int Residuals, bool Normed, class OwnMixers, class OwnFfns>
struct NodeBuffers;
template <int Residuals, bool Normed, class... A, class... F>
struct NodeBuffers<Residuals, Normed, Types<A...>, Types<F...>>
    : FfnBuffers<F>..., ResidualBuffers<Residuals>, MixerBuffers<A>..., OutputNormBuffers<Normed> {};

constexpr int kTreeWords = sizeof(TokenTree) / 4;

// A drafter's NodeBuffers follow.
struct Mailboxes {
  NodeBuffers<2, kOutputNorms || kLaneMean, Mixers, WithActivations> of_node[kStepTokens];
  // The sampler's exchanges follow one another directly, so rule 2 takes two mailboxes in turn.
  alignas(128) u32 argmaxes[2][kBlocks][2];
  alignas(128) u32 searches[2][kWarps][kBlocks][2];
  alignas(128) u32 tree[kTreeWords];
  alignas(128) u32 arrivals;
  // What the sampler's exchanges between ranks brought: see comm/link.cuh.
  alignas(128) u32 relayed_argmaxes[2][kMaxRanks][2];
  alignas(128) u32 relayed_searches[2][kWarps][kMaxRanks][2];
};

template <class A>
DEVICE auto& node_buffers(const State& state, int node) {
  if constexpr (A::kDrafts) {
    using Buffers = NodeBuffers<3 + A::Model::kMtp, false, Types<A>, typename A::Model::WithActivations>;
    static_assert(sizeof(Mailboxes) + kStepTokens * sizeof(Buffers) <= kMailboxBytes, "the plan miscounts mailboxes");
    return (&view<Buffers>(state.launch.mailboxes + 1))[node];
  } else {
    static_assert(sizeof(Mailboxes) <= kMailboxBytes, "the plan miscounts mailboxes");
    return state.launch.mailboxes->of_node[node];
  }
}
template <class A>
DEVICE MixerBuffers<A>& mixer_buffers(const State& state, int node) {
  return node_buffers<A>(state, node);
}
template <class L>
DEVICE FfnBuffers<typename L::Ffn>& ffn_buffers(const State& state, int node) {
  return node_buffers<typename L::Mixer>(state, node);
}

// An FFN's stages need a mixer only to tell the target's mailboxes from a drafter's.
template <class A, class F>
struct Beside {
  using Mixer = A;
  using Ffn = F;
};
