// The block's rows of a matrix times a vector, on tensor cores. Warps split the columns, and their sums meet in
// shared memory in a fixed order.
//
// One instruction multiplies eight rows by a part's 32 columns. The first operand's upper half holds some columns
// of those rows and its lower half the others; even and odd columns of the second operand hold the matching
// inputs. So lane (g, t) finds row g's sum in two of its four results.
#pragma once
#include "../state.cuh"

template <class M>
struct Operands {
  Words<4> at[M::kParts][M::kHalves];

  DEVICE void load(const RingReader& ring, u32 offset, int height) {
    typename M::Format packed;
    packed.template load<M::kHalves>(ring, offset, height, lane());
    UNROLL for (int part = 0; part < M::kParts; part++) {
      UNROLL for (int half = 0; half < M::kHalves; half++) at[part][half] = packed.operand(half, part);
    }
  }
};

// A warp's steps among the next `Steps`: the i-th is step i * kWarps + warp. Where that is one too many, the warp
// takes a real step again, and multiplies it by zero.
template <class M, int Steps>
struct Share {
  static constexpr int kCount = ceil_div(Steps, kWarps);
  Words<2> inputs[kCount][M::kParts];

  static DEVICE bool has(const State& state, int i) {
    return (i + 1) * kWarps <= Steps || i * kWarps + state.warp < Steps;
  }
  static DEVICE int step(const State& state, int i) { return has(state, i) ? i * kWarps + state.warp : 0; }

  DEVICE void load_inputs(const State& state, int first) {
    const u16* mine = shared().x + (first + state.warp) * M::kStepColumns + lane() % 4 * 8 + lane() / 4 % 2 * 4;
    UNROLL for (int i = 0; i < kCount; i++) {
      UNROLL for (int part = 0; part < M::kParts; part++) {
        const u16* from = mine + i * kWarps * M::kStepColumns + part * kPartColumns;
        inputs[i][part] = has(state, i) ? view<Words<2>>(from) : Words<2>{};
      }
    }
  }
};

template <class M>
struct TileSums {
  Floats<4> sums[M::kHalves][2] = {};  // Two chains, to overlap the instruction's latency.

  DEVICE void add(int index, const Operands<M>& operands, const Words<2> (&inputs)[M::kParts]) {
    UNROLL for (int part = 0; part < M::kParts; part++) {
      UNROLL for (int half = 0; half < M::kHalves; half++) {
        Half::mma(sums[half][(index * M::kParts + part) % 2], operands.at[part][half], inputs[part]);
      }
    }
  }
  // Four lanes hold each sum, so neighbours store one of their two rows each.
  DEVICE void keep(const State& state, int top, float factor) const {
    const auto total = [&](int i) {
      return (sums[i][0].at[0] + sums[i][0].at[3]) + (sums[i][1].at[0] + sums[i][1].at[3]);
    };
    const float sum = lane() % 2 ? total(M::kHalves - 1) : total(0);
    shared().partial[state.partial_set][warp()][top + M::Format::row(lane(), lane() % 2)] = sum * factor;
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
  using Mine = Share<M, M::kSteps>;
  static constexpr int kTiles = ceil_div(M::kMostRows, kTileRows);
  static constexpr bool kFits = kTiles * Mine::kCount * sizeof(Operands<M>) / 4 <= kResidentRegisters &&
                                kTiles * kTileRows <= kBatchRows && M::bytes_of(M::kMostRows) <= RingReader::kReach;

  template <class Gather, class Emit>
  static DEVICE void project(State& state, Gather gather, Emit emit) {
    const int rows = M::rows(ptx::block());
    Operands<M> operands[kTiles][Mine::kCount];
    state.ring.await(state.launch, state.trace, M::bytes_of(rows));
    UNROLL for (int tile = 0; tile < kTiles; tile++) {
      const int height = greater(0, lesser(kTileRows, rows - tile * kTileRows));
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        const u32 offset = M::bytes_of(tile * kTileRows) + Mine::step(state, i) * M::Format::step_bytes(height);
        operands[tile][i].load(state.ring, offset, height);
      }
    }
    state.ring.release(M::bytes_of(rows));

    const auto input = gather();
    ptx::sync_warp();
    Mine mine;
    mine.load_inputs(state, 0);
    TileSums<M> sums[kTiles];
    UNROLL for (int i = 0; i < Mine::kCount; i++) {
      UNROLL for (int tile = 0; tile < kTiles; tile++) sums[tile].add(i, operands[tile][i], mine.inputs[i]);
    }
    const float factor = input.settle();
    UNROLL for (int tile = 0; tile < kTiles; tile++) sums[tile].keep(state, tile * kTileRows, factor);
    finish_batch<M>(state, 0, rows, emit);
  }
};

// A large matrix is multiplied as it streams in, kRoundSteps steps at a time.
template <class M>
struct Streamed {
  static constexpr int kRoundSteps = kWarps * (M::kParts == 1 ? kDepth : kQuantisedDepth);
  static_assert(kRoundSteps * M::Format::step_bytes(kTileRows) <= RingReader::kReach, "a round must fit the ring");

  template <int Steps>
  static DEVICE void round(State& state, int first, int height, TileSums<M>& sums) {
    using Mine = Share<M, Steps>;
    const u32 step_bytes = M::Format::step_bytes(height);
    Mine mine;
    mine.load_inputs(state, first);
    Operands<M> operands[Mine::kCount];
    state.ring.await(state.launch, state.trace, Steps * step_bytes);
    UNROLL for (int i = 0; i < Mine::kCount; i++) {
      operands[i].load(state.ring, Mine::step(state, i) * step_bytes, height);
    }
    UNROLL for (int i = 0; i < Mine::kCount; i++) sums.add(i, operands[i], mine.inputs[i]);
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
        const int height = lesser(kTileRows, batch - top);
        TileSums<M> sums;
        ROLLED for (int step = 0; step < M::kSteps - kRest; step += kRoundSteps) {
          round<kRoundSteps>(state, step, height, sums);
        }
        if constexpr (kRest > 0) round<kRest>(state, M::kSteps - kRest, height, sums);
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
