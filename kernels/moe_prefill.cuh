// Prefill's grouped GEMM over one layer's experts, straight from their packed rows. A *pick* is one token's choice of
// one expert. A warp takes two tiles of an expert's rows through all their columns, for up to 32 of its picks at a
// time. The warps of a thread block have the same picks, so that they can share the inputs in L1.
#pragma once
#include "pipeline/layout.cuh"

struct MoePrefill {
  const char* streams;
  const int* layer;   // In device memory, so that one CUDA graph serves every layer.
  const u64* picks;   // token * kActive + rank, sorted by expert.
  const u64* starts;  // [expert + 1]: where its picks begin.
  const u16* inputs;  // [token][hidden] for gate and up; [pick][intermediate] for down.
  const u16* biases;  // [expert][row]
  u16* outputs;       // [pick][row]. The rows of picks that no expert has are left as they were.
  int down;
};

constexpr int kOctet = 8;          // Picks in the columns of one MMA.
constexpr int kMaxOctets = 4;      // More would take registers from the warps that hide each other's waits.
constexpr int kAheadBytes = 2048;  // Of each tile, that are on their way into L2.

// Up to 16 of one decode block's rows.
template <class M>
struct PackedTile {
  static constexpr int kPerBlock = ceil_div(M::kMaxRows, kTileRows);
  static constexpr int kCount = kBlocks * kPerBlock;
  static_assert(kCount <= kMoeGroups * kMoeThreads / 32 * kMoeTiles, "plan.py counts too few tiles");
  const char* start;
  int first_row;
  int height;

  // An index past the end repeats the last tile.
  static DEVICE PackedTile at(const char* matrix, int index) {
    const int kept = lesser(index, kCount - 1), block = kept / kPerBlock, top = kept % kPerBlock * kTileRows;
    const int height = lesser(kTileRows, M::rows(block) - top);
    return {matrix + M::bytes_before(block) + M::bytes_of(top), M::first(block) + top, height};
  }

  DEVICE typename M::Format load(int k_tile, int lane) const {
    const u32 bytes = M::Format::k_tile_bytes(height), ahead = k_tile * bytes + kAheadBytes + lane * 128;
    if (lane * 128 < bytes && ahead < M::kKTiles * bytes) ptx::prefetch_line(start + ahead);
    typename M::Format packed = {};
    packed.template load<M::kHalves>(GlobalMemory{start}, k_tile * bytes, height, lane, k_tile);
    return packed;
  }
};

// Adds 32 columns. A lane has the same eight of its two rows and of its picks, so their order does not matter.
template <class Format, int Octets>
DEVICE void multiply_part(Floats<4> (&sums)[Octets], const Format& packed, int part, const Words<4> (&x)[Octets]) {
  const Words<4> upper = operand_order(packed.weights(0, part)), lower = operand_order(packed.weights(1, part));
  UNROLL for (int i = 0; i < 4; i += 2) {
    const Words<4> rows = {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]};
    UNROLL for (int octet = 0; octet < Octets; octet++) {
      Half::mma(sums[octet], rows, {x[octet].at[i], x[octet].at[i + 1]});
    }
  }
}

template <class M, int Octets>
DEVICE void write_sums(const MoePrefill& job, int expert, const PackedTile<M>& tile, const Floats<4> (&sums)[Octets],
                       int first, int end) {
  const int lane = ptx::thread() % 32;
  UNROLL for (int half = 0; half < M::kHalves; half++) {
    if (M::Format::row(lane, half) >= tile.height) continue;
    const int row = M::stored_row(tile.first_row + M::Format::row(lane, half));
    const float bias = Experts::kBias ? widen(job.biases[expert * M::kRows + row]) : 0;
    UNROLL for (int i = 0; i < 2 * Octets; i++) {
      const int place = first + i / 2 * kOctet + lane % 4 * 2 + i % 2;
      if (place >= end) continue;
      job.outputs[job.picks[place] * M::kRows + row] = Half::pack(sums[i / 2].at[2 * half + i % 2] + bias, 0);
    }
  }
}

// The picks from `first`, by the narrowest code that holds them.
template <class M, int PicksPerInput, int Octets = kMaxOctets>
DEVICE void multiply_picks(const MoePrefill& job, int expert, const PackedTile<M> (&tiles)[kMoeTiles], int first,
                           int end) {
  if constexpr (Octets > 1) {
    if (end - first <= Octets / 2 * kOctet) {
      return multiply_picks<M, PicksPerInput, Octets / 2>(job, expert, tiles, first, end);
    }
  }
  const int lane = ptx::thread() % 32;
  u32 offsets[Octets];
  UNROLL for (int octet = 0; octet < Octets; octet++) {
    const u32 pick = job.picks[lesser(first + octet * kOctet + lane / 4, end - 1)];
    offsets[octet] = pick / PicksPerInput * M::kColumns + first_column<typename M::Format>(lane);
  }
  Floats<4> sums[kMoeTiles][Octets] = {};
  ROLLED for (int k_tile = 0; k_tile < M::kKTiles; k_tile++) {
    typename M::Format packed[kMoeTiles];
    UNROLL for (int i = 0; i < kMoeTiles; i++) packed[i] = tiles[i].load(k_tile, lane);
    UNROLL for (int part = 0; part < M::kParts; part++) {
      const u16* column = job.inputs + k_tile * M::kTileK + part * kPartColumns;
      Words<4> x[Octets];
      UNROLL for (int octet = 0; octet < Octets; octet++) {
        x[octet] = load_columns<typename M::Format>(column + offsets[octet]);
      }
      UNROLL for (int i = 0; i < kMoeTiles; i++) multiply_part(sums[i], packed[i], part, x);
    }
  }
  UNROLL for (int i = 0; i < kMoeTiles; i++) write_sums(job, expert, tiles[i], sums[i], first, end);
}

// A thread block has one expert, one group of its tiles, and one of kMoeShares shares of its picks.
template <class M, int PicksPerInput>
DEVICE void multiply_expert(const MoePrefill& job, u64 within_expert) {
  constexpr int kMaxPicks = kMaxOctets * kOctet;
  const int share = ptx::block() % kMoeShares, group = ptx::block() / kMoeShares % kMoeGroups;
  const int expert = ptx::block() / kMoeShares / kMoeGroups, end = job.starts[expert + 1];
  const int first_tile = (group * kMoeThreads / 32 + ptx::uniform_warp()) * kMoeTiles;
  if (first_tile >= PackedTile<M>::kCount) return;
  const char* matrix = job.streams + Layout{job.streams}.expert(*job.layer, expert) + within_expert;
  PackedTile<M> tiles[kMoeTiles];
  UNROLL for (int i = 0; i < kMoeTiles; i++) tiles[i] = PackedTile<M>::at(matrix, first_tile + i);
  ROLLED for (int first = job.starts[expert] + share * kMaxPicks; first < end; first += kMoeShares * kMaxPicks) {
    multiply_picks<M, PicksPerInput>(job, expert, tiles, first, end);
  }
}

template <class M, int PicksPerInput>
DEVICE void multiply_in_format(const MoePrefill& job, [[maybe_unused]] int layer, u64 within_expert) {
  if constexpr (M::kMixed) {
    M::visit_format(layer, 0, [&](auto own) { multiply_expert<decltype(own), PicksPerInput>(job, within_expert); });
  } else {
    multiply_expert<M, PicksPerInput>(job, within_expert);
  }
}

KERNEL(kMoeThreads) moe_prefill(BY_VALUE MoePrefill job) {
  const int layer = kMixedFormats ? *job.layer : 0;
  if (job.down) return multiply_in_format<Experts::Down, 1>(job, layer, down_within_expert<Experts>(0, layer));
  multiply_in_format<Experts::GateUp, Experts::kActive>(job, layer, 0);
}
