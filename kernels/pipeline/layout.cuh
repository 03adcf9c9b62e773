// Where the weights lie. Each block has one stream, in the order that it reads: every layer's `Stream` of matrices,
// then the LM head. config.example.cuh shows the types that say what a kind of layer is.
//
// A routed layer's stream has the router and any shared expert in place of the MLP. The experts follow the last stream,
// each in one piece, so that the blocks share few pages: every block's rows of gate and up, then of down. A drafter has
// streams of its own.
#pragma once
#include "pipeline/matrix.cuh"

using ResidualRows = TargetMixer::Out;  // A block keeps the rows of the residual that it has of this matrix.

// How many of the layers before this one are of kind L, or have the mixer or the FFN L.
template <class L>
DEVICE int layers_before(int layer) {
  if constexpr (L::kCount == kLayers) {
    return layer;
  } else {
    return kLayersBefore[L::kIndex][layer];
  }
}
template <class L>
DEVICE bool is_of_kind(int layer) {
  return L::kCount == kLayers || layers_before<L>(layer + 1) > layers_before<L>(layer);
}
// Calls visit(L{}) with the one of these that the layer has.
template <class Visit, class... L>
DEVICE void visit_kind(Types<L...>, int layer, Visit visit) {
  static_cast<void>(((is_of_kind<L>(layer) && (visit(L{}), true)) || ...));
}

template <class Visit, class... L>
DEVICE void visit_all(Types<L...>, Visit visit) {
  (visit(L{}), ...);
}

// Where a layer begins within a block's stream. The LM head counts as layer kLayers.
template <class... L>
DEVICE u64 layer_offset(Types<L...>, int block, int layer) {
  return ((static_cast<u64>(layers_before<L>(layer)) * L::Stream::bytes(block)) + ...);
}
DEVICE u64 aligned_start(u64 bytes_before, int block) {
  return (bytes_before / kStreamAlignment + block) * kStreamAlignment;
}
template <class... L>
DEVICE u64 stream_start(Types<L...>, int block) {
  return aligned_start(((L::kCount * L::Stream::bytes_before(block)) + ... + Head::bytes_before(block)), block);
}

template <class F>
DEVICE u64 expert_bytes(int layer = 0) {
  return F::GateUp::bytes_before(kBlocks, layer) + F::Down::bytes_before(kBlocks, layer);
}
template <class F>
DEVICE u64 down_within_expert(int block, int layer = 0) {
  return F::GateUp::bytes_before(kBlocks, layer) + F::Down::bytes_before(block, layer);
}

// Offsets within `streams`.
template <class K, class F, bool Listed = kMixedFormats>
struct LayoutOf {
  const char* streams;

  DEVICE u64 start(int block) const { return stream_start(K{}, block); }
  DEVICE u64 bytes(int block) const { return layer_offset(K{}, block, kLayers) + Head::bytes(block); }
  DEVICE u64 layer(int block, int layer) const { return start(block) + layer_offset(K{}, block, layer); }
  DEVICE u64 expert(int layer, int expert) const {
    return start(kBlocks) + (layers_before<F>(layer) * F::kExperts + expert) * expert_bytes<F>();
  }
};
// With mixed matrices they follow no formula, so the host lists them at the start: for each block, where its layers and
// its rows of the head begin, and where those end; and then where each layer's experts begin.
template <class K, class F>
struct LayoutOf<K, F, true> {
  const char* streams;

  DEVICE u64 start(int block) const { return layer(block, 0); }
  DEVICE u64 bytes(int block) const { return layer(block, kLayers + 1) - start(block); }
  DEVICE u64 layer(int block, int layer) const { return view<u64>(streams + 8 * (block * (kLayers + 2) + layer)); }
  DEVICE u64 expert(int index, int expert) const { return layer(kBlocks, index) + expert * expert_bytes<F>(index); }
};
using Layout = LayoutOf<Kinds, Experts>;

template <class D>
DEVICE u64 drafter_start(int block) {
  return aligned_start(D::Fusion::bytes_before(block) + D::Pass::bytes_before(block), block);
}
template <class D>
DEVICE u64 drafter_expert_start(int expert) {
  return drafter_start<D>(kBlocks) + expert * expert_bytes<typename D::Ffn>();
}
