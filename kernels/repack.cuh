// Moves matrices between row-major order and the blocks' streams: in at load, and out again, a layer at a time,
// for prefill. The streams are the only lasting copy of the weights.
#pragma once
#include <ptx.cuh>

#include "layout.cuh"

// kRepackShares thread blocks share the work of each stream.
template <class M>
DEVICE void repack_matrix(char*& stream, char*& plain, bool pack) {
  constexpr int kParts = kPieceBytes / 16, kTileParts = kTileRows * M::kSteps * kParts;
  const int block = ptx::block() / kRepackShares, rows = M::rows(block);
  const int mine = ptx::block() % kRepackShares * kRepackThreads + ptx::thread();
  for (int i = mine; i < rows * M::kSteps * kParts; i += kRepackShares * kRepackThreads) {
    const int top = i / kTileParts * kTileRows, height = lesser(kTileRows, rows - top);
    const int piece = i % kTileParts / kParts;
    const u64 row = M::stored_row(M::first(block) + top + piece % height);
    auto& packed = view<Words<4>>(stream + static_cast<u64>(i) * 16);
    auto& unpacked = view<Words<4>>(plain + row * M::kRowBytes + piece / height * kPieceBytes + i % kParts * 16);
    const Words<4> words = pack ? unpacked : packed;
    (pack ? packed : unpacked) = {words.at[0], words.at[2], words.at[1], words.at[3]};
  }
  stream += M::bytes(block);
  plain += static_cast<u64>(M::kRows) * M::kRowBytes;
}

struct Repack {
  char* streams;
  char* plain;  // A layer's four matrices, one after another; or the LM head.
  int layer;    // kLayers stands for the LM head.
  int pack;
};

KERNEL(kRepackThreads) repack(BY_VALUE Repack job) {
  const int block = ptx::block() / kRepackShares;
  char* stream = job.streams + stream_start(block) + static_cast<u64>(job.layer) * layer_bytes(block);
  char* plain = job.plain;
  if (job.layer == kLayers) return repack_matrix<Head>(stream, plain, job.pack);
  repack_matrix<Qkv>(stream, plain, job.pack);
  repack_matrix<Out>(stream, plain, job.pack);
  repack_matrix<GateUp>(stream, plain, job.pack);
  repack_matrix<Down>(stream, plain, job.pack);
}
