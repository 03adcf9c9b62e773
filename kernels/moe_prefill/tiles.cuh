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

// A lane's two neighbouring rows of an MMA's tile of 16. A decode block often has fewer rows than fill its tiles, so
// these tiles run on into the next block's rows.
template <class M>
struct RowPair {
  static constexpr u32 kInBlock = ceil_div(M::kMaxRows, 2), kInTile = kTileRows / 2;
  static constexpr int kTiles = ceil_div(kBlocks * kInBlock, kInTile);
  static_assert(kTiles <= kMoeGroups * kMoeThreads / 32 * kMoeTiles, "source.py counts too few tiles");
  int block;
  int row;  // Among the block's.

  // Past the end, the last pair is repeated.
  static DEVICE RowPair of(int tile) {
    const u32 pair = lesser(tile * kInTile + ptx::thread() % 32 / 4, kBlocks * kInBlock - 1);
    return {static_cast<int>(pair / kInBlock), static_cast<int>(pair % kInBlock * 2)};
  }
  // A constant, where it can be: that saves registers.
  DEVICE int block_rows() const { return kBlocks * M::kMaxRows == M::kRows ? M::kMaxRows : M::rows(block); }
  DEVICE bool has(int half) const { return row + half < block_rows(); }
  DEVICE int stored_row(int half) const { return M::stored_row(M::first(block) + row + half); }
};

// Where that pair is packed: in which of its block's own tiles, and as which lane's rows there.
template <class M>
struct PackedRows {
  using Format = typename M::Format;
  const char* matrix;
  u32 start;
  int height;
  int lane;

  static DEVICE PackedRows of(const char* matrix, int tile) {
    const auto pair = RowPair<M>::of(tile);
    const int top = pair.row / kTileRows * kTileRows;
    const u32 start = M::bytes_before(pair.block) + M::bytes_of(top);
    return {matrix, start, lesser(kTileRows, pair.block_rows() - top), (pair.row - top) * 2 + ptx::thread() % 4};
  }

  DEVICE Format load(int k_tile) const {
    const u32 bytes = Format::k_tile_bytes(height), ahead = k_tile * bytes + kAheadBytes + lane * 128;
    if (lane * 128 < bytes && ahead < M::kKTiles * bytes) ptx::prefetch_line(matrix + (start + ahead));
    Format packed = {};
    if constexpr (Format::kScaled) {
      packed.template load<2>(GlobalMemory{matrix}, start + k_tile * bytes, height, lane, k_tile);
    } else {
      packed.load_neighbours(GlobalMemory{matrix}, start + k_tile * bytes, height, lane);
    }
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

// Those of the first `count` of these picks.
template <class M, int Octets, class Pick>
DEVICE void write_sums(const MoePrefill& job, int expert, int first_tile, const Floats<4> (&sums)[kMoeTiles][Octets],
                       const Pick* picks, int count) {
  // Whether a lane's two outputs always make one word.
  constexpr bool kOneStore = M::kRun == 1 && M::kRows % (2 * kBlocks) == 0;
  const int lane = ptx::thread() % 32;
  const auto place = [&](int i) { return i / 2 * kOctet + lane % 4 * 2 + i % 2; };
  u32 own[2 * Octets];  // All before any store, which a later load would have to follow.
  UNROLL for (int i = 0; i < 2 * Octets; i++) own[i] = picks[lesser(place(i), count - 1)];
  UNROLL for (int tile = 0; tile < kMoeTiles; tile++) {
    const auto pair = RowPair<M>::of(first_tile + tile);
    const auto bias = [&](int half) {
      return Experts::kBias ? widen(job.biases[expert * M::kRows + pair.stored_row(half)]) : 0;
    };
    UNROLL for (int half = 0; half < 2; half += 1 + kOneStore) {
      if (!pair.has(half)) continue;
      const float low = bias(half), high = kOneStore ? bias(1) : 0;
      UNROLL for (int i = 0; i < 2 * Octets; i++) {
        if (place(i) >= count) continue;
        const Floats<4>& sum = sums[tile][i / 2];
        u16* output = job.outputs + static_cast<u64>(own[i]) * M::kRows + pair.stored_row(half);
        if constexpr (kOneStore) {
          view<u32>(output) = Half::pack(sum.at[i % 2] + low, sum.at[2 + i % 2] + high);
        } else {
          *output = Half::pack(sum.at[2 * half + i % 2] + low, 0);
        }
      }
    }
  }
}
