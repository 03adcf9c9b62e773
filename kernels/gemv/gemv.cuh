// The GEMV: the block's rows of a matrix times the nodes' inputs. This file says when weights leave the ring.
#pragma once
#include "gemv/mma.cuh"

// A small matrix moves to registers while its input is still on the way, which shortens the critical path and
// frees its slots for the producer.
template <class M, int Tokens>
struct Resident {
  using Mine = Share<M, M::kKTiles, Tokens>;
  static constexpr int kTiles = ceil_div(M::kMaxRows, kTileRows);
  static constexpr int kRegisters = kTiles * Mine::kCount * Operands<M>::kRegisters;
  static constexpr bool kFits = kRegisters <= (Tokens == 1 ? kResidentRegisters : kMultiResidentRegisters) &&
                                kTiles * kTileRows <= kRowsPerBatch<Tokens> && !kWindowed<M, Tokens> &&
                                M::bytes_of(M::kMaxRows) <= RingReader::kReach;

  template <class LoadInput, class Epilogue>
  static DEVICE void gemv(State& state, LoadInput load_input, Epilogue epilogue, int origin) {
    const int rows = M::rows(ptx::block()), nodes = node_count<Tokens>(state);
    Operands<M> operands[kTiles][Mine::kCount];
    state.ring.await(state.launch, state.trace, M::bytes_of(rows));
    UNROLL for (int tile = 0; tile < kTiles; tile++) {
      const int height = greater(0, lesser(kTileRows, rows - tile * kTileRows));
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        operands[tile][i].template load<Tokens>(state, M::bytes_of(tile * kTileRows), Mine::k_tile(state, i), height);
      }
    }
    state.ring.release(M::bytes_of(rows), state.lane);
    UNROLL for (auto& tile : operands) { UNROLL for (Operands<M>& k_tile : tile) k_tile.expand_now(); }

    const auto input = load_input(0);
    ptx::sync_warp();
    UNROLL for (int pass = 0; pass < kPasses<M, Tokens>; pass++) {
      if (pass > 0 && nodes <= 4) break;
      Mine mine;
      mine.load_inputs(state, origin, pass);
      Accumulators<M, kPassQuads<M, Tokens>> sums[kTiles];
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        UNROLL for (int tile = 0; tile < kTiles; tile++) sums[tile].add(i, operands[tile][i], mine.inputs[i]);
      }
      const Factors factors = input.settle();
      UNROLL for (int tile = 0; tile < kTiles; tile++) {
        store_partials<Tokens>(state, sums[tile], tile * kTileRows, pass, factors);
      }
    }
    finish_batch<M, Tokens>(state, 0, rows, epilogue);
  }
};

// A large matrix is multiplied as it streams in, a round of K-tiles at a time. Where the nodes' inputs don't fit in
// shared memory, each tile loads them a window at a time.
template <class M, int Tokens>
struct Streamed {
  static constexpr int kWindow = kWindowTiles<M, Tokens>;
  static constexpr int kRound = kRoundTiles<M, Tokens>;
  static_assert(kWindow > 0, "a window must hold a round");
  static constexpr u32 kRoundBytes =
      lesser(kRound, M::kKTiles) * M::Format::k_tile_bytes(lesser(kTileRows, M::kMaxRows));
  static_assert(kRoundBytes <= RingReader::kReach, "a round must fit the ring");
  using Sums = Accumulators<M, kPassQuads<M, Tokens>>[kPasses<M, Tokens>];

  // The next round's weights are awaited while this one's are on their way to registers. That also keeps ptxas from
  // putting off each load until it is needed. `left` counts the matrix's bytes that are not yet read.
  static DEVICE void await_round(State& state, u32 left) {
    state.ring.await(state.launch, state.trace, lesser(left, kRoundBytes));
  }

  template <int KTiles, int Quads = kPassQuads<M, Tokens>>
  static DEVICE void round(State& state, int first, int height, u32& left, Sums& sums) {
    using Mine = Share<M, KTiles, Tokens, Quads>;
    if constexpr (Quads == 2 && M::Format::kScaled) {  // With a scale for every part, an idle quad is not free.
      if (M::Format::kPartsPerScale == 1 && state.nodes <= 4) return round<KTiles, 1>(state, first, height, left, sums);
    }
    const u32 k_tile_bytes = M::Format::k_tile_bytes(height);
    Operands<M> operands[Mine::kCount];
    UNROLL for (int i = 0; i < Mine::kCount; i++) {
      operands[i].template load<Tokens>(state, 0, Mine::k_tile(state, i), height);
    }
    Mine mine;
    mine.load_inputs(state, first, 0);
    state.ring.release(KTiles * k_tile_bytes, state.lane);
    await_round(state, left -= KTiles * k_tile_bytes);
    // Two copies, so that each K-tile's operands are used up as they are expanded.
    if (kPasses<M, Tokens> > 1 && node_count<Tokens>(state) > 4) {
      Mine more;
      more.load_inputs(state, first, 1);
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        operands[i].expand();
        sums[0].add(i, operands[i], mine.inputs[i]);
        sums[kPasses<M, Tokens> - 1].add(i, operands[i], more.inputs[i]);
      }
    } else {
      UNROLL for (int i = 0; i < Mine::kCount; i++) {
        operands[i].expand();
        sums[0].add(i, operands[i], mine.inputs[i]);
      }
    }
  }

  template <class LoadInput>
  static DEVICE void tile(State& state, LoadInput load_input, int origin, int height, u32& left, Sums& sums) {
    constexpr int kRest = M::kKTiles % kRound;
    const auto within_window = [&](u32 k_tile) {
      if (kWindowed<M, Tokens> && k_tile % kWindow == 0) {
        load_input(k_tile);
        ptx::sync_warp();
      }
      return origin + (kWindowed<M, Tokens> ? k_tile % kWindow : k_tile);
    };
    ROLLED for (int k_tile = 0; k_tile < M::kKTiles - kRest; k_tile += kRound) {
      round<kRound>(state, within_window(k_tile), height, left, sums);
    }
    if constexpr (kRest > 0) round<kRest>(state, within_window(M::kKTiles - kRest), height, left, sums);
  }

  // For the block's rows from `start`, which are the next in the ring.
  template <class LoadInput, class Epilogue>
  static DEVICE void gemv(State& state, LoadInput load_input, Epilogue epilogue, int origin, int start, int rows) {
    u32 left = M::bytes_of(rows);
    const Factors factors = kWindowed<M, Tokens> ? Unscaled{}.settle() : load_input(0).settle();
    ptx::sync_warp();
    await_round(state, left);
    ROLLED for (int first = 0; first < rows; first += kRowsPerBatch<Tokens>) {
      const int batch = lesser(kRowsPerBatch<Tokens>, rows - first);
      ROLLED for (int top = 0; top < batch; top += kTileRows) {
        Sums sums;
        tile(state, load_input, origin, lesser(kTileRows, batch - top), left, sums);
        UNROLL for (int pass = 0; pass < kPasses<M, Tokens>; pass++) {
          store_partials<Tokens>(state, sums[pass], top, pass, factors);
        }
      }
      finish_batch<M, Tokens>(state, start + first, batch, epilogue);
    }
  }
};

// `load_input(k_tile)` fills this warp's share of Shared::x, for the window from that K-tile; see gemv/inputs.cuh for
// its result. The input begins `origin` K-tiles into Shared::x. finish_batch says what `epilogue` is given.
template <class M, int Tokens, class LoadInput, class Epilogue>
DEVICE void gemv(State& state, LoadInput load_input, Epilogue epilogue, int origin = 0) {
  state.lane = lane();
  if constexpr (!M::kMixed) {
    if constexpr (Resident<M, Tokens>::kFits) {
      Resident<M, Tokens>::gemv(state, load_input, epilogue, origin);
    } else {
      Streamed<M, Tokens>::gemv(state, load_input, epilogue, origin, 0, M::rows(ptx::block()));
    }
  } else if constexpr (M::kMostBands == 1 && M::template kInAny<Resident, Tokens>) {
    M::visit_format(state.layer, 0,
                    [&](auto own) { gemv<decltype(own), Tokens>(state, load_input, epilogue, origin); });
  } else {  // Its bands, and the code for its formats, share one loading of a whole input.
    const Reused whole = {kWindowed<M, Tokens> ? Unscaled{}.settle() : load_input(0).settle()};
    const auto reload = [&](int k_tile) {
      if constexpr (kWindowed<M, Tokens>) load_input(k_tile);
      return whole;
    };
    M::visit_bands(state.layer, ptx::block(), [&](auto own, const Band& band) {
      Streamed<decltype(own), Tokens>::gemv(state, reload, epilogue, origin, band.first, band.rows);
    });
  }
}
