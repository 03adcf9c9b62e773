// The block's rows of a matrix times a vector, on tensor cores. Warps split the columns, and their sums meet in
// shared memory in a fixed order.
#pragma once
#include "../state.cuh"
#include "../values.cuh"

// One instruction multiplies eight rows by a step's 32 columns, straight from one 16-byte load a lane. The operand's
// upper half holds some columns of those rows and its lower half the others; even and odd columns of the second
// operand hold the matching inputs. So lane (g, t) finds row g's sum in two of its four results.
// Rows past a short tile's end hold other data, and their sums are dropped.
template <class M>
struct Step {
  static constexpr int kHalves = M::kMostRows > 8 ? 2 : 1;
  Words<4> halves[kHalves];

  DEVICE void load(const RingReader& ring, u32 offset) {
    UNROLL for (int i = 0; i < kHalves; i++) halves[i] = ring.read(offset + lane() * 16 + i * 8 * kPieceBytes);
  }
};

DEVICE Words<2> input_of(int step) {
  return view<Words<2>>(shared().x + step * kStepColumns + lane() % 4 * 8 + lane() / 4 % 2 * 4);
}

template <class M>
struct TileSums {
  Floats<4> sums[Step<M>::kHalves][2] = {};  // Two chains, to overlap the instruction's latency.

  DEVICE void add(int index, const Step<M>& step, Words<2> x) {
    UNROLL for (int i = 0; i < Step<M>::kHalves; i++) Format::mma(sums[i][index % 2], step.halves[i], x);
  }
  // The four lanes of a row hold the same sum. One stores row g, and its neighbour row g + 8.
  DEVICE void keep(const State& state, int top, float factor) const {
    const auto total = [&](int i) { return (sums[i][0].at[0] + sums[i][0].at[3]) + (sums[i][1].at[0] + sums[i][1].at[3]); };
    const float sum = lane() % 2 ? total(Step<M>::kHalves - 1) : total(0);
    shared().partial[state.partial_set][warp()][top + lane() / 4 + lane() % 2 * 8] = sum * factor;
  }
};

// Calls emit(index within the block's rows, sums) for each run of a batch.
template <class M, class Emit>
DEVICE void finish_batch(State& state, int first, int rows, Emit emit) {
  static_assert(kBatchRows % kTileRows == 0 && kBatchRows <= kThreads, "a thread finishes a run");
  sync_consumers();
  const int row = ptx::thread() * M::kRun;
  if (row < rows) {
    float parts[M::kRun][kWarps];
    UNROLL for (int w = 0; w < kWarps; w++) {
      const auto run = view<Floats<M::kRun>>(&shared().partial[state.partial_set][w][row]);
      UNROLL for (int i = 0; i < M::kRun; i++) parts[i][w] = run.at[i];
    }
    float sums[M::kRun];
    UNROLL for (int i = 0; i < M::kRun; i++) sums[i] = tree_sum<kWarps>(parts[i]);
    emit(first + row, sums);
  }
  state.partial_set ^= 1;
}

// A small matrix moves to registers while its input is still on the way, which shortens the critical path and
// frees its slots for the feeder.
template <class M>
struct Resident {
  static constexpr int kTiles = ceil_div(M::kMostRows, kTileRows);
  static constexpr int kSteps = ceil_div(M::kSteps, kWarps);
  static constexpr bool kFits = kTiles * kSteps * Step<M>::kHalves * 4 <= kResidentRegisters &&
                                kTiles * kTileRows <= kBatchRows && M::kMostRows * M::kRowBytes <= RingReader::kReach;

  template <class Gather, class Emit>
  static DEVICE void project(State& state, Gather gather, Emit emit) {
    const int rows = M::rows(ptx::block());
    Step<M> steps[kTiles][kSteps];
    state.ring.await(state.launch, state.trace, rows * M::kRowBytes);
    UNROLL for (int tile = 0; tile < kTiles; tile++) {
      const int height = greater(0, lesser(kTileRows, rows - tile * kTileRows));
      UNROLL for (int i = 0; i < kSteps; i++) {
        // A warp with one step fewer loads a real one again, and multiplies it by zero.
        const int step = (i + 1) * kWarps <= M::kSteps ? i * kWarps + state.warp : lesser(i * kWarps + state.warp, M::kSteps - 1);
        steps[tile][i].load(state.ring, tile * kTileRows * M::kRowBytes + step * height * kPieceBytes);
      }
    }
    state.ring.release(rows * M::kRowBytes);

    const auto input = gather();
    ptx::sync_warp();
    TileSums<M> sums[kTiles];
    UNROLL for (int i = 0; i < kSteps; i++) {
      const int step = i * kWarps + state.warp;
      const Words<2> x = (i + 1) * kWarps <= M::kSteps || step < M::kSteps ? input_of(step) : Words<2>{};
      UNROLL for (int tile = 0; tile < kTiles; tile++) sums[tile].add(i, steps[tile][i], x);
    }
    const float factor = input.settle();
    UNROLL for (int tile = 0; tile < kTiles; tile++) sums[tile].keep(state, tile * kTileRows, factor);
    finish_batch<M>(state, 0, rows, emit);
  }
};

// A large matrix is multiplied as it streams in, kRoundSteps steps at a time.
template <class M>
struct Streamed {
  static constexpr int kRoundSteps = kWarps * kDepth;
  static_assert(kRoundSteps * kTileRows * kPieceBytes <= RingReader::kReach, "a round must fit the ring");

  template <int Steps>
  static DEVICE void round(State& state, int first, u32 step_bytes, TileSums<M>& sums) {
    constexpr int kMine = ceil_div(Steps, kWarps);
    const auto mine = [&](int i) { return (i + 1) * kWarps <= Steps || i * kWarps + state.warp < Steps; };
    Step<M> steps[kMine];
    Words<2> x[kMine];
    UNROLL for (int i = 0; i < kMine; i++) x[i] = mine(i) ? input_of(first + i * kWarps + state.warp) : Words<2>{};
    state.ring.await(state.launch, state.trace, Steps * step_bytes);
    UNROLL for (int i = 0; i < kMine; i++) steps[i].load(state.ring, (i * kWarps + state.warp) * step_bytes);
    UNROLL for (int i = 0; i < kMine; i++) {
      if (mine(i)) sums.add(i, steps[i], x[i]);
    }
    state.ring.release(Steps * step_bytes);
  }

  template <class Gather, class Emit>
  static DEVICE void project(State& state, Gather gather, Emit emit) {
    constexpr int kRest = M::kSteps % kRoundSteps;
    const int rows = M::rows(ptx::block());
    const float factor = gather().settle();
    ptx::sync_warp();
    ROLLED for (int first = 0; first < rows; first += kBatchRows) {
      const int batch = lesser(kBatchRows, rows - first);
      ROLLED for (int top = 0; top < batch; top += kTileRows) {
        const u32 step_bytes = lesser(kTileRows, batch - top) * kPieceBytes;
        TileSums<M> sums;
        ROLLED for (int step = 0; step < M::kSteps - kRest; step += kRoundSteps) {
          round<kRoundSteps>(state, step, step_bytes, sums);
        }
        if constexpr (kRest > 0) round<kRest>(state, M::kSteps - kRest, step_bytes, sums);
        sums.keep(state, top, factor);
      }
      finish_batch<M>(state, first, batch, emit);
    }
  }
};

// `gather` fills this warp's steps of Shared::x; see gather.cuh for what it returns.
template <class M, class Gather, class Emit>
DEVICE void project(State& state, Gather gather, Emit emit) {
  if constexpr (Resident<M>::kFits) {
    Resident<M>::project(state, gather, emit);
  } else {
    Streamed<M>::project(state, gather, emit);
  }
}
