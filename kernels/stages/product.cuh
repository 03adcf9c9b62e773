// The block's rows of a matrix times the nodes' inputs: when the weights are taken from the ring.
#pragma once
#include "sums.cuh"

// A small matrix moves to registers while its input is still on the way, which shortens the critical path and
// frees its slots for the feeder.
template <class M, int Width>
struct Resident {
  using Mine = Share<M, M::kSteps>;
  static constexpr int kTiles = ceil_div(M::kMostRows, kTileRows);
  static constexpr int kRegisters = kTiles * Mine::kCount * Operands<M>::kRegisters;
  static constexpr bool kFits = kRegisters <= (Width == 1 ? kResidentRegisters : kWideResidentRegisters) &&
                                kTiles * kTileRows <= kRowsPerBatch<Width> && !kWindowed<M, Width> &&
                                M::bytes_of(M::kMostRows) <= RingReader::kReach;

  template <class Gather, class Emit>
  static DEVICE void project(State& state, Gather gather, Emit emit, int origin) {
    const int rows = M::rows(ptx::block()), nodes = node_count<Width>(state);
    Operands<M> operands[kTiles][Mine::kCount];
    state.ring.await(state.launch, state.trace, M::bytes_of(rows));
    UNROLL for (int tile = 0; tile < kTiles; tile++) {
      const int height = greater(0, lesser(kTileRows, rows - tile * kTileRows));
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        const u32 offset = M::bytes_of(tile * kTileRows) + Mine::step(state, i) * M::Format::step_bytes(height);
        operands[tile][i].load(state, offset, height);
      }
    }
    state.ring.release(M::bytes_of(rows), state.lane);
    UNROLL for (auto& tile : operands) {
      UNROLL for (Operands<M>& step : tile) step.expand_now();
    }

    const auto input = gather(0);
    ptx::sync_warp();
    UNROLL for (int group = 0; group < kGroups<Width>; group++) {
      if (group > 0 && nodes <= 4) break;
      Mine mine;
      mine.template load_inputs<Width>(state, origin, group);
      TileSums<M> sums[kTiles];
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        UNROLL for (int tile = 0; tile < kTiles; tile++) sums[tile].add(i, operands[tile][i], mine.inputs[i]);
      }
      const Factors factors = input.settle();
      UNROLL for (int tile = 0; tile < kTiles; tile++) keep<Width>(state, sums[tile], tile * kTileRows, group, factors);
    }
    finish_batch<M, Width>(state, 0, rows, emit);
  }
};

// A large matrix is multiplied as it streams in, a round of steps at a time. Where the nodes' inputs don't fit in
// shared memory, each tile gathers them a window at a time.
template <class M, int Width>
struct Streamed {
  static constexpr int kWindow = kWindowSteps<M, Width>;
  static constexpr int kRound = kRoundSteps<M, Width>;
  static_assert(kWindow > 0, "a window must hold a round");
  static constexpr u32 kRoundBytes = lesser(kRound, M::kSteps) * M::Format::step_bytes(lesser(kTileRows, M::kMostRows));
  static_assert(kRoundBytes <= RingReader::kReach, "a round must fit the ring");
  using Sums = TileSums<M>[kGroups<Width>];

  // The next round's weights are awaited while this one's are on their way to registers. That also keeps ptxas from
  // putting off each load until it is needed. `left` counts the matrix's bytes that are not yet read.
  static DEVICE void await_round(State& state, u32 left) {
    state.ring.await(state.launch, state.trace, lesser(left, kRoundBytes));
  }

  template <int Steps>
  static DEVICE void round(State& state, int first, int height, u32& left, Sums& sums) {
    using Mine = Share<M, Steps>;
    const u32 step_bytes = M::Format::step_bytes(height);
    Operands<M> operands[Mine::kCount];
    UNROLL for (int i = 0; i < Mine::kCount; i++) operands[i].load(state, Mine::step(state, i) * step_bytes, height);
    Mine mine;
    mine.template load_inputs<Width>(state, first, 0);
    state.ring.release(Steps * step_bytes, state.lane);
    await_round(state, left -= Steps * step_bytes);
    // Two copies, so that each step's operands are used up as they are expanded.
    if (kGroups<Width> > 1 && node_count<Width>(state) > 4) {
      Mine more;
      more.template load_inputs<Width>(state, first, 1);
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        operands[i].expand();
        sums[0].add(i, operands[i], mine.inputs[i]);
        sums[kGroups<Width> - 1].add(i, operands[i], more.inputs[i]);
      }
    } else {
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        operands[i].expand();
        sums[0].add(i, operands[i], mine.inputs[i]);
      }
    }
  }

  template <class Gather>
  static DEVICE void tile(State& state, Gather gather, int origin, int height, u32& left, Sums& sums) {
    constexpr int kRest = M::kSteps % kRound;
    const auto within_window = [&](u32 step) {
      if (kWindowed<M, Width> && step % kWindow == 0) {
        gather(step);
        ptx::sync_warp();
      }
      return origin + (kWindowed<M, Width> ? step % kWindow : step);
    };
    ROLLED for (int step = 0; step < M::kSteps - kRest; step += kRound) {
      round<kRound>(state, within_window(step), height, left, sums);
    }
    if constexpr (kRest > 0) round<kRest>(state, within_window(M::kSteps - kRest), height, left, sums);
  }

  template <class Gather, class Emit>
  static DEVICE void project(State& state, Gather gather, Emit emit, int origin) {
    const int rows = M::rows(ptx::block());
    u32 left = M::bytes_of(rows);
    const Factors factors = kWindowed<M, Width> ? Plain{}.settle() : gather(0).settle();
    ptx::sync_warp();
    await_round(state, left);
    ROLLED for (int first = 0; first < rows; first += kRowsPerBatch<Width>) {
      const int batch = lesser(kRowsPerBatch<Width>, rows - first);
      ROLLED for (int top = 0; top < batch; top += kTileRows) {
        Sums sums;
        tile(state, gather, origin, lesser(kTileRows, batch - top), left, sums);
        UNROLL for (int group = 0; group < kGroups<Width>; group++) {
          keep<Width>(state, sums[group], top, group, factors);
        }
      }
      finish_batch<M, Width>(state, first, batch, emit);
    }
  }
};

// `gather(step)` fills this warp's share of Shared::x, for the window from that step; see gather.cuh for its result.
// The input begins `origin` steps into Shared::x.
template <class M, int Width, class Gather, class Emit>
DEVICE void project(State& state, Gather gather, Emit emit, int origin = 0) {
  state.lane = lane();
  if constexpr (Resident<M, Width>::kFits) {
    Resident<M, Width>::project(state, gather, emit, origin);
  } else {
    Streamed<M, Width>::project(state, gather, emit, origin);
  }
}
