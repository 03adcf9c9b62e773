// The grouped GEMM where experts have many picks. A thread block stages a K-tile of its picks' inputs in shared memory,
// so that a warp can hold the sums of them all, and read and expand its weights once. The next K-tile's inputs and
// weights are on their way meanwhile. Each sum has the order of moe_prefill/direct.cuh's, and so its bits.
#pragma once
#include "moe_prefill/tiles.cuh"

constexpr int kRunOctets = 4;  // Those that are multiplied, or passed over, together.
constexpr int kRuns = kStagedPicks / (kRunOctets * kOctet);

// A thread's share of a K-tile of the inputs, between global and shared memory.
template <class M, int PicksPerInput>
struct StagedInputs {
  static constexpr int kPicksAtOnce = kMoeThreads / 4, kTurns = ceil_div(kStagedPicks, kPicksAtOnce);
  // A quarter of a warp reads two picks' parts, which lie side by side: so there is no bank conflict.
  using Stage = u16[M::kParts][kStagedPicks][kPartColumns];
  u32 offsets[kTurns];
  Words<4> words[kTurns][M::kParts];

  DEVICE StagedInputs(const MoePrefill& job, int first, int end) {
    UNROLL for (int turn = 0; turn < kTurns; turn++) {
      const u32 pick = job.picks[lesser(first + own_pick(turn), end - 1)];
      offsets[turn] = pick / PicksPerInput * M::kColumns + ptx::thread() % 4 * 8;
    }
  }
  static DEVICE Stage& stage(int k_tile) { return view<Stage[2]>(ptx::shared_memory())[k_tile % 2]; }

  DEVICE void load(const MoePrefill& job, int k_tile) {
    UNROLL for (int i = 0; i < kTurns * M::kParts; i++) {
      const u16* from = job.inputs + offsets[i / M::kParts] + k_tile * M::kTileK + i % M::kParts * kPartColumns;
      words[i / M::kParts][i % M::kParts] = ptx::load_early<4>(from);
    }
  }
  DEVICE void store(int k_tile) const {
    UNROLL for (int i = 0; i < kTurns * M::kParts; i++) {
      const int turn = i / M::kParts, part = i % M::kParts;
      if (own_pick(turn) >= kStagedPicks) continue;
      view<Words<4>>(stage(k_tile)[part][own_pick(turn)] + ptx::thread() % 4 * 8) = words[turn][part];
    }
  }

 private:
  static DEVICE int own_pick(int turn) { return turn * kPicksAtOnce + ptx::thread() / 4; }
};

template <class M, int PicksPerInput>
DEVICE void multiply_stages(const MoePrefill& job, int expert, const PackedTile<M> (&tiles)[kMoeTiles], int first,
                            int end) {
  using Format = typename M::Format;
  const int lane = ptx::thread() % 32;
  StagedInputs<M, PicksPerInput> inputs(job, first, end);
  Format coming[kMoeTiles];
  const auto load = [&](int k_tile) {
    inputs.load(job, k_tile);
    UNROLL for (int i = 0; i < kMoeTiles; i++) coming[i] = tiles[i].load(k_tile, lane);
  };
  load(0);
  Floats<4> sums[kRuns][kMoeTiles][kRunOctets] = {};
  ROLLED for (int k_tile = 0; k_tile < M::kKTiles; k_tile++) {
    inputs.store(k_tile);
    ptx::sync_block();  // It also ends the reads of the other stage.
    Format packed[kMoeTiles];
    UNROLL for (int i = 0; i < kMoeTiles; i++) packed[i] = coming[i];
    if (k_tile + 1 < M::kKTiles) load(k_tile + 1);
    UNROLL for (int part = 0; part < M::kParts; part++) {
      TileOperands operands[kMoeTiles];
      UNROLL for (int i = 0; i < kMoeTiles; i++) operands[i] = TileOperands::of(packed[i], part);
      const u16* own = inputs.stage(k_tile)[part][lane / 4] + first_column<Format>(lane);
      UNROLL for (int run = 0; run < kRuns; run++) {
        if (first + run * kRunOctets * kOctet >= end) break;
        Words<4> x[kRunOctets];
        UNROLL for (int octet = 0; octet < kRunOctets; octet++) {
          x[octet] = load_columns<Format>(own + (run * kRunOctets + octet) * kOctet * kPartColumns);
        }
        UNROLL for (int i = 0; i < kMoeTiles; i++) multiply_part(sums[run][i], operands[i], x);
      }
    }
  }
  ptx::sync_block();
  UNROLL for (int run = 0; run < kRuns; run++) {
    write_sums(job, expert, tiles, sums[run], first + run * kRunOctets * kOctet, end);
  }
}

// A thread block has one expert, and one group of its tiles.
template <class M, int PicksPerInput>
DEVICE void multiply_staged(const MoePrefill& job, u64 within_expert) {
  const int group = ptx::block() % kMoeGroups, expert = ptx::block() / kMoeGroups, end = job.starts[expert + 1];
  if (group * kMoeThreads / 32 * kMoeTiles >= PackedTile<M>::kCount) return;
  const char* matrix = job.streams + Layout{job.streams}.expert(*job.layer, expert) + within_expert;
  PackedTile<M> tiles[kMoeTiles];
  UNROLL for (int i = 0; i < kMoeTiles; i++) {
    tiles[i] = PackedTile<M>::at(matrix, (group * kMoeThreads / 32 + ptx::uniform_warp()) * kMoeTiles + i);
  }
  ROLLED for (int first = job.starts[expert]; first < end; first += kStagedPicks) {
    multiply_stages<M, PicksPerInput>(job, expert, tiles, first, end);
  }
}
