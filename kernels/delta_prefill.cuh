// Prefill's delta rule for one layer, from QKV's rows to what each head's queries read. Columns of a head's matrix
// don't depend on each other, so a warp takes 16 of them through all the tokens. A block has two such warps, and three
// that convolve the next stretch of its queries, keys and values meanwhile.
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

constexpr int kMatrixWarps = 2, kBlockColumns = 16 * kMatrixWarps;
static_assert(kDeltaThreads == 32 * (kMatrixWarps + 3), "arguments.py is out of step");

// The inputs of the tokens that are fetched together.
template <class A>
struct Stretch {
  alignas(16) float turned[2][kDeltaTokens][A::kKeyDim];  // Queries, and keys.
  alignas(16) float values[kDeltaTokens][kBlockColumns];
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
DEVICE int own_head() {
  return ptx::block() / (A::kValueDim / kBlockColumns);
}
// Past the end, the last token's.
template <class A>
DEVICE const u16* rows_of(const DeltaPrefill& job, int token) {
  return job.rows + static_cast<u64>(lesser(token, job.tokens - 1)) * A::Qkv::kRows;
}

// Every warp calls work(first token, its stretch) for each, and meets the others there: after filling it, or before
// reading it. There are two, so a stretch is filled while the one before is read.
template <class A, bool Fills, class Work>
DEVICE void for_stretches(const DeltaPrefill& job, Work work) {
  static_assert(2 * sizeof(Stretch<A>) <= kDeltaSharedBytes && kDeltaTokens <= 32, "the plan miscounts shared memory");
  ROLLED for (int turn = 0; turn * kDeltaTokens < job.tokens; turn++) {
    if (!Fills) ptx::sync_first<kDeltaThreads>();
    work(turn * kDeltaTokens, view<Stretch<A>[2]>(ptx::shared_memory())[turn % 2]);
    if (Fills) ptx::sync_first<kDeltaThreads>();
  }
}

template <class A>
DEVICE void convolve_turned(const DeltaPrefill& job, bool keys) {
  const bool exists = lane() * 4 < A::kKeyDim;
  const int channel = lane() * 4 % A::kKeyDim;
  const int row = (keys * A::kKeyHeads + own_head<A>() / (A::kHeads / A::kKeyHeads)) * A::kKeyDim + channel;
  ConvolvedRow<A> rows[4] = {{job, row}, {job, row + 1}, {job, row + 2}, {job, row + 3}};
  Words<2> raw[kDeltaTokens];
  UNROLL for (int i = 0; i < kDeltaTokens; i++) raw[i] = ptx::load_early<2>(rows_of<A>(job, i) + row);
  for_stretches<A, true>(job, [&](int first, Stretch<A>& own) {
    Floats<4> x[kDeltaTokens];
    UNROLL for (int i = 0; i < kDeltaTokens; i++) {
      UNROLL for (int j = 0; j < 4; j++) x[i].at[j] = exists ? rows[j].next(half_at(raw[i], j)) : 0;
      raw[i] = ptx::load_early<2>(rows_of<A>(job, first + kDeltaTokens + i) + row);
    }
    UNROLL for (Floats<4>& one : x) one = of_length(one, keys ? 1 : A::kScoreScale);
    UNROLL for (int i = 0; i < kDeltaTokens; i++) {
      if (exists) view<Floats<4>>(own.turned[keys][i] + channel) = x[i];
    }
  });
}

// And works out the gates.
template <class A>
DEVICE void convolve_values(const DeltaPrefill& job) {
  const auto& vectors = view<MixerVectors<A>>(job.vectors);
  const int head = own_head<A>();
  const int row = 2 * A::kKeyHeads * A::kKeyDim + ptx::block() * kBlockColumns + lane();
  const float rate = vectors.decay_rate[head], bias = vectors.step_bias[head];
  ConvolvedRow<A> value(job, row);
  for_stretches<A, true>(job, [&](int first, Stretch<A>& own) {
    const u16* scalars = rows_of<A>(job, first + lane() % kDeltaTokens) + A::kConvDim + A::kHeads * A::kValueDim + head;
    const float strength = widen(scalars[0]), step = widen(scalars[A::kHeads]);
    float x[kDeltaTokens];
    UNROLL for (int i = 0; i < kDeltaTokens; i++) x[i] = widen(rows_of<A>(job, first + i)[row]);
    UNROLL for (int i = 0; i < kDeltaTokens; i++) own.values[i][lane()] = value.next(x[i]);
    if (lane() < kDeltaTokens) {
      own.strengths[lane()] = sigmoid(strength);
      own.decays[lane()] = decay_of(rate, step + bias);
    }
  });
}

template <class A>
DEVICE void step_columns(const DeltaPrefill& job) {
  KeptMatrix<A>& kept = (&view<KeptMatrix<A>>(job.matrices))[own_head<A>()];
  StateMatrix<A, kMatrixWarps> matrix;
  matrix.load(kept);
  float* outputs = job.outputs + own_head<A>() * A::kValueDim + matrix.column();
  for_stretches<A, false>(job, [&](int first, const Stretch<A>& own) {
    const auto take = [&](int i) {
      const auto value = view<Floats<4>>(own.values[i] + matrix.column() % kBlockColumns);
      matrix.step(own.turned[1][i], value, own.strengths[i], own.decays[i]);
      const Floats<4> output = matrix.read(own.turned[0][i]);
      if (lane() < 4) view<Floats<4>>(outputs + static_cast<u64>(first + i) * A::kHeads * A::kValueDim) = output;
    };
    // Four at a time, so that one token's reading hides in the next one's waits.
    const int count = lesser(kDeltaTokens, job.tokens - first);
    ROLLED for (int i = 0; i + 4 <= count; i += 4) { UNROLL for (int j = 0; j < 4; j++) take(i + j); }
    ROLLED for (int i = count / 4 * 4; i < count; i++) take(i);
  });
  matrix.store(kept);
}

KERNEL(kDeltaThreads) delta_prefill(BY_VALUE DeltaPrefill job) {
  visit_all(Mixers{}, [&](auto mixer) {
    using A = decltype(mixer);
    if constexpr (A::kRecurrent) {
      const int role = ptx::uniform_warp() - kMatrixWarps;
      if (role < 0) return step_columns<A>(job);
      role < 2 ? convolve_turned<A>(job, role) : convolve_values<A>(job);
    }
  });
}
