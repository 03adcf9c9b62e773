// Brings a product's input into Shared::x. Warp w multiplies steps w, w + kWarps, ..., and fetches just those.
#pragma once
#include "../mail.cuh"

// How a warp's lanes cover its steps of a matrix's input, `Width` columns a lane at a time.
template <class M, int Width>
struct Cover {
  static constexpr int kLanesPerStep = M::kStepColumns / Width;
  static constexpr int kStepsPerLoad = 32 / kLanesPerStep;
  static constexpr int kLoads = ceil_div(M::kSteps, kWarps* kStepsPerLoad);

  static DEVICE int column(int load) {
    const int step = (load * kStepsPerLoad + lane() / kLanesPerStep) * kWarps + warp();
    return step * M::kStepColumns + lane() % kLanesPerStep * Width;
  }
  static DEVICE bool has(int load) { return load + 1 < kLoads || column(load) < M::kColumns; }
};

// What a gather returns. `settle` finishes its work, where the product can overlap that with its own, and gives
// the factor that this warp's sums still need.
struct Plain {
  DEVICE float settle() const { return 1; }
};
struct Normed {
  float squares;  // This lane's; in a narrow format, the warp's.

  // A narrow format would overflow or underflow on a bare residual, so each warp scales its own steps.
  DEVICE float scale() const {
    return Half::kNarrowRange ? 16 * ptx::rsqrt(squares + 1e-20f) : 1;
  }
  DEVICE float settle() const {
    shared().squares[warp()] = Half::kNarrowRange ? squares : warp_sum(squares);
    return Half::kNarrowRange ? ptx::divide(1, scale()) : 1;
  }
};

// The residual times a norm's weights: from `mailbox` or, if not `posted`, from the current token's embedding.
// Dividing by the root mean square commutes with the product, so that waits for the sums: see inverse_rms.
template <class M>
DEVICE Normed gather_normed(State& state, const u32* mailbox, u32 tag, const u16* norm, bool posted = true) {
  using Mine = Cover<M, 4>;
  Words<2> weights[Mine::kLoads] = {};
  UNROLL for (int i = 0; i < Mine::kLoads; i++) {
    if (Mine::has(i)) weights[i] = ptx::load_early<2>(norm + Mine::column(i));
  }
  float values[Mine::kLoads][4];
  if (posted) {
    await_announcements(state);
    Letter<4> letters[Mine::kLoads];
    UNROLL for (int i = 0; i < Mine::kLoads; i++) letters[i].expect(mailbox + Mine::column(i), tag, Mine::has(i));
    receive(state, tag, letters);
    UNROLL for (int i = 0; i < Mine::kLoads; i++) {
      UNROLL for (int j = 0; j < 4; j++) values[i][j] = letters[i].value(j);
    }
  } else {
    const u16* row = state.launch.embedding + static_cast<u64>(state.token) * kHidden;
    UNROLL for (int i = 0; i < Mine::kLoads; i++) {
      const Words<2> pairs = Mine::has(i) ? view<Words<2>>(row + Mine::column(i)) : Words<2>{};
      UNROLL for (int j = 0; j < 4; j++) values[i][j] = half_at(pairs, j);
    }
  }

  float squares = 0;
  UNROLL for (auto& four : values) {
    UNROLL for (float value : four) squares += value * value;
  }
  const Normed normed = {Half::kNarrowRange ? warp_sum(squares) : squares};
  UNROLL for (int i = 0; i < Mine::kLoads; i++) {
    float x[4];
    UNROLL for (int j = 0; j < 4; j++) x[j] = values[i][j] * normed.scale() * half_at(weights[i], j);
    if (Mine::has(i)) view<Words<2>>(shared().x + Mine::column(i)) = {Half::pack(x[0], x[1]), Half::pack(x[2], x[3])};
  }
  return normed;
}

// Valid in the product's epilogue.
DEVICE float inverse_rms() { return ptx::rsqrt(tree_sum<kWarps>(shared().squares) * (1.0f / kTrueHidden) + kRmsEps); }

DEVICE Plain gather_activations(State& state) {
  using Mine = Cover<Down, 8>;
  await_announcements(state);
  Letter<4> letters[Mine::kLoads];
  UNROLL for (int i = 0; i < Mine::kLoads; i++) {
    letters[i].expect(inbox(state).activations + Mine::column(i) / 2, state.tag, Mine::has(i));
  }
  receive(state, state.tag, letters);
  UNROLL for (int i = 0; i < Mine::kLoads; i++) {
    const Letter<4>& got = letters[i];
    if (Mine::has(i)) {
      view<Words<4>>(shared().x + Mine::column(i)) = {got.word(0), got.word(1), got.word(2), got.word(3)};
    }
  }
  return {};
}
