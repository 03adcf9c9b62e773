// RMSNorm of a stage's output, before it joins the residual. Each block has only its own rows of that, so the sum of
// squares takes one more exchange.
#pragma once
#include "layers/residual.cuh"

// For one warp. Calls take(index within the block's rows, its place in the hidden state).
template <class Take>
DEVICE void for_own_rows(Take take) {
  UNROLL for (int first = 0; first < ResidualRows::kMaxRows; first += 32) {
    const int index = first + lane();
    if (index < ResidualRows::rows(ptx::block())) take(index, ResidualRows::first(ptx::block()) + index);
  }
}

// For one warp of every block, from each lane's sum of squares. A is any of the model's mixers.
template <class A>
DEVICE float grid_inverse_rms(State& state, int node, OutputNorm which, u32 tag, float squares) {
  constexpr int kMine = ceil_div(kBlocks, 32);
  u32* mailbox = node_buffers<A>(state, node).squares[which];
  squares = warp_sum(squares);
  if (lane() == 0) publish(mailbox + ptx::block(), ptx::bits(squares), tag);
  PendingLoad<1> pending[kMine];
  UNROLL for (int i = 0; i < kMine; i++) pending[i].expect(mailbox + i * 32 + lane(), tag, i * 32 + lane() < kBlocks);
  receive(state, pending);
  squares = 0;
  UNROLL for (const PendingLoad<1>& one : pending) squares += one.value(0);
  return ptx::rsqrt(fmaf(warp_sum(squares), 1.0f / kTrueHidden, A::kRmsEps));
}

// For one warp: adds a node's `outputs`, normalised, to `to`, and leaves them zero.
template <class A, class Weight>
DEVICE void add_normalised(State& state, int node, OutputNorm which, float* outputs, const Weight* weights, float* to) {
  const u32 tag = which < kSharedOutput ? tag_of(state.tags, node) : ffn_tag<Experts>(state, node);
  float squares = 0;
  for_own_rows([&](int index, int row) {
    ptx::prefetch_line(weights + row);
    squares = fmaf(outputs[index], outputs[index], squares);
  });
  const float scale = grid_inverse_rms<A>(state, node, which, tag, squares);
  for_own_rows([&](int index, int row) {
    to[index] = fmaf(outputs[index], scale * widen(weights[row]), to[index]);
    outputs[index] = 0;
  });
}

// Ends a stage. `first(node)` may finish its outputs. The residual is then multiplied by `factor`, and published.
template <class A, int Tokens, class Weight, class First>
DEVICE void publish_normalised(State& state, Residual mailbox, const Weight* weights, float factor, First first) {
  static_assert(kStepTokens <= kWarps, "a warp takes a node");
  sync_consumers();
  if (const int node = state.warp; node < node_count<Tokens>(state)) {
    float* residual = shared().residual[node];
    first(node);
    add_normalised<A>(state, node, mailbox == kAfterMlp ? kMlpOutput : kMixerOutput, stage_outputs(node), weights,
                      residual);
    for_own_rows([&](int index, int) { publish_residual<A>(state, node, index, residual[index] *= factor, mailbox); });
  }
}
