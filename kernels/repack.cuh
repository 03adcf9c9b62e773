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
  // Unless this is 0, `plain` has one band alone: number (band - 1) % kMostBands of matrix (band - 1) / kMostBands.
  // Matrices that differ in format can be packed only so.
  int band;
};

constexpr int kMostBands = 4;

// How far a job has come.
struct Progress {
  u64 values[2] = {};  // In `plain`, and in `unquantised`.
  int matrices = 0;
};

// A warp takes a K-tile at a time; kRepackShares thread blocks share each stream. `plain` has `values` before row
// `start`.
template <class M>
DEVICE void repack_band(bool pack, const PlainRows& plain, u64 values, int start, char* stream, const Band& band) {
  using Format = typename M::Format;
  constexpr int kWarps = kRepackThreads / 32;
  const int first = M::first(ptx::block() / kRepackShares) + band.first, lane = ptx::thread() % 32;
  const int mine = ptx::block() % kRepackShares * kWarps + ptx::thread() / 32;
  for (int i = mine; i < ceil_div(band.rows, kTileRows) * M::kKTiles; i += kRepackShares * kWarps) {
    const int top = i / M::kKTiles * kTileRows, k_tile = i % M::kKTiles, height = lesser(kTileRows, band.rows - top);
    char* tile = stream + M::bytes_of(top);
    const u32 within = k_tile * Format::k_tile_bytes(height);
    Format packed = {};
    if (!pack) packed.template load<M::kHalves>(GlobalMemory{tile}, within, height, lane, k_tile);
    UNROLL for (int half = 0; half < M::kHalves; half++) {
      if (Format::row(lane, half) >= height) continue;
      const u64 row = M::stored_row(first + top + Format::row(lane, half)) - start;
      const u64 piece = values / M::kTileK + row * M::kKTiles + k_tile;
      if (pack) {
        Format::store(tile + within, height, lane, half, plain, piece);
        continue;
      }
      UNROLL for (int part = 0; part < Format::kParts; part++) {
        const u64 column = (piece * Format::kParts + part) * kPartColumns + first_column<Format>(lane);
        store_columns<Format>(plain.values + 2 * column, operand_order(packed.weights(half, part)));
      }
    }
  }
}

template <class M>
DEVICE void repack_matrix(const Repack& job, char*& stream, Progress& done) {
  const int block = ptx::block() / kRepackShares;
  u64& values = done.values[M::kNeverQuantised];
  const auto visit = [&](auto matrix, const Band& band) {
    const bool alone = job.band > 0;
    if (!alone || job.band - 1 == done.matrices * kMostBands + band.index) {
      const PlainRows plain = M::kNeverQuantised && !alone ? PlainRows{job.unquantised} : job.plain;
      repack_band<decltype(matrix)>(job.pack, plain, alone ? 0 : values, alone ? band.start : 0, stream, band);
    }
    stream += matrix.bytes_of(band.rows);
  };
  if constexpr (M::kMixed) {
    M::visit_bands(job.layer, block, visit);
  } else {
    visit(M{}, Band{0, 0, 0, M::rows(block)});
  }
  values += static_cast<u64>(M::kStoredRows) * M::kColumns;
  done.matrices++;
}

template <class... M>
DEVICE void repack_matrices(Matrices<M...>, const Repack& job, char*& stream, Progress& done) {
  (repack_matrix<M>(job, stream, done), ...);
}

template <class F>
DEVICE void repack_expert(const Repack& job, char* expert, int block) {
  char* gate_up = expert + F::GateUp::bytes_before(block, job.layer);
  char* down = expert + down_within_expert<F>(block, job.layer);
  Progress done;
  repack_matrix<typename F::GateUp>(job, gate_up, done);
  repack_matrix<typename F::Down>(job, down, done);
}

template <class D>
DEVICE void repack_drafter(const Repack& job, int block) {
  if constexpr (kDrafter) {
    if (D::Ffn::kRouted && job.expert >= 0) {
      return repack_expert<typename D::Ffn>(job, job.streams + drafter_expert_start<D>(job.expert), block);
    }
    char* stream = job.streams + drafter_start<D>(block);
    Progress done;
    if constexpr (!D::kMtp) repack_matrices(typename D::Fusion{}, job, stream, done);
    repack_matrices(typename D::Pass{}, job, stream, done);
  }
}

KERNEL(kRepackThreads) repack(BY_VALUE Repack job) {
  const int block = ptx::block() / kRepackShares;
  const Layout layout = {job.streams};
  if (kDrafter) return repack_drafter<Drafter>(job, block);
  if (kRouted && job.expert >= 0) {
    return repack_expert<Experts>(job, job.streams + layout.expert(job.layer, job.expert), block);
  }
  Progress done;
  char* stream = job.streams + layout.layer(block, job.layer);
  if (job.layer == kLayers) return repack_matrix<Head>(job, stream, done);
  visit_kind(Kinds{}, job.layer,
             [&](auto kind) { repack_matrices(typename decltype(kind)::Stream{}, job, stream, done); });
}
