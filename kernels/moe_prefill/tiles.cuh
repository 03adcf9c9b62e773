// What prefill's grouped GEMMs share: their arguments, and a warp's tiles of an expert, straight from its packed rows.
// A *pick* is one token's choice of one expert.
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

// A lane's eight 16-bit weights of each of its two rows, in a part of 32 columns.
struct TileOperands {
  Words<4> upper, lower;

  template <class Format>
  static DEVICE TileOperands of(const Format& packed, int part) {
    return {operand_order(packed.weights(0, part)), operand_order(packed.weights(1, part))};
  }
};

// Adds a part. A lane has the same eight columns of its rows and of its picks, so their order does not matter.
template <int Octets>
DEVICE void multiply_part(Floats<4> (&sums)[Octets], const TileOperands& weights, const Words<4> (&x)[Octets]) {
  const auto& [upper, lower] = weights;
  UNROLL for (int i = 0; i < 4; i += 2) {
    const Words<4> rows = {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]};
    UNROLL for (int octet = 0; octet < Octets; octet++) {
      Half::mma(sums[octet], rows, {x[octet].at[i], x[octet].at[i + 1]});
    }
  }
}

template <class M, int Octets>
DEVICE void write_sums(const MoePrefill& job, int expert, const PackedTile<M> (&tiles)[kMoeTiles],
                       const Floats<4> (&sums)[kMoeTiles][Octets], int first, int end) {
  const int lane = ptx::thread() % 32;
  const auto place = [&](int i) { return first + i / 2 * kOctet + lane % 4 * 2 + i % 2; };
  u32 picks[2 * Octets];  // All before any store, which a later load would have to follow.
  UNROLL for (int i = 0; i < 2 * Octets; i++) picks[i] = job.picks[lesser(place(i), end - 1)];
  UNROLL for (int n = 0; n < kMoeTiles * M::kHalves; n++) {
    const int tile = n / M::kHalves, half = n % M::kHalves;
    if (M::Format::row(lane, half) >= tiles[tile].height) continue;
    const int row = M::stored_row(tiles[tile].first_row + M::Format::row(lane, half));
    const float bias = Experts::kBias ? widen(job.biases[expert * M::kRows + row]) : 0;
    UNROLL for (int i = 0; i < 2 * Octets; i++) {
      const u16 value = Half::pack(sums[tile][i / 2].at[2 * half + i % 2] + bias, 0);
      if (place(i) < end) job.outputs[static_cast<u64>(picks[i]) * M::kRows + row] = value;
    }
  }
}
