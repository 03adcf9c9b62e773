// One head's query, key or value, in one warp.
#pragma once
#include "attention/kv_format.cuh"
#include "comm/mailbox.cuh"

// In each stretch, a lane holds a pair of channels from each half of the head, so that RoPE needs no other lane. Lanes
// past the head's end repeat the last one.
template <int Width>
struct HeadVector {
  static_assert(Width % 4 == 0 && Width <= 512, "see the plan");
  static constexpr int kStretches = Width <= 128 ? 1 : Width <= 256 ? 2 : 4;
  static constexpr int kPairs = 2 * kStretches;
  using Halves = Words<kPairs>;
  float at[2 * kPairs];

  static DEVICE bool active(int stretch = 0) { return stretch * 32 + lane() < Width / 4; }
  static DEVICE int channel(int pair) {
    return pair % 2 * (Width / 2) + lesser(pair / 2 * 32 + lane(), Width / 4 - 1) * 2;
  }
  template <class Weight>
  struct Weights {
    NormWeights<const Weight*, 2> pairs[kPairs];

    DEVICE float at(int i) const { return pairs[i / 2].at(i % 2); }
  };
  template <class Weight>
  static DEVICE Weights<Weight> load(const Weight* from) {
    Weights<Weight> weights;
    UNROLL for (int i = 0; i < kPairs; i++) weights.pairs[i].load(from, channel(i));
    return weights;
  }
  static DEVICE Halves read(const u16* from) {
    Halves halves;
    UNROLL for (int i = 0; i < kPairs; i++) halves.at[i] = view<u32>(from + channel(i));
    return halves;
  }
  // From a mailbox of FP32 values.
  static DEVICE HeadVector received(State& state, const u32* from, u32 tag) {
    PendingLoad<2> pending[kPairs];
    UNROLL for (int i = 0; i < kPairs; i++) pending[i].expect(from + channel(i), tag);
    receive(state, pending);
    HeadVector vector;
    UNROLL for (int i = 0; i < 2 * kPairs; i++) vector.at[i] = pending[i / 2].value(i % 2);
    return vector;
  }

  // This lane's share of it.
  DEVICE float dot(const HeadVector& other) const {
    float shares[kStretches] = {};
    UNROLL for (int i = 0; i < 2 * kPairs; i++) shares[i / 4] = fmaf(at[i], other.at[i], shares[i / 4]);
    UNROLL for (int i = 0; i < kStretches; i++) shares[i] = active(i) ? shares[i] : 0;
    return tree_sum<kStretches>(shares);
  }
  DEVICE float inverse_rms(float eps) const { return ptx::rsqrt(fmaf(warp_sum(dot(*this)), 1.0f / Width, eps)); }
  DEVICE void scale(float factor) { UNROLL for (float& value : at) value *= factor; }
  template <class Weight>
  DEVICE void normalise(const Weights<Weight>& weights, float eps) {
    const float factor = inverse_rms(eps);
    UNROLL for (int i = 0; i < 2 * kPairs; i++) at[i] *= factor * weights.at(i);
  }

  struct Angles {
    Words<4> of_stretch[kStretches];

    // `row` is one position's: [pair][cos, sin].
    DEVICE explicit Angles(const float* row) {
      UNROLL for (int i = 0; i < kStretches; i++) of_stretch[i] = ptx::load_early<4>(row + 2 * channel(2 * i));
    }
  };
  DEVICE void turn(const Angles& angles) {
    UNROLL for (int n = 0; n < kPairs; n++) {
      const Words<4>& both = angles.of_stretch[n / 2];
      const int i = n / 2 * 4 + n % 2;
      const float cos = ptx::from_bits(both.at[n % 2 * 2]), sin = ptx::from_bits(both.at[n % 2 * 2 + 1]), low = at[i];
      at[i] = fmaf(low, cos, -at[2 + i] * sin);
      at[2 + i] = fmaf(at[2 + i], cos, low * sin);
    }
  }

  DEVICE u32 pair(int i) const { return Half::pack(at[2 * i], at[2 * i + 1]); }
  DEVICE void store(u16* to) const { UNROLL for (int i = 0; i < kPairs; i++) view<u32>(to + channel(i)) = pair(i); }
  // Every use of a key or a value comes after this, so it is the same whether it is new, an ancestor's or cached.
  template <class Format>
  DEVICE void round(Format) {
    UNROLL for (float& value : at) value = Format::round(value);
  }
  template <class Format>
  DEVICE void store(Format, typename Format::Code* to) const {
    UNROLL for (int i = 0; i < kPairs; i++) Format::store_pair(to + channel(i), at[2 * i], at[2 * i + 1]);
  }
  // With the two middle words of every four swapped, as the weights are.
  template <class Format>
  DEVICE void store_as_operand(Format, u16* to) const {
    UNROLL for (int i = 0; i < kPairs; i++) {
      const int own = channel(i);
      view<u32>(to + (own & ~6) + (own & 2) * 2 + (own & 4) / 2) = Format::Operand::pack(at[2 * i], at[2 * i + 1]);
    }
  }
};
