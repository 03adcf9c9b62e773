// Multi-head latent attention (MLA), absorbed: wide attention with one KV head, whose key is the latent and then the
// shared RoPE channels, and whose value is the latent again. Each head's queries are first carried into the latent, and
// its output back out, by block-diagonal GEMVs. monokernel/reference/latent.py is its reference.
#pragma once
#include "attention/attention.cuh"
#include "gemv/gemv.cuh"
#include "gemv/rmsnorm.cuh"

// A head's plain channels, and then those that RoPE turns.
template <class A>
DEVICE u32* query_of(const State& state, int node, int head) {
  MixerBuffers<A>& buffers = mixer_buffers<A>(state, node);
  return (A::kQRank ? buffers.queries : buffers.qkv) + head * (A::kPlainDim + A::kRopeDim);
}

template <class A>
struct LatentHeads {
  using Latent = HeadVector<A::kValueDim>;
  using Turned = HeadVector<A::kRopeDim>;

  static DEVICE void query(State& state, const MixerVectors<A>&, int layer, int node, int position, int head, u16* to) {
    turned(state, query_of<A>(state, node, head) + A::kPlainDim, layer, node, position)
        .store_as_operand(Kv<A>{}, to + A::kValueDim);
    const u32* absorbed = mixer_buffers<A>(state, node).absorbed + head * A::kValueDim;
    Latent::received(state, absorbed, mixer_tag<A>(state, node)).store_as_operand(Kv<A>{}, to);
  }
  static DEVICE void cached(State& state, const MixerVectors<A>& vectors, int layer, int node, int position, int, int,
                            KvCode<A>* to) {
    const u32* from = mixer_buffers<A>(state, node).qkv + A::Qkv::kRows - A::kHeadDim;
    const auto norm = Latent::load(vectors.k_norm);
    Latent latent = Latent::received(state, from, mixer_tag<A>(state, node));
    latent.normalise(norm, A::kLatentEps);
    latent.round(Kv<A>{});
    latent.store(Kv<A>{}, to);
    Turned rest = turned(state, from + A::kValueDim, layer, node, position);
    rest.round(Kv<A>{});
    rest.store(Kv<A>{}, to + A::kValueDim);
  }

 private:
  static DEVICE Turned turned(State& state, const u32* from, int layer, int node, int position) {
    const typename Turned::Angles angles(rope_row<A>(state, layer, node, position));
    Turned vector = Turned::received(state, from, mixer_tag<A>(state, node));
    vector.turn(angles);
    return vector;
  }
};

// FP32 values in a mixer's mailboxes, as a source for load_normed. `first` is where the first node's begin.
template <class A>
struct Posted {
  const u32* first;

  DEVICE void await(State&) const { sync_consumers(); }  // The GEMV before may still be reading Shared::squares.
  template <int Tokens, int Count, class PieceOf>
  DEVICE void fetch(State& state, int node, PendingLoad<4> (&pending)[Count], PieceOf piece_of) const {
    const u32* from = first + node * (sizeof(node_buffers<A>(state, 0)) / 4);
    UNROLL for (int i = 0; i < Count; i++) pending[i].expect(from + piece_of(i).column, mixer_tag<A>(state, node),
                                                             piece_of(i).exists);
    receive(state, pending);
  }
};

template <class A, int Tokens>
DEVICE void project_queries(State& state, const MixerVectors<A>& vectors) {
  if constexpr (A::kQRank > 0) {
    using QUp = typename A::QUp;
    gemv<QUp, Tokens>(
        state,
        [&](int) { return load_normed<QUp, Tokens>(state, Posted<A>{mixer_buffers<A>(state, 0).qkv}, vectors.q_norm); },
        [&](int node, int index, const float* sums) {
          const float value = sums[0] * inverse_rms<A::kQRank>(node, A::kLatentEps);
          publish(query_of<A>(state, node, 0) + QUp::first(ptx::block()) + index, ptx::bits(value),
                  mixer_tag<A>(state, node));
        });
  }
  using KUp = typename A::KUp;
  const Posted<A> plain = {query_of<A>(state, 0, KUp::head(ptx::block()))};
  gemv<KUp, Tokens>(
      state, [&](int) { return load_normed<KUp, Tokens>(state, plain, Unweighted{}); },
      [&](int node, int index, const float* sums) {
        const int row = KUp::stored_row(KUp::first(ptx::block()) + index);
        u32* to = mixer_buffers<A>(state, node).absorbed + row;
        if (KUp::is_own(ptx::block(), index)) publish(to, ptx::bits(sums[0]), mixer_tag<A>(state, node));
      });
}

template <class A, int Tokens>
DEVICE void project_values(State& state, const Schedules<A, Tokens>& schedules) {
  using VUp = typename A::VUp;
  const int splits = schedules.max_merged_splits();
  gemv<VUp, Tokens>(
      state, [&](int) { return load_attention<VUp>(state, schedules, splits, VUp::head(ptx::block()) * A::kValueDim); },
      [&](int node, int index, const float* sums) {
        const int row = VUp::stored_row(VUp::first(ptx::block()) + index);
        constexpr float kScale = A::Out::kInputScale;
        if (VUp::is_own(ptx::block(), index)) publish_mixed<A>(state, node, row, sums[0] * kScale, sums[1] * kScale);
      });
}
