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

// A sequence's cache has the recurrent states, and then a stack of layers for each shape that they cache.
template <class A>
DEVICE u16* stack_in(u16* cache, int context) {
  return cache + 2ull * kStateValues + static_cast<u64>(A::Stack::kValuesBefore) * context;
}

// Where a layer begins within a block's stream. The LM head counts as layer kLayers.
template <class... L>
DEVICE u64 layer_offset(Types<L...>, int block, int layer) {
  return ((static_cast<u64>(layers_before<L>(layer)) * L::Stream::bytes(block)) + ...);
}
DEVICE u64 stream_bytes(int block) { return layer_offset(Kinds{}, block, kLayers) + Head::bytes(block); }

DEVICE u64 aligned_start(u64 bytes_before, int block) {
  return (bytes_before / kStreamAlignment + block) * kStreamAlignment;
}
template <class... L>
DEVICE u64 stream_start(Types<L...>, int block) {
  return aligned_start(((L::kCount * L::Stream::bytes_before(block)) + ... + Head::bytes_before(block)), block);
}
DEVICE u64 stream_start(int block) { return stream_start(Kinds{}, block); }

template <class F>
DEVICE u64 expert_bytes() {
  return Matrices<typename F::GateUp, typename F::Down>::bytes_before(kBlocks);
}
DEVICE u64 expert_start(int layer, int expert) {
  return stream_start(kBlocks) + (layers_before<Experts>(layer) * Experts::kExperts + expert) * expert_bytes<Experts>();
}
template <class F>
DEVICE u64 down_within_expert(int block) {
  return F::GateUp::bytes_before(kBlocks) + F::Down::bytes_before(block);
}

template <class D>
DEVICE u64 drafter_start(int block) {
  return aligned_start(D::Fusion::bytes_before(block) + D::Pass::bytes_before(block), block);
}
template <class D>
DEVICE u64 drafter_expert_start(int expert) {
  return drafter_start<D>(kBlocks) + expert * expert_bytes<typename D::Ffn>();
}
