// How a matrix is dealt to the blocks. Each block has some of its rows, as [tile of up to 16 rows][K-tile of 32 or 64
// columns], and the weight format lays out a K-tile. A short last tile takes only the space of its rows.
#pragma once
#include "formats/dense.cuh"

constexpr int kTileRows = 16;
constexpr int kPartColumns = 32;  // What one MMA takes of a row.

// A block's rows of a run of a matrix's rows that have one format: see mixed.cuh. They begin a tile of their own.
struct Band {
  int index;  // Among the matrix's bands.
  int start;  // The band's first row in the matrix.
  int first;  // Among the block's rows.
  int rows;
};

// Rows are dealt in runs; one thread finishes a whole run. Quantised operands are tiny numbers, whose products would
// underflow in BF16, so the matrix's input is held times 2^InputExponent.
template <class WeightFormat, int Rows, int Columns, int InputExponent, int Run = 1>
struct Matrix {
  using Format = WeightFormat;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kRun = Run;
  static constexpr int kInputExponent = InputExponent;
  static constexpr float kInputScale = two_to(InputExponent);
  static constexpr int kStoredRows = Rows;
  static constexpr bool kNeverQuantised = false;
  static constexpr bool kMixed = false;  // See mixed.cuh, for which two functions here take a layer.
  static constexpr int kParts = Format::kParts;
  static constexpr int kTileK = kParts * kPartColumns;
  static constexpr int kKTiles = Columns / kTileK;
  static constexpr int kMaxRows = ceil_div(Rows / Run, kBlocks) * Run;
  static constexpr int kHalves = Format::halves_for(kMaxRows);
  static_assert(Columns % kTileK == 0 && Rows % Run == 0, "the plan pads matrices");
  static_assert(Rows / Run >= kBlocks, "a block without rows would run ahead of the exchanges");

  static DEVICE int first(int block) { return static_cast<u32>(Rows / Run) * block / kBlocks * Run; }
  static DEVICE int rows(int block) { return first(block + 1) - first(block); }
  static DEVICE constexpr u32 bytes_of(int rows) { return kKTiles * Format::k_tile_bytes(rows); }
  static DEVICE u32 bytes(int block, int = 0) { return bytes_of(rows(block)); }
  // Of all earlier blocks. Each has kMaxRows, or one run fewer.
  static DEVICE u64 bytes_before(int block, int = 0) {
    const u64 shorter = (block * kMaxRows - first(block)) / Run;
    return (block - shorter) * bytes_of(kMaxRows) + shorter * bytes_of(kMaxRows - Run);
  }
  static DEVICE int stored_row(int row) { return row; }
};

// Gate and up rows alternate, so that a run makes one pair of activations.
template <class Format, int Rows, int Columns, int InputExponent>
struct GateUpMatrix : Matrix<Format, Rows, Columns, InputExponent, 4> {
  static DEVICE int stored_row(int row) { return row % 2 * (Rows / 2) + row / 2; }
};

// In 16 bits whatever the format of the others, and padded so that every block has a row.
template <class Format, int Rows, int Columns, int InputExponent>
struct RouterMatrix : Matrix<Format, Rows, Columns, InputExponent> {
  static constexpr bool kNeverQuantised = true;
};

template <int Heads, int HeadRows>
constexpr int kRowsOfOneHead = ceil_div(HeadRows / 2, kBlocks / Heads) * 2;

// A matrix for each head, which multiplies that head's input alone; in 16 bits too. So that a block needs one input,
// its rows are all of one head. Rows that are left over repeat others.
template <class Format, int Heads, int HeadRows, int Columns, int InputExponent, int Run>
struct BlockDiagonalMatrix : Matrix<Format, kBlocks * kRowsOfOneHead<Heads, HeadRows>, Columns, InputExponent, Run> {
  static constexpr bool kNeverQuantised = true;
  static constexpr int kStoredRows = Heads * HeadRows;

  static DEVICE int head(int block) { return lesser(block / kSharers, Heads - 1); }
  static DEVICE bool is_own(int block, int index) {
    return block < Heads * kSharers && within(block, index) < HeadRows;
  }
  static DEVICE int stored_row(int row) {
    return head(row / kEach) * HeadRows + lesser(within(row / kEach, row % kEach), HeadRows - 1);
  }

 private:
  static constexpr int kSharers = kBlocks / Heads, kEach = kRowsOfOneHead<Heads, HeadRows>;
  static DEVICE int within(int block, int index) { return block % kSharers * kEach + index; }
};

// Matrices that a block reads one after another.
template <class... M>
struct Matrices {
  static DEVICE u64 bytes_before([[maybe_unused]] int block) { return (M::bytes_before(block) + ... + 0); }
  static DEVICE u32 bytes(int block) { return bytes_before(block + 1) - bytes_before(block); }
};
