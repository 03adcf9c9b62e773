// Which block owns which rows, and where their weights lie.
//
// Each block has one stream, in the order that it reads: every layer's four matrices, then the LM head. Within
// a matrix the order is [tile of up to 16 rows][step of 32 columns][row], so that a warp takes a step's
// tensor-core operands with two contiguous loads. A short last tile takes only the room of its rows. In
// every 16 bytes the two middle words trade places, which makes them one operand as they stand.
#pragma once
#include "words.cuh"

constexpr int kTileRows = 16;
constexpr int kStepColumns = 32;
constexpr int kPieceBytes = kStepColumns * 2;  // One row of one step.
constexpr int kQDim = kHeads * kHeadDim;
constexpr int kQkvDim = (kHeads + 2 * kKvHeads) * kHeadDim;

// Rows are dealt to blocks in runs; one thread finishes a whole run.
template <int Rows, int Columns, int Run = 1>
struct Matrix {
  static constexpr int kRows = Rows;
  static constexpr int kRun = Run;
  static constexpr int kSteps = Columns / kStepColumns;
  static constexpr int kRowBytes = kSteps * kPieceBytes;
  static constexpr int kMostRows = ceil_div(Rows / Run, kBlocks) * Run;
  static_assert(Columns % kStepColumns == 0 && Rows % Run == 0, "the plan pads matrices");
  static_assert(Rows / Run >= kBlocks, "a block without rows would run ahead of the hand-offs");

  static DEVICE int first(int block) { return static_cast<u32>(Rows / Run) * block / kBlocks * Run; }
  static DEVICE int rows(int block) { return first(block + 1) - first(block); }
  static DEVICE u32 bytes(int block) { return static_cast<u32>(rows(block)) * kRowBytes; }
  static DEVICE u64 bytes_before(int block) { return static_cast<u64>(first(block)) * kRowBytes; }
  static DEVICE int stored_row(int row) { return row; }
};

using Qkv = Matrix<kQkvDim, kHidden>;
using Out = Matrix<kHidden, kQDim>;
using Down = Matrix<kHidden, kIntermediate>;
using Head = Matrix<kVocab, kHidden>;

// Gate and up rows alternate, so that a run makes one pair of activations.
struct GateUp : Matrix<2 * kIntermediate, kHidden, 4> {
  static DEVICE int stored_row(int row) { return row % 2 * kIntermediate + row / 2; }
};

DEVICE u32 layer_bytes(int block) {
  return Qkv::bytes(block) + Out::bytes(block) + GateUp::bytes(block) + Down::bytes(block);
}
DEVICE u64 stream_bytes(int block) { return static_cast<u64>(kLayers) * layer_bytes(block) + Head::bytes(block); }
DEVICE u64 stream_start(int block) {
  const u64 layer =
      Qkv::bytes_before(block) + Out::bytes_before(block) + GateUp::bytes_before(block) + Down::bytes_before(block);
  const u64 packed = kLayers * layer + Head::bytes_before(block);
  return (packed / kStreamAlignment + block) * kStreamAlignment;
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
