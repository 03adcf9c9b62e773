// A tile's rows times the nodes' inputs, on tensor cores. Warps split the columns, and their sums meet in shared
// memory in a fixed order.
//
// One instruction multiplies eight rows by a part's 32 columns, for a group of four nodes. The first operand's upper
// half holds some columns of those rows and its lower half the others; columns 2n and 2n + 1 of the second operand
// hold node n's matching inputs. So lane (g, t) finds row g's sum for node t in two of its four results.
#pragma once
#include "gather.cuh"

template <int Width>
constexpr int kGroups = ceil_div(Width, 4);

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

  // Nodes that the step lacks read as other data; their sums are dropped.
  template <int Width>
  DEVICE void load_inputs(const State& state, int first, int group) {
    const u16* mine = input_of<Width>(4 * group + lane() / 8) + (first + state.warp) * M::kStepColumns +
                      lane() % 4 * 8 + lane() / 4 % 2 * 4;
    UNROLL for (int i = 0; i < kCount; i++) {
      UNROLL for (int part = 0; part < M::kParts; part++) {
        const u16* from = mine + i * kWarps * M::kStepColumns + part * kPartColumns;
        inputs[i][part] = has(state, i) ? view<Words<2>>(from) : Words<2>{};
      }
    }
  }
};

// The rows of a batch, whose sums are finished together, and where warp w leaves them for a node.
template <int Width>
constexpr int kRowsPerBatch = Width == 1 ? kBatchRows : kWideBatchRows;
template <int Width>
DEVICE float* partial_sums(const State& state, int w, int node) {
  return Width == 1 ? shared().partial[state.partial_set][w] : shared().wide_partial[state.partial_set][w][node];
}

// Of one group of nodes.
template <class M>
struct TileSums {
  Floats<4> sums[M::kHalves][2] = {};  // Two chains, to overlap the instruction's latency.
  static_assert(kRoundSteps<M> / kWarps * M::kParts % 2 == 0, "a step's chain must not depend on the rounds");

  DEVICE void add(int index, const Operands<M>& operands, const Words<2> (&inputs)[M::kParts]) {
    UNROLL for (int part = 0; part < M::kParts; part++) {
      UNROLL for (int half = 0; half < M::kHalves; half++) {
        Half::mma(sums[half][(index * M::kParts + part) % 2], operands.at[part][half], inputs[part]);
      }
    }
  }
  template <int Width>
  DEVICE void keep(const State& state, int top, int group, const Factors& factors) const {
    const auto total = [&](int i) {
      return (sums[i][0].at[0] + sums[i][0].at[3]) + (sums[i][1].at[0] + sums[i][1].at[3]);
    };
    float* to = partial_sums<Width>(state, warp(), 4 * group + lane() % 4) + top;
    if constexpr (Width == 1) {  // Four lanes hold each sum, so neighbours store one of their two rows each.
      to[M::Format::row(lane(), lane() % 2)] = (lane() % 2 ? total(M::kHalves - 1) : total(0)) * factors.at[0];
    } else {
      UNROLL for (int i = 0; i < M::kHalves; i++) to[M::Format::row(lane(), i)] = total(i) * factors.at[group];
    }
  }
};

// Calls emit(node, index within the block's rows, sums) for each run of a batch.
template <class M, int Width, class Emit>
DEVICE void finish_batch(State& state, int first, int rows, Emit emit) {
  constexpr u32 kRuns = lesser(kRowsPerBatch<Width>, M::kMostRows) / M::kRun;
  static_assert(kRowsPerBatch<Width> % kTileRows == 0 && kBatchRows <= kThreads, "a thread finishes a run");
  const int nodes = node_count<Width>();
  sync_consumers();
  ROLLED for (int turn = 0; turn < ceil_div(Width * kRuns, kThreads); turn++) {
    const u32 item = turn * kThreads + ptx::thread();
    const int node = Width == 1 ? 0 : item / kRuns, row = (item - node * kRuns) * M::kRun;
    if (node >= nodes || row >= rows) continue;
    float parts[M::kRun][kWarps];
    UNROLL for (int w = 0; w < kWarps; w++) {
      const auto run = view<Floats<M::kRun>>(partial_sums<Width>(state, w, node) + row);
      UNROLL for (int i = 0; i < M::kRun; i++) parts[i][w] = run.at[i];
    }
    float sums[M::kRun];
    UNROLL for (int i = 0; i < M::kRun; i++) sums[i] = tree_sum<kWarps>(parts[i]);
    emit(node, first + row, sums);
  }
  state.partial_set ^= 1;
}
