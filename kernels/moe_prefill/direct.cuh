// The grouped GEMM where experts have few picks. A warp takes its tiles through all their columns, for up to 32 picks
// at a time. The warps of a thread block have the same picks, so that they can share the inputs in L1.
#pragma once
#include "moe_prefill/tiles.cuh"

constexpr int kMaxOctets = 4;  // More would take registers from the warps that hide each other's waits.

// The picks from `first`, by the narrowest code that holds them.
template <class M, int PicksPerInput, int Octets = kMaxOctets>
DEVICE void multiply_picks(const MoePrefill& job, int expert, int first_tile, const PackedRows<M> (&tiles)[kMoeTiles],
                           int first, int end) {
  if constexpr (Octets > 1) {
    if (end - first <= Octets / 2 * kOctet) {
      return multiply_picks<M, PicksPerInput, Octets / 2>(job, expert, first_tile, tiles, first, end);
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
    UNROLL for (int i = 0; i < kMoeTiles; i++) packed[i] = tiles[i].load(k_tile);
    UNROLL for (int part = 0; part < M::kParts; part++) {
      const u16* column = job.inputs + k_tile * M::kTileK + part * kPartColumns;
      Words<4> x[Octets];
      UNROLL for (int octet = 0; octet < Octets; octet++) {
        x[octet] = load_columns<typename M::Format>(column + offsets[octet]);
      }
      UNROLL for (int i = 0; i < kMoeTiles; i++) multiply_part(sums[i], TileOperands::of(packed[i], part), x);
    }
  }
  write_sums<M>(job, expert, first_tile, sums, job.picks + first, end - first);
}

// A thread block has one expert, one group of its tiles, and one of kMoeShares shares of its picks.
template <class M, int PicksPerInput>
DEVICE void multiply_expert(const MoePrefill& job, u64 within_expert) {
  constexpr int kMaxPicks = kMaxOctets * kOctet;
  const int share = ptx::block() % kMoeShares, group = ptx::block() / kMoeShares % kMoeGroups;
  const int expert = ptx::block() / kMoeShares / kMoeGroups, end = job.starts[expert + 1];
  const int first_tile = (group * kMoeThreads / 32 + ptx::uniform_warp()) * kMoeTiles;
  if (first_tile >= RowPair<M>::kTiles) return;
  const char* matrix = job.streams + Layout{job.streams}.expert(*job.layer, expert) + within_expert;
  PackedRows<M> tiles[kMoeTiles];
  UNROLL for (int i = 0; i < kMoeTiles; i++) tiles[i] = PackedRows<M>::of(matrix, first_tile + i);
  ROLLED for (int first = job.starts[expert] + share * kMaxPicks; first < end; first += kMoeShares * kMaxPicks) {
    multiply_picks<M, PicksPerInput>(job, expert, first_tile, tiles, first, end);
  }
}
