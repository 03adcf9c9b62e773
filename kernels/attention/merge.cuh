// How attention's splits come together again. A few are merged by each block as it loads the output projection's
// input. A long context takes every block instead, and one more exchange, in which those splits are merged into one.
#pragma once
#include "attention/schedule.cuh"
#include "gemv/inputs.cuh"
#include "layers/vectors.cuh"

constexpr float kNothing = -1e30f;  // The score of no position at all. Finite, so that differences are numbers.

// Where a task publishes.
template <class A>
DEVICE Split<A>& split_mailbox(const State& state, int node, const Schedule<A>& schedule, int split) {
  MixerBuffers<A>& buffers = mixer_buffers<A>(state, node);
  return schedule.is_long() ? buffers.long_splits[split] : buffers.short_splits[schedule.short_index() + split];
}

// Eight channels of one head, in up to Count splits.
template <class A, int Count>
struct Parts {
  PendingLoad<4> output[Count];
  PendingLoad<1> lse[Count];
  bool wanted[Count];

  DEVICE void expect(int i, const Split<A>* split, int column, u32 tag, bool is_wanted) {
    wanted[i] = is_wanted;
    output[i].expect(split->output + column / 2, tag, is_wanted);
    lse[i].expect(split->lse[warp()] + column / A::kValueDim, tag, is_wanted);
  }
  DEVICE void poll() {
    poll_all(output);
    poll_all(lse);
  }
  DEVICE u32 check() { return check_all(output) | check_all(lse); }
  DEVICE float score(int i) const { return wanted[i] ? lse[i].value(0) : kNothing; }
  DEVICE float max_score() const {
    float top = score(0);
    UNROLL for (int i = 1; i < Count; i++) top = fmaxf(top, score(i));
    return top;
  }
  // Weighs the parts into `sums`, and returns the total weight.
  DEVICE float weigh(float top, float (&sums)[8]) const {
    float denominator = 0;
    UNROLL for (int i = 0; i < Count; i++) {
      const float weight = ptx::exp2(score(i) - top);
      denominator += weight;
      UNROLL for (int j = 0; j < 4; j++) {
        sums[2 * j] = fmaf(weight, Half::low(output[i].word(j)), sums[2 * j]);
        sums[2 * j + 1] = fmaf(weight, Half::high(output[i].word(j)), sums[2 * j + 1]);
      }
    }
    return denominator;
  }
};

// A warp takes eight channels, with its lanes across the splits. Few are needed, so nodes begin at different ones.
template <class A>
DEVICE void merge_long(State& state, int node, const Schedule<A>& schedule) {
  const int turn = node ? (state.warp + node) % kWarps : state.warp;
  ROLLED for (int column = (turn * kBlocks + ptx::block()) * 8; column < A::kHeads * A::kValueDim;
              column += kWarps * kBlocks * 8) {
    Parts<A, ceil_div(A::kLongSplits, 32)> parts;
    UNROLL for (int i = 0; i < ceil_div(A::kLongSplits, 32); i++) {
      const int split = i * 32 + lane();
      parts.expect(i, mixer_buffers<A>(state, node).long_splits + split, column, schedule.long_tag(),
                   split < A::kLongSplits);
    }
    receive(state, parts.output, parts.lse);
    float top = parts.max_score(), sums[8] = {};
    UNROLL for (int mask = 16; mask; mask /= 2) top = fmaxf(top, ptx::shuffle_xor(top, mask));
    const float scale = ptx::divide(1, warp_sum(parts.weigh(top, sums)));
    UNROLL for (float& sum : sums) sum = warp_sum(sum) * scale;
    Split<A>& whole = mixer_buffers<A>(state, node).short_splits[schedule.short_index()];
    if (lane() == 0) {
      UNROLL for (int j = 0; j < 4; j++) {
        publish(whole.output + column / 2 + j, pair_word(sums[2 * j], sums[2 * j + 1]), schedule.short_tag());
      }
    }
    if (lane() < kWarps && column % A::kValueDim == 0) {
      publish(whole.lse[lane()] + column / A::kValueDim, 0, schedule.short_tag());
    }
  }
}

// As M's input, from column `origin`. A split that a node lacks has a weight of 0, so `Count` changes no bit.
template <class M, int Count, class A, int Tokens>
DEVICE void load_splits(State& state, const Schedules<A, Tokens>& schedules, int origin) {
  using Mine = Cover<M, 8, Tokens>;
  constexpr int kTogether = Tokens > 1 && 2 * Count <= kMultiLoads ? 2 : 1;
  const int nodes = node_count<Tokens>(state);
  await_arrivals<A>(state, 0);  // Most blocks have no task, and arrive at once.
  ROLLED for (int load = 0; load < Mine::loads(nodes); load += kTogether) {
    Piece pieces[kTogether];
    Parts<A, Count> parts[kTogether];
    UNROLL for (int n = 0; n < kTogether; n++) {
      const Piece& piece = pieces[n] = Mine::piece(load + n, nodes);
      const Schedule<A> schedule = schedules.of(piece.vector);
      const Split<A>* splits = mixer_buffers<A>(state, piece.vector).short_splits + schedule.short_index();
      UNROLL for (int i = 0; i < Count; i++) {
        parts[n].expect(i, splits + i, origin + piece.column, schedule.short_tag(),
                        piece.exists && i < schedule.merged_splits());
      }
    }
    receive(state, parts);
    UNROLL for (int n = 0; n < kTogether; n++) {
      if (n > 0 && load + n >= Mine::loads(nodes)) break;
      float sums[8] = {};
      const float scale = ptx::divide(M::kInputScale, parts[n].weigh(parts[n].max_score(), sums));
      Words<4> x;
      UNROLL for (int j = 0; j < 4; j++) x.at[j] = Half::pack(sums[2 * j] * scale, sums[2 * j + 1] * scale);
      if (pieces[n].exists) view<Words<4>>(input_of<Tokens>(pieces[n].vector) + pieces[n].column) = x;
    }
  }
}

// Every block waits on this code, so it is compiled for a few counts and pays only for about the splits in use.
template <class M, class A, int Tokens, int Count = A::kShortSplits>
DEVICE Unscaled load_attention(State& state, const Schedules<A, Tokens>& schedules, int splits, int origin = 0) {
  if constexpr (Count > 2) {
    if (splits <= Count - 2) return load_attention<M, A, Tokens, Count - 2>(state, schedules, splits, origin);
  }
  load_splits<M, Count>(state, schedules, origin);
  return {};
}

// Where the heads are wide or gated, the blocks share the merging instead, and one more exchange takes the result to
// the output projection. A thread takes eight channels of a node.
template <class A, int Tokens>
DEVICE void publish_merged(State& state, const Schedules<A, Tokens>& schedules, const MixerVectors<A>& vectors) {
  constexpr int kPieces = A::Out::kColumns / 8, kOwn = ceil_div(kPieces, kBlocks);
  const int items = node_count<Tokens>(state) * kOwn;
  ROLLED for (int first = state.warp * 32; first < items; first += kThreads) {
    const int item = lesser(first + lane(), items - 1), node = Tokens == 1 ? 0 : item / kOwn;
    const int column = (ptx::block() * kOwn + item - node * kOwn) * 8;
    const bool exists = first + lane() < items && column < A::Out::kColumns;
    const Schedule<A> schedule = schedules.of(node);
    MixerBuffers<A>& buffers = mixer_buffers<A>(state, node);
    const u32 tag = mixer_tag<A>(state, node);
    Parts<A, A::kShortSplits> parts;
    UNROLL for (int i = 0; i < A::kShortSplits; i++) {
      parts.expect(i, buffers.short_splits + schedule.short_index() + i, column, schedule.short_tag(),
                   exists && i < schedule.merged_splits());
    }
    const int gate_row = A::Qkv::kRows - A::Out::kColumns + column;
    Words<4> biases = {};
    if (A::kGated && A::kQkvBias && exists) biases = ptx::load_early<4>(vectors.qkv_bias + gate_row);
    PendingLoad<4> gates[2];
    UNROLL for (int i = 0; i < 2; i++) gates[i].expect(buffers.qkv + gate_row + 4 * i, tag, A::kGated && exists);
    receive(state, parts.output, parts.lse, gates);
    float sums[8] = {};
    const float scale = ptx::divide(A::Out::kInputScale, parts.weigh(parts.max_score(), sums));
    UNROLL for (int i = 0; i < 8; i++) sums[i] *=
        A::kGated ? scale * sigmoid(gates[i / 4].value(i % 4) + half_at(biases, i)) : scale;
    UNROLL for (int j = 0; j < 4; j++) {
      if (exists) publish_mixed<A>(state, node, column + 2 * j, sums[2 * j], sums[2 * j + 1]);
    }
  }
}
