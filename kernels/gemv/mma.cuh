// A tile's rows times the nodes' inputs, on tensor cores. Warps split the columns, and their sums meet in shared
// memory in a fixed order.
//
// One MMA multiplies eight rows by a part's 32 columns, for a quad of nodes. The first operand's upper
// half holds some columns of those rows and its lower half the others; columns 2n and 2n + 1 of the second operand
// hold node n's matching inputs. So lane (g, t) finds row g's sum for node t in two of its four results.
//
// For two quads at once, an MMA instead takes all 16 rows of a tile, half of the part's columns, and a node in each
// column of its second operand. Each result is the same dot product either way, so no bit changes.
#pragma once
#include "gemv/inputs.cuh"

// The quads of nodes that share an MMA, and the passes over the operands that a step may then need.
template <class M, int Tokens>
constexpr int kPassQuads = kOnePass && Tokens == 8 && M::kHalves == 2 ? 2 : 1;
template <class M, int Tokens>
constexpr int kPasses = kQuads<Tokens> / kPassQuads<M, Tokens>;

// A lane's share of a part's inputs: one second operand, or for two quads, one for each half of the columns.
template <int Quads>
struct alignas(8 * Quads) PartInputs {
  Words<2> at[Quads];
};

template <class M>
struct Operands {
  static constexpr int kRegisters = 4 * M::kParts * M::kHalves + M::Format::kScaleWords;
  typename M::Format packed;
  Words<4> at[M::kParts][M::kHalves];

  // The K-tiles begin at `start`.
  template <int Tokens>
  DEVICE void load(const State& state, u32 start, int k_tile, int height) {
    const u32 offset = start + k_tile * M::Format::k_tile_bytes(height);
    if constexpr (M::Format::kSideGroup > 0) {  // store_partials says which rows a lane keeps.
      packed.template load<M::kHalves, Tokens == 1>(state.ring, offset, height, state.lane, k_tile);
    } else {
      packed.template load<M::kHalves>(state.ring, offset, height, state.lane, k_tile);
    }
  }
  DEVICE void expand() {
    UNROLL for (int part = 0; part < M::kParts; part++) {
      UNROLL for (int half = 0; half < M::kHalves; half++) at[part][half] = packed.operand(half, part);
    }
  }
  // The first operand of a part's MMA number `turn`.
  template <int Quads>
  DEVICE Words<4> of_turn(int part, int turn) const {
    if constexpr (Quads == 1) {
      return at[part][turn];
    } else {
      return {at[part][0].at[turn], at[part][1].at[turn], at[part][0].at[turn + 2], at[part][1].at[turn + 2]};
    }
  }
  // Left to itself, the compiler puts this off until the operands are needed.
  DEVICE void expand_now() {
    expand();
    UNROLL for (auto& part : at) {
      UNROLL for (int i = 0; i < 4 * M::kHalves; i++) part[i / 4].at[i % 4] = ptx::opaque(part[i / 4].at[i % 4]);
    }
  }
};

// A warp's K-tiles among the next `KTiles`: the i-th is number i * kWarps + warp. Where that is one too many, the warp
// takes a real one again, and multiplies it by zero.
template <class M, int KTiles, int Tokens, int Quads = kPassQuads<M, Tokens>>
struct Share {
  static constexpr int kCount = ceil_div(KTiles, kWarps);
  using Inputs = PartInputs<Quads>;
  Inputs inputs[kCount][M::kParts];

  static DEVICE bool has(const State& state, int i) {
    return (i + 1) * kWarps <= KTiles || i * kWarps + state.warp < KTiles;
  }
  static DEVICE int k_tile(const State& state, int i) { return has(state, i) ? i * kWarps + state.warp : 0; }

  // Nodes that the step lacks read as other data; their sums are dropped.
  DEVICE void load_inputs(const State& state, int first, int pass) {
    constexpr bool kBoth = Quads == 2;
    const int odd = state.lane / 4 % 2;  // Column 2n + 1 has node n's other inputs, or else node n + 4's.
    const u16* k_tile = input_of<Tokens>(4 * (kBoth ? odd : pass) + state.lane / 8) + (first + state.warp) * M::kTileK;
    if constexpr (M::Format::kSideGroup > 0) {
      load_by_side(state, k_tile + M::Format::column(state.lane, 0, kBoth ? 0 : odd));
    } else {
      const u16* mine = k_tile + state.lane % 4 * 8 + (kBoth ? 0 : odd * 4);
      UNROLL for (int i = 0; i < kCount; i++) {
        UNROLL for (int part = 0; part < M::kParts; part++) {
          const u16* from = mine + i * kWarps * M::kTileK + part * kPartColumns;
          inputs[i][part] = has(state, i) ? view<Inputs>(from) : Inputs{};
        }
      }
    }
  }

 private:
  // In groups of 32, a side's columns of both parts are neighbours.
  DEVICE void load_by_side(const State& state, const u16* mine) {
    constexpr int kTogether = M::Format::kPartsPerScale;
    using Run = Words<2 * kTogether>;
    UNROLL for (int i = 0; i < kCount; i++) {
      UNROLL for (int load = 0; load < Quads * M::kParts / kTogether; load++) {
        const int side = load % Quads, part = load / Quads;
        const Run run =
            has(state, i) ? view<Run>(mine + i * kWarps * M::kTileK + M::Format::column(0, part, side)) : Run{};
        UNROLL for (int j = 0; j < 2 * kTogether; j++) inputs[i][part + j / 2].at[side].at[j % 2] = run.at[j];
      }
    }
  }
};

// The rows of a batch, whose sums are finished together, and where warp w leaves them for a node.
template <int Tokens>
constexpr int kRowsPerBatch = Tokens == 1 ? kBatchRows : kMultiBatchRows;
template <int Tokens>
DEVICE float* partial_sums(const State& state, int w, int node) {
  return Tokens == 1 ? shared().partial[state.partial_set][w] : shared().multi_partial[state.partial_set][w][node];
}

// The sum over one half of a part's columns, `side`, for one of a lane's rows and nodes, among the MMAs' results.
template <int Quads, int Turns>
DEVICE float result_of(const Floats<4> (&of_turn)[Turns], int half, int quad, int side) {
  return Quads == 1 ? of_turn[half].at[3 * side] : of_turn[side % Turns].at[2 * half + quad];
}

// A lane's rows, for one pass's nodes, over the K-tiles so far.
template <class M, int Quads, bool Scaled = M::Format::kScaled, bool BySide = (M::Format::kSideGroup > 0)>
struct Accumulators {
  Floats<4> sums[2][M::kHalves] = {};  // Two chains, to overlap the instruction's latency.
  static_assert(kDepth % 2 == 0, "a K-tile's chain must not depend on the rounds");

  DEVICE void add(int index, const Operands<M>& operands, const PartInputs<Quads> (&inputs)[M::kParts]) {
    UNROLL for (int part = 0; part < M::kParts; part++) {
      UNROLL for (int turn = 0; turn < M::kHalves; turn++) {
        Half::mma(sums[(index * M::kParts + part) % 2][turn], operands.template of_turn<Quads>(part, turn),
                  inputs[part].at[turn % Quads]);
      }
    }
  }
  DEVICE float total(int half, int quad) const {
    const auto of_chain = [&](int chain) {
      return result_of<Quads>(sums[chain], half, quad, 0) + result_of<Quads>(sums[chain], half, quad, 1);
    };
    return of_chain(0) + of_chain(1);
  }
};

// See formats/grouped.cuh. A zero point is taken off once, times the sum of the inputs.
template <class M, int MostQuads>
struct Accumulators<M, MostQuads, true, false> {
  using Format = typename M::Format;
  float sums[MostQuads][2] = {};

  template <int Quads>
  DEVICE void add(int, const Operands<M>& operands, const PartInputs<Quads> (&inputs)[M::kParts]) {
    UNROLL for (int first = 0; first < M::kParts; first += Format::kPartsPerScale) {
      Floats<4> dots[2] = {}, bare[Quads] = {};
      UNROLL for (int part = first; part < first + Format::kPartsPerScale; part++) {
        if constexpr (Format::kHasZeros) {
          constexpr u32 kUnits = Format::kUnits;
          UNROLL for (int i = 0; i < Quads; i++) {
            Half::mma(bare[i], {kUnits, kUnits, kUnits, kUnits}, inputs[part].at[i]);
          }
        }
        UNROLL for (int turn = 0; turn < 2; turn++) {
          Half::mma(dots[turn], operands.template of_turn<Quads>(part, turn), inputs[part].at[turn % Quads]);
        }
      }
      UNROLL for (int i = 0; i < 2 * Quads; i++) {
        const int quad = i / 2, half = i % 2;
        float dot =
            fmaf(result_of<Quads>(dots, half, quad, 1), Format::kLowerWorth, result_of<Quads>(dots, half, quad, 0));
        if constexpr (Format::kHasZeros) {
          const float of_inputs = result_of<Quads>(bare, 0, quad, 0) + result_of<Quads>(bare, 0, quad, 1);
          dot = fmaf(operands.packed.minus_zero(half), of_inputs, dot);
        }
        sums[quad][half] = fmaf(operands.packed.scale(half, first), dot, sums[quad][half]);
      }
    }
  }
  DEVICE float total(int half, int quad) const { return sums[quad][half]; }
};

// See formats/blocks.cuh. One more MMA adds up each group's inputs. Where all groups have one zero point, it takes that
// off too, and the others carry on from its result.
template <class M, int MostQuads>
struct Accumulators<M, MostQuads, true, true> {
  using Format = typename M::Format;
  using Scales = typename Format::Scales;
  float sums[MostQuads][2] = {};

  template <int Quads>
  DEVICE void add(int, const Operands<M>& operands, const PartInputs<Quads> (&inputs)[M::kParts]) {
    const Scales& scales = operands.packed.scales;
    float scaled[Quads][2], offsets[Quads][2];  // Before the block's scale and offset.
    UNROLL for (int first = 0; first < M::kParts; first += Format::kPartsPerScale) {
      Floats<4> dots[2] = {}, bare[Quads] = {};
      if constexpr (Scales::kHasOffsets || Scales::kZero > 0) {
        UNROLL for (int i = 0; i < Quads * Format::kPartsPerScale; i++) {
          const u32 upper = constant(i % Quads), lower = constant(Quads == 1 ? 1 : i % Quads);
          Half::mma(bare[i % Quads], {upper, lower, upper, lower}, inputs[first + i / Quads].at[i % Quads]);
        }
      }
      UNROLL for (int turn = 0; turn < 2; turn++) {
        if (Scales::kZero > 0) dots[turn] = bare[turn % Quads];
      }
      UNROLL for (int i = 0; i < 2 * Format::kPartsPerScale; i++) {
        const int part = first + i / 2, turn = i % 2;
        Half::mma(dots[turn], operands.template of_turn<Quads>(part, turn), inputs[part].at[turn % Quads]);
      }
      UNROLL for (int i = 0; i < 4 * Quads; i++) {
        const int quad = i / 4, half = i / 2 % 2, side = i % 2, group = Format::group(first, side);
        const float scale = scales.scale(half, group, side ? 1.0f / (1 << Format::Codes::kOddShift) : 1);
        add_to(sums[quad][half], scaled[quad][half], group, scale, result_of<Quads>(dots, half, quad, side));
        if constexpr (Scales::kHasOffsets) {
          const float of_inputs = result_of<Quads>(bare, 0, quad, side);
          add_to(sums[quad][half], offsets[quad][half], group, scales.offset(half, group), of_inputs);
        }
      }
    }
    if constexpr (Scales::kTwoLevels) {
      UNROLL for (int i = 0; i < 2 * Quads; i++) {
        float& sum = sums[i / 2][i % 2];
        sum = fmaf(scales.block_scale(i % 2), scaled[i / 2][i % 2], sum);
        if (Scales::kHasOffsets) sum = fmaf(scales.block_offset(i % 2), offsets[i / 2][i % 2], sum);
      }
    }
  }
  DEVICE float total(int half, int quad) const { return sums[quad][half]; }

 private:
  // A pair of ones, or of minus the zero point, as a side's operand has its codes.
  static DEVICE constexpr u32 constant(int side) {
    return (Scales::kZero > 0 ? 0x8000 | Scales::kZero << side * Format::Codes::kOddShift : 1) * 0x10001u;
  }
  static DEVICE void add_to(float& sum, float& of_block, int group, float a, float b) {
    if constexpr (Scales::kTwoLevels) {
      of_block = group ? fmaf(a, b, of_block) : a * b;
    } else {
      sum = fmaf(a, b, sum);
    }
  }
};

// Leaves a tile's sums for finish_batch. Its first row is `top` within the batch.
template <int Tokens, class M, int Quads>
DEVICE void store_partials(const State& state, const Accumulators<M, Quads>& sums, int top, int pass,
                           const Factors& factors) {
  constexpr float kUnit = two_to(M::Format::kUnitExponent - M::kInputExponent);
  UNROLL for (int quad = 0; quad < Quads; quad++) {
    const float factor = factors.at[pass + quad] * kUnit;
    float* to = partial_sums<Tokens>(state, state.warp, 4 * (pass + quad) + state.lane % 4) + top;
    if constexpr (Tokens == 1) {  // Four lanes hold each sum, so neighbours store one of their two rows each.
      const int half = state.lane % 2;
      to[M::Format::row(state.lane, half)] = (half ? sums.total(M::kHalves - 1, 0) : sums.total(0, 0)) * factor;
    } else {
      UNROLL for (int i = 0; i < M::kHalves; i++) to[M::Format::row(state.lane, i)] = sums.total(i, quad) * factor;
    }
  }
}

// Calls epilogue(node, index within the block's rows, sums) for each run of a batch.
template <class M, int Tokens, class Epilogue>
DEVICE void finish_batch(State& state, int first, int rows, Epilogue epilogue) {
  constexpr u32 kRuns = lesser(kRowsPerBatch<Tokens>, M::kMaxRows) / M::kRun;
  static_assert(kRowsPerBatch<Tokens> % kTileRows == 0 && kBatchRows <= kThreads, "a thread finishes a run");
  const int nodes = node_count<Tokens>(state);
  sync_consumers();
  ROLLED for (int turn = 0; turn < ceil_div(Tokens * kRuns, kThreads); turn++) {
    const u32 item = turn * kThreads + ptx::thread();
    const int node = Tokens == 1 ? 0 : item / kRuns, row = (item - node * kRuns) * M::kRun;
    if (node >= nodes || row >= rows) continue;
    float parts[M::kRun][kWarps];
    UNROLL for (int w = 0; w < kWarps; w++) {
      const auto run = view<Floats<M::kRun>>(partial_sums<Tokens>(state, w, node) + row);
      UNROLL for (int i = 0; i < M::kRun; i++) parts[i][w] = run.at[i];
    }
    float sums[M::kRun];
    UNROLL for (int i = 0; i < M::kRun; i++) sums[i] = tree_sum<kWarps>(parts[i]);
    epilogue(node, first + row, sums);
  }
  state.partial_set ^= 1;
}
