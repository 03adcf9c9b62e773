// Which block owns which rows, and where their weights lie.
//
// Each block has one stream, in the order that it reads: every layer's four matrices, then the LM head. Within
// a matrix the order is [tile of up to 16 rows][step of 32 or 64 columns], and the weight format lays out a step.
// A short last tile takes only the room of its rows.
#pragma once
#include "formats/dense.cuh"

constexpr int kTileRows = 16;
constexpr int kPartColumns = 32;  // What one tensor-core instruction takes.
constexpr int kQDim = kHeads * kHeadDim;
constexpr int kQkvDim = (kHeads + 2 * kKvHeads) * kHeadDim;

// Rows are dealt to blocks in runs; one thread finishes a whole run.
template <class WeightFormat, int Rows, int Columns, int Run = 1>
struct Matrix {
  using Format = WeightFormat;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kRun = Run;
  static constexpr int kParts = Format::kParts;
  static constexpr int kStepColumns = kParts * kPartColumns;
  static constexpr int kSteps = Columns / kStepColumns;
  static constexpr int kMostRows = ceil_div(Rows / Run, kBlocks) * Run;
  static constexpr int kHalves = Format::halves_for(kMostRows);
  static_assert(Columns % kStepColumns == 0 && Rows % Run == 0, "the plan pads matrices");
  static_assert(Rows / Run >= kBlocks, "a block without rows would run ahead of the hand-offs");

  static DEVICE int first(int block) { return static_cast<u32>(Rows / Run) * block / kBlocks * Run; }
  static DEVICE int rows(int block) { return first(block + 1) - first(block); }
  static DEVICE constexpr u32 bytes_of(int rows) { return kSteps * Format::step_bytes(rows); }
  static DEVICE u32 bytes(int block) { return bytes_of(rows(block)); }
  // At least what the earlier blocks take: a format may pad each one's last tile.
  static DEVICE u64 room_before(int block) {
    return kSteps * (static_cast<u64>(first(block)) * Format::kPieceBytes + block * Format::kMostPadding);
  }
  static DEVICE int stored_row(int row) { return row; }
};

using Qkv = Matrix<LayerFormat, kQkvDim, kHidden>;
using Out = Matrix<LayerFormat, kHidden, kQDim>;
using Down = Matrix<LayerFormat, kHidden, kIntermediate>;
using Head = Matrix<HeadFormat, kVocab, kHidden>;

// Gate and up rows alternate, so that a run makes one pair of activations.
struct GateUp : Matrix<LayerFormat, 2 * kIntermediate, kHidden, 4> {
  static DEVICE int stored_row(int row) { return row % 2 * kIntermediate + row / 2; }
};

DEVICE u32 layer_bytes(int block) {
  return Qkv::bytes(block) + Out::bytes(block) + GateUp::bytes(block) + Down::bytes(block);
}
DEVICE u64 stream_bytes(int block) { return static_cast<u64>(kLayers) * layer_bytes(block) + Head::bytes(block); }
DEVICE u64 stream_start(int block) {
  const u64 layer =
      Qkv::room_before(block) + Out::room_before(block) + GateUp::room_before(block) + Down::room_before(block);
  return ((kLayers * layer + Head::room_before(block)) / kStreamAlignment + block) * kStreamAlignment;
}

// Norm weights and biases. Those that a model lacks are zero, and never read.
struct LayerVectors {
  u16 attention_norm[kHidden];
  u16 mlp_norm[kHidden];
  u16 qkv_bias[kQkvDim];
  u16 out_bias[kHidden];
  u16 gate_up_bias[2 * kIntermediate];
  u16 down_bias[kHidden];
  u16 q_norm[kHeadDim];
  u16 k_norm[kHeadDim];
};
