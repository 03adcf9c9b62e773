// The grouped GEMM where experts have many picks. A thread block stages some columns of its picks' inputs in shared
// memory, so that a warp can hold the sums of them all, and read and expand its weights once. The next stage's inputs,
// and the next K-tile's weights, are on their way meanwhile. Each sum has the order of moe_prefill/direct.cuh's, and so
// its bits.
#pragma once
#include "moe_prefill/tiles.cuh"

constexpr int kRunOctets = 4;  // Those that are multiplied, or passed over, together.
constexpr int kRunPicks = kRunOctets * kOctet, kRuns = kStagedPicks / kRunPicks;
static_assert(!kMoeStaged || kStagedPicks <= kMoeThreads, "a thread reads one pick");

struct Stages {
  // A quarter of a warp reads two picks' parts, which lie side by side: so there is no bank conflict.
  u16 inputs[2][kMoeStageParts][kStagedPicks][kPartColumns];
  u32 picks[kStagedPicks];

  static DEVICE Stages& get() { return view<Stages>(ptx::shared_memory()); }
};

// A thread's share of a stage. Places past `count` keep what they had, which goes only into sums that are dropped.
template <class M, int PicksPerInput>
DEVICE void copy_stage(const u16* inputs, int stage, int count) {
  constexpr int kPicksAtOnce = kMoeThreads / 4;
  const int thread = ptx::thread(), column = thread % 4 * 8;
  UNROLL for (int turn = 0; turn < ceil_div(kStagedPicks, kPicksAtOnce); turn++) {
    const int place = turn * kPicksAtOnce + thread / 4;
    if (place >= count) break;
    const u16* from = inputs + Stages::get().picks[place] / PicksPerInput * M::kColumns + column;
    UNROLL for (int part = 0; part < kMoeStageParts; part++) {
      const int first = (stage * kMoeStageParts + part) * kPartColumns;
      if (first < M::kColumns) ptx::copy_async(Stages::get().inputs[stage % 2][part][place] + column, from + first);
    }
  }
}

// Adds one part for the runs that have any picks. `inputs` are a lane's, of the first octet.
template <class Format>
DEVICE void multiply_runs(Floats<4> (&sums)[kRuns][kMoeTiles][kRunOctets], const Format (&packed)[kMoeTiles], int part,
                          const u16* inputs, int count) {
  TileOperands operands[kMoeTiles];
  UNROLL for (int i = 0; i < kMoeTiles; i++) operands[i] = TileOperands::of(packed[i], part);
  UNROLL for (int run = 0; run < kRuns; run++) {
    if (run * kRunPicks >= count) break;
    Words<4> x[kRunOctets];
    UNROLL for (int octet = 0; octet < kRunOctets; octet++) {
      x[octet] = load_columns<Format>(inputs + (run * kRunPicks + octet * kOctet) * kPartColumns);
    }
    UNROLL for (int i = 0; i < kMoeTiles; i++) multiply_part(sums[run][i], operands[i], x);
  }
}

template <class M, int PicksPerInput>
DEVICE void multiply_stages(const MoePrefill& job, int expert, int first_tile, const PackedRows<M> (&tiles)[kMoeTiles],
                            const u64* picks, int count) {
  using Format = typename M::Format;
  constexpr int kStageKTiles = kMoeStageParts / M::kParts;
  const int lane = ptx::thread() % 32;
  Format coming[kMoeTiles];
  UNROLL for (int i = 0; i < kMoeTiles; i++) coming[i] = tiles[i].load(0);
  if (ptx::thread() < count) Stages::get().picks[ptx::thread()] = picks[ptx::thread()];
  ptx::sync_block();
  copy_stage<M, PicksPerInput>(job.inputs, 0, count);
  Floats<4> sums[kRuns][kMoeTiles][kRunOctets] = {};
  ROLLED for (u32 k_tile = 0; k_tile < M::kKTiles; k_tile++) {
    const u32 stage = k_tile / kStageKTiles, within = k_tile % kStageKTiles;
    if (within == 0) {
      ptx::wait_for_copies();
      ptx::sync_block();  // It also ends the reads of the other stage.
      copy_stage<M, PicksPerInput>(job.inputs, stage + 1, count);
    }
    Format packed[kMoeTiles];
    UNROLL for (int i = 0; i < kMoeTiles; i++) packed[i] = coming[i];
    if (k_tile + 1 < M::kKTiles) {
      UNROLL for (int i = 0; i < kMoeTiles; i++) coming[i] = tiles[i].load(k_tile + 1);
    }
    UNROLL for (int part = 0; part < M::kParts; part++) {
      const u16* own = Stages::get().inputs[stage % 2][within * M::kParts + part][lane / 4];
      multiply_runs(sums, packed, part, own + first_column<Format>(lane), count);
    }
  }
  UNROLL for (int run = 0; run < kRuns; run++) {
    if (run * kRunPicks >= count) break;
    write_sums<M>(job, expert, first_tile, sums[run], Stages::get().picks + run * kRunPicks, count - run * kRunPicks);
  }
}

// A thread block has one expert, and one group of its tiles.
template <class M, int PicksPerInput>
DEVICE void multiply_staged(const MoePrefill& job, u64 within_expert) {
  const int group = ptx::block() % kMoeGroups, expert = ptx::block() / kMoeGroups, end = job.starts[expert + 1];
  if (group * kMoeThreads / 32 * kMoeTiles >= RowPair<M>::kTiles) return;
  const char* matrix = job.streams + Layout{job.streams}.expert(*job.layer, expert) + within_expert;
  const int first_tile = (group * kMoeThreads / 32 + ptx::uniform_warp()) * kMoeTiles;
  PackedRows<M> tiles[kMoeTiles];
  UNROLL for (int i = 0; i < kMoeTiles; i++) tiles[i] = PackedRows<M>::of(matrix, first_tile + i);
  ROLLED for (int first = job.starts[expert]; first < end; first += kStagedPicks) {
    const int count = lesser(end - first, kStagedPicks);
    multiply_stages<M, PicksPerInput>(job, expert, first_tile, tiles, job.picks + first, count);
    ptx::sync_block();  // Before the stages are filled again.
  }
}
