// Prefill's delta rule for one layer, from QKV's rows to what each head's queries read. Columns of a head's matrix
// don't depend on each other, so a warp takes 16 of them through all the tokens, and convolves for itself.
#pragma once
#include "delta_net/conv.cuh"
#include "delta_net/delta_rule.cuh"

struct DeltaPrefill {
  const u16* rows;  // [token][row of QKV]
  const u16* vectors;
  float* matrices;       // The layer's: see delta_net/state.cuh.
  const float* history;  // Many warps read each part of it, so the host moves it on.
  float* outputs;        // [token][head][value channel]
  int tokens;
};

// The inputs of the tokens that are fetched together.
template <class A>
struct Stretch {
  alignas(16) float turned[2][kDeltaTokens][A::kKeyDim];  // Queries, and keys.
  alignas(16) float values[kDeltaTokens][16];
  float strengths[kDeltaTokens];
  float decays[kDeltaTokens];
};

// One row of QKV on its way through the convolution.
template <class A>
struct ConvolvedRow {
  ConvWindow<A> window;
  ConvWeights<A> weights;

  DEVICE ConvolvedRow(const DeltaPrefill& job, int row)
      : window(view<ConvHistory<A>>(job.history), row), weights(view<MixerVectors<A>>(job.vectors), row) {}
  DEVICE float next(float input) {
    const float output = window.convolve(weights, input);
    window.push(input);
    return output;
  }
};

template <class A>
DEVICE void prefill_columns(const DeltaPrefill& job) {
  static_assert(sizeof(Stretch<A>) <= kDeltaSharedBytes && kDeltaTokens <= 32, "the plan miscounts shared memory");
  constexpr int kKeys = A::kKeyHeads * A::kKeyDim, kValues = A::kHeads * A::kValueDim;
  const auto& vectors = view<MixerVectors<A>>(job.vectors);
  auto& own = view<Stretch<A>>(ptx::shared_memory());
  const int head = ptx::block() / (A::kValueDim / 16), channel = lane() * 4 % A::kKeyDim;
  const int query_row = head / (A::kHeads / A::kKeyHeads) * A::kKeyDim + channel, key_row = query_row + kKeys;
  const int value_row = 2 * kKeys + ptx::block() * 16 + lane() % 16;
  ConvolvedRow<A> value(job, value_row);
  ConvolvedRow<A> turned[2][4] = {{{job, query_row}, {job, query_row + 1}, {job, query_row + 2}, {job, query_row + 3}},
                                  {{job, key_row}, {job, key_row + 1}, {job, key_row + 2}, {job, key_row + 3}}};
  KeptMatrix<A>& kept = (&view<KeptMatrix<A>>(job.matrices))[head];
  StateMatrix<A, false> matrix;
  matrix.load(kept);

  ROLLED for (int first = 0; first < job.tokens; first += kDeltaTokens) {
    const auto rows_of = [&](int i) {
      return job.rows + static_cast<u64>(lesser(first + i, job.tokens - 1)) * A::Qkv::kRows;
    };
    Words<2> raw[kDeltaTokens][2];
    u16 raw_values[kDeltaTokens];
    UNROLL for (int i = 0; i < kDeltaTokens; i++) {
      raw[i][0] = ptx::load_early<2>(rows_of(i) + query_row);
      raw[i][1] = ptx::load_early<2>(rows_of(i) + key_row);
      raw_values[i] = rows_of(i)[value_row];
    }
    if (lane() < kDeltaTokens) {
      const u16* scalars = rows_of(lane()) + A::kConvDim + kValues + head;
      own.strengths[lane()] = sigmoid(widen(scalars[0]));
      own.decays[lane()] = decay_of(vectors.decay_rate[head], widen(scalars[A::kHeads]) + vectors.step_bias[head]);
    }
    UNROLL for (int i = 0; i < kDeltaTokens; i++) {
      UNROLL for (int which = 0; which < 2; which++) {
        const bool exists = lane() * 4 < A::kKeyDim;
        Floats<4> x;
        UNROLL for (int j = 0; j < 4; j++) x.at[j] = exists ? turned[which][j].next(half_at(raw[i][which], j)) : 0;
        x = of_length(x, which ? 1 : A::kScoreScale);
        if (exists) view<Floats<4>>(own.turned[which][i] + channel) = x;
      }
      const float convolved = value.next(widen(raw_values[i]));
      if (lane() < 16) own.values[i][lane()] = convolved;
    }
    ptx::sync_warp();

    ROLLED for (int i = 0; i < lesser(kDeltaTokens, job.tokens - first); i++) {
      matrix.step(own.turned[1][i], view<Floats<4>>(own.values[i] + lane() % 4 * 4), own.strengths[i], own.decays[i]);
      const Floats<4> output = matrix.read(own.turned[0][i]);
      float* to = job.outputs + static_cast<u64>(first + i) * kValues + head * A::kValueDim + matrix.column();
      if (lane() < 4) view<Floats<4>>(to) = output;
    }
    ptx::sync_warp();
  }
  matrix.store(kept);
}

KERNEL(32) delta_prefill(BY_VALUE DeltaPrefill job) {
  visit_all(Mixers{}, [&](auto mixer) {
    if constexpr (decltype(mixer)::kRecurrent) prefill_columns<decltype(mixer)>(job);
  });
}
