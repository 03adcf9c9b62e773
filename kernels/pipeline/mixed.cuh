// A matrix whose format varies by layer, or between bands of its rows, as those of a GGUF file do. The format is then
// data, in kBands, so that layers stay of one kind: only what reads the weights is compiled for each format.
#pragma once
#include "pipeline/matrix.cuh"

// `First` and `Others` are the same matrix in each of its formats, which all have K-tiles of one width. A layer has up
// to `Bands` bands, from kBands[layer][Slot]: each is its last row plus 1, and below that a byte for its format.
template <int Slot, int Bands, class First, class... Others>
struct MixedMatrix : First {
  static constexpr bool kMixed = true;
  static constexpr int kMostBands = Bands;
  template <template <class, int> class Way, int Tokens>
  static constexpr bool kInAny = (Way<First, Tokens>::kFits || ... || Way<Others, Tokens>::kFits);
  static_assert(((Others::kTileK == First::kTileK) && ...), "the formats share an input");
  static_assert(Bands == 1 || First::kRun == 1, "a band would end inside a run");

  // Calls visit(V{}) with the matrix in a band's format.
  template <class Visit>
  static DEVICE void visit_format(int layer, int band, Visit visit) {
    const u32 format = kBands[layer][Slot + band] & 255;
    u32 index = 0;
    if (!((format == ++index && (visit(Others{}), true)) || ...)) visit(First{});
  }
  template <class Visit>
  static DEVICE void visit_bands(int layer, int block, Visit visit) {
    const int first = First::first(block), end = First::first(block + 1);
    if constexpr (Bands == 1) {
      visit_format(layer, 0, [&](auto matrix) { visit(matrix, Band{0, 0, 0, end - first}); });
    } else {
      ROLLED for (int index = 0, start = 0; start < end; index++) {
        const int stop = kBands[layer][Slot + index] >> 8, from = greater(start, first);
        const Band band = {index, start, from - first, lesser(stop, end) - from};
        if (band.rows > 0) visit_format(layer, index, [&](auto matrix) { visit(matrix, band); });
        start = stop;
      }
    }
  }

  // As Matrix's, for an expert.
  static DEVICE u64 bytes_before(int block, int layer) {
    static_assert(Bands == 1);
    u64 bytes = 0;
    visit_format(layer, 0, [&](auto matrix) { bytes = matrix.bytes_before(block); });
    return bytes;
  }
  static DEVICE u32 bytes(int block, int layer) { return bytes_before(block + 1, layer) - bytes_before(block, layer); }
};
