// Moves matrices between plain rows and the blocks' streams: in at load, and out again as 16-bit weights, a layer at
// a time, for prefill. The streams are the only lasting copy. A build with a drafter packs that alone.
#pragma once
#include "pipeline/layout.cuh"

struct Repack {
  char* streams;
  PlainRows plain;    // One after another: a layer's matrices, or an expert's two, or the LM head.
  char* unquantised;  // Those of a layer that are in 16 bits whatever the format of the others.
  int layer;          // kLayers stands for the LM head.
  int pack;
  int expert;  // -1 stands for the layer's own matrices.
};

// A warp takes a K-tile at a time; kRepackShares thread blocks share each stream. `pieces` counts those of the
// earlier matrices in `plain`.
template <class M>
DEVICE void repack_matrix(bool pack, const PlainRows& plain, char*& stream, u64& pieces) {
  using Format = typename M::Format;
  constexpr int kWarps = kRepackThreads / 32;
  const int block = ptx::block() / kRepackShares, rows = M::rows(block), lane = ptx::thread() % 32;
  const int mine = ptx::block() % kRepackShares * kWarps + ptx::thread() / 32;
  for (int i = mine; i < ceil_div(rows, kTileRows) * M::kKTiles; i += kRepackShares * kWarps) {
    const int top = i / M::kKTiles * kTileRows, k_tile = i % M::kKTiles, height = lesser(kTileRows, rows - top);
    char* at = stream + M::bytes_of(top) + k_tile * Format::k_tile_bytes(height);
    Format packed = {};
    if (!pack) packed.template load<M::kHalves>(GlobalMemory{at}, 0, height, lane);
    UNROLL for (int half = 0; half < M::kHalves; half++) {
      if (Format::row(lane, half) >= height) continue;
      const u64 piece = pieces +
                        static_cast<u64>(M::stored_row(M::first(block) + top + Format::row(lane, half))) * M::kKTiles +
                        k_tile;
      if (pack) {
        Format::store(at, height, lane, half, plain, piece);
        continue;
      }
      UNROLL for (int part = 0; part < Format::kParts; part++) {
        const u64 column = (piece * Format::kParts + part) * kPartColumns + lane % 4 * 8;
        view<Words<4>>(plain.values + 2 * column) = operand_order(packed.weights(half, part));
      }
    }
  }
  stream += M::bytes(block);
  pieces += static_cast<u64>(M::kStoredRows) * M::kKTiles;
}

template <class... M>
DEVICE void repack_matrices(Matrices<M...>, const Repack& job, char*& stream, u64& pieces) {
  u64 unquantised_pieces = 0;
  (repack_matrix<M>(job.pack, M::kNeverQuantised ? PlainRows{job.unquantised} : job.plain, stream,
                    M::kNeverQuantised ? unquantised_pieces : pieces),
   ...);
}

template <class F>
DEVICE void repack_expert(const Repack& job, char* expert, int block) {
  char *gate_up = expert + F::GateUp::bytes_before(block), *down = expert + down_within_expert<F>(block);
  u64 pieces = 0;
  repack_matrix<typename F::GateUp>(job.pack, job.plain, gate_up, pieces);
  repack_matrix<typename F::Down>(job.pack, job.plain, down, pieces);
}

template <class D>
DEVICE void repack_drafter(const Repack& job, int block) {
  if constexpr (kDrafter) {
    if (D::Ffn::kRouted && job.expert >= 0) {
      return repack_expert<typename D::Ffn>(job, job.streams + drafter_expert_start<D>(job.expert), block);
    }
    char* stream = job.streams + drafter_start<D>(block);
    u64 pieces = 0;
    if constexpr (!D::kMtp) repack_matrices(typename D::Fusion{}, job, stream, pieces);
    repack_matrices(typename D::Pass{}, job, stream, pieces);
  }
}

KERNEL(kRepackThreads) repack(BY_VALUE Repack job) {
  const int block = ptx::block() / kRepackShares;
  if (kDrafter) return repack_drafter<Drafter>(job, block);
  if (kRouted && job.expert >= 0)
    return repack_expert<Experts>(job, job.streams + expert_start(job.layer, job.expert), block);
  u64 pieces = 0;
  char* stream = job.streams + stream_start(block) + layer_offset(Kinds{}, block, job.layer);
  if (job.layer == kLayers) return repack_matrix<Head>(job.pack, job.plain, stream, pieces);
  visit_kind(Kinds{}, job.layer,
             [&](auto kind) { repack_matrices(typename decltype(kind)::Stream{}, job, stream, pieces); });
}
