// A node's query, key and value for one head, in one warp: bias, QK norm and RoPE.
#pragma once
#include "attention/head_vector.cuh"
#include "layers/vectors.cuh"

constexpr int kQuery = 0, kKey = 1, kValue = 2;

// Where a head's part lies among QKV's rows.
template <class A>
DEVICE int head_start(int part, int head) {
  return (head + (part > kQuery) * A::kHeads + (part == kValue && !A::kVFromK) * A::kKvHeads) * A::kHeadDim;
}

// A node's row of the layer's RoPE table: monokernel/backends/cuda/rope.py lays that out.
template <class A>
DEVICE const float* rope_row(const State& state, int layer, int node, int position) {
  if (A::kDrafts) return state.launch.draft_rope + static_cast<u64>(position) * A::kRopeDim;
  const bool is_long = kLongRope && state.launch.sequences[shared().tree.nodes[node].sequence].long_rope;
  const int start = is_long * (kRopePitch / 2) + (kRopes > 1 ? kRopeStarts[layer] : 0);
  return state.launch.rope + static_cast<u64>(position) * kRopePitch + start;
}

// What a position does to the heads.
template <class A>
struct Positional {
  typename HeadVector<A::kHeadDim>::Angles angles;
  float query_factor;

  DEVICE explicit Positional(const float* row)
      : angles(row), query_factor(A::kQueryGrowth ? ptx::from_bits(ptx::load_early<1>(row + A::kHeadDim).at[0]) : 1) {}
};

// What turns QKV's rows into one part of a head. It is loaded while they are on their way.
template <class A>
struct HeadFinisher {
  using Vector = HeadVector<A::kHeadDim>;
  Positional<A> positional;
  typename Vector::template Weights<u16> bias;
  typename Vector::template Weights<typename A::Norm> norm;

  DEVICE HeadFinisher(const Positional<A>& positional, const MixerVectors<A>& vectors, int part, int head,
                      bool wanted = true)
      : positional(positional) {
    if (A::kQkvBias && wanted) bias = Vector::load(vectors.qkv_bias + head_start<A>(part, head));
    if (A::kQkNorm && wanted && part < kValue) norm = Vector::load(part == kKey ? vectors.k_norm : vectors.q_norm);
  }
  DEVICE void finish(Vector& vector, int part) const {
    UNROLL for (int i = 0; i < 2 * Vector::kPairs; i++) {
      if (A::kQkvBias) vector.at[i] += bias.at(i);
    }
    if (A::kQkNorm && part < kValue) vector.normalise(norm, A::kRmsEps);
    if (A::kVNorm && part == kValue) vector.scale(vector.inverse_rms(A::kRmsEps));
    if (part < kValue) vector.turn(positional.angles);
    if (A::kQueryGrowth && part == kQuery) vector.scale(positional.query_factor);
    if constexpr (A::kCentredPairs > 0) {  // See monokernel/model/kv.py.
      UNROLL for (int i = 0; i < 2 * Vector::kPairs; i++) {
        const int pair = Vector::channel(i / 4 * 2) + i % 2;
        if (part == kKey && pair >= A::kHeadDim / 2 - A::kCentredPairs) vector.at[i] -= bias.at(i);
      }
    }
    if (part != kQuery) vector.round(Kv<A>{});
  }
};

// For heads of up to 128 channels, whose three parts one warp takes together.
template <class A>
struct NewToken {
  using Vector = HeadVector<A::kHeadDim>;
  Vector query, key, value;

  // The query means nothing unless `WithQuery`, nor the key and the value unless `with_kv`.
  template <bool WithQuery>
  DEVICE void receive_head(State& state, const MixerVectors<A>& vectors, int layer, int node, int position, int head,
                           int kv_head, bool with_kv) {
    const Positional<A> positional(rope_row<A>(state, layer, node, position));
    const HeadFinisher<A> finishers[3] = {{positional, vectors, kQuery, head, WithQuery},
                                          {positional, vectors, kKey, kv_head},
                                          {positional, vectors, kValue, kv_head}};
    PendingLoad<2> pending[6];
    UNROLL for (int i = 0; i < 6; i++) {
      pending[i].expect(
          mixer_buffers<A>(state, node).qkv + head_start<A>(i / 2, i < 2 ? head : kv_head) + Vector::channel(i % 2),
          mixer_tag<A>(state, node), i < 2 ? WithQuery : with_kv);
    }
    receive(state, pending);

    const auto finish = [&](Vector& vector, int part) {
      UNROLL for (int i = 0; i < 4; i++) vector.at[i] = pending[2 * part + i / 2].value(i % 2);
      finishers[part].finish(vector, part);
    };
    if (WithQuery) finish(query, kQuery);
    finish(key, kKey);
    finish(value, kValue);
  }

  // Leaves the key and the value for the node's descendants. In a bundle its ancestors weigh the value by 0, which
  // would not hide a NaN, so such a value spoils the key instead.
  template <bool Bundled>
  DEVICE void share(KvCode<A> (&to)[2][A::kHeadDim]) const {
    float zero = 0;
    UNROLL for (int i = 0; i < 4; i++) zero += half_at(Words<2>{value.pair(0), value.pair(1)}, i) * 0;
    const bool spoilt = Bundled && ptx::warp_any(zero != 0);
    const float nan = ptx::from_bits(~0u);
    (spoilt ? Vector{{nan, nan, nan, nan}} : key).store(Kv<A>{}, to[0]);
    (spoilt ? Vector{} : value).store(Kv<A>{}, to[1]);
  }
};
