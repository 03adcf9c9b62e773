// A delta net's second stage. A task is one value head of one sequence: the block takes its matrix into registers, and
// that sequence's nodes through it in turn. monokernel/reference/delta_net.py is its reference.
#pragma once
#include "delta_net/state.cuh"
#include "layers/vectors.cuh"

// By node.
template <class A>
struct DeltaScratch {
  Update<A> updates[kStepTokens];
  alignas(16) float queries[kStepTokens][A::kKeyDim];
  alignas(16) float values[kStepTokens][A::kValueDim];
  alignas(16) float outputs[kStepTokens][A::kValueDim];
  float strengths[kStepTokens];
};

template <class A>
DEVICE DeltaScratch<A>& delta_scratch() {
  static_assert(sizeof(DeltaScratch<A>) <= kAttentionBytes, "the plan miscounts shared memory");
  return view<DeltaScratch<A>>(shared().attention);
}

DEVICE float softplus(float x) {
  const float small =
      ptx::exp2(-fabsf(x) * kLog2E);  // Beside 1 it would lose its bits, and a long memory rests on them.
  const float series = small * fmaf(small, fmaf(small, 1.0f / 3, -0.5f), 1);
  return (x > 0 ? x : 0) + (small < 0.02f ? series : ptx::log2(1 + small) * (1 / kLog2E));
}
DEVICE float decay_of(float rate, float step) { return ptx::exp2(-kLog2E * rate * softplus(step)); }

DEVICE Floats<4> values_of(const PendingLoad<4>& one) {
  return {one.value(0), one.value(1), one.value(2), one.value(3)};
}
// For a whole warp, whose lanes each have four channels, or zeros.
DEVICE float sum_of_squares(const Floats<4>& x) {
  float sum = 0;
  UNROLL for (float value : x.at) sum = fmaf(value, value, sum);
  return warp_sum(sum);
}
DEVICE Floats<4> of_length(Floats<4> x, float length) {
  const float scale = ptx::rsqrt(sum_of_squares(x) + 1e-6f) * length;
  UNROLL for (float& value : x.at) value *= scale;
  return x;
}

// For one warp. Leaves a node's inputs in shared memory, and returns this lane's gates.
template <class A>
DEVICE Floats<4> receive_inputs(State& state, const MixerVectors<A>& vectors, int node, int head) {
  constexpr int kKeys = A::kKeyHeads * A::kKeyDim, kValues = A::kHeads * A::kValueDim;
  const u32* from = mixer_buffers<A>(state, node).qkv;
  const u32 tag = mixer_tag<A>(state, node);
  const int channel = lane() * 4, key_head = head / (A::kHeads / A::kKeyHeads);
  const float rate = vectors.decay_rate[head], bias = vectors.step_bias[head];
  PendingLoad<4> turned[2], values[2];  // The query and the key; the value and the gates.
  PendingLoad<1> scalars[2];            // The write's strength, and the time step.
  UNROLL for (int i = 0; i < 2; i++) {
    turned[i].expect(from + i * kKeys + key_head * A::kKeyDim + channel, tag, channel < A::kKeyDim);
    values[i].expect(from + 2 * kKeys + i * kValues + head * A::kValueDim + channel, tag, channel < A::kValueDim);
    scalars[i].expect(from + A::kConvDim + kValues + i * A::kHeads + head, tag);
  }
  receive(state, turned, values, scalars);

  DeltaScratch<A>& to = delta_scratch<A>();
  UNROLL for (int i = 0; i < 2; i++) {
    const Floats<4> unit = of_length(values_of(turned[i]), i ? 1 : A::kScoreScale);
    if (channel < A::kKeyDim) view<Floats<4>>((i ? to.updates[node].key : to.queries[node]) + channel) = unit;
  }
  if (channel < A::kValueDim) view<Floats<4>>(to.values[node] + channel) = values_of(values[0]);
  if (lane() == 0) {
    to.strengths[node] = sigmoid(scalars[0].value(0));
    to.updates[node].decay = decay_of(rate, scalars[1].value(0) + bias);
  }
  return values_of(values[1]);
}

template <class A>
DEVICE void step_matrix(StateMatrix<A>& matrix, int node) {
  DeltaScratch<A>& own = delta_scratch<A>();
  Update<A>& update = own.updates[node];
  const Floats<4> write =
      matrix.step(update.key, view<Floats<4>>(own.values[node] + matrix.column()), own.strengths[node], update.decay);
  const Floats<4> output = matrix.read(own.queries[node]);
  if (lane() < 4 && matrix.owned()) {
    view<Floats<4>>(update.write + matrix.column()) = write;
    view<Floats<4>>(own.outputs[node] + matrix.column()) = output;
  }
}

// A parent comes before its children. Where the tree branches, the matrix begins again from the root's.
template <class A>
DEVICE void step_drafts(const State& state, StateMatrix<A>& matrix, int sequence, const KeptMatrix<A>& kept) {
  ROLLED for (int own = state.launch.count, last = sequence; own < state.nodes; own++) {
    const Node& node = shared().tree.nodes[own];
    const int depth = broadcast(node.depth);
    if (broadcast(node.sequence) != sequence) continue;
    if (broadcast(node.ancestor(depth - 1)) != last) {
      ptx::sync_warp();
      matrix.load(kept);
      ROLLED for (int above = 1; above < depth; above++) matrix.apply(delta_scratch<A>().updates[node.ancestor(above)]);
    }
    step_matrix(matrix, last = own);
  }
}

// For one warp: the norm of the head's output, and its gates.
template <class A>
DEVICE void publish_output(const State& state, const MixerVectors<A>& vectors, int node, int head,
                           const Floats<4>& gates) {
  const int channel = lane() * 4;
  const bool exists = channel < A::kValueDim;
  Floats<4> x = exists ? view<Floats<4>>(delta_scratch<A>().outputs[node] + channel) : Floats<4>{};
  const float scale = ptx::rsqrt(fmaf(sum_of_squares(x), 1.0f / A::kValueDim, A::kRmsEps)) * A::Out::kInputScale;
  if (!exists) return;
  UNROLL for (int i = 0; i < 4; i++) {
    x.at[i] *= scale * widen(vectors.head_norm[channel + i]) * (gates.at[i] * sigmoid(gates.at[i]));
  }
  UNROLL for (int i = 0; i < 4; i += 2)
      publish_mixed<A>(state, node, head * A::kValueDim + channel + i, x.at[i], x.at[i + 1]);
}

template <class A, int Tokens>
DEVICE void prefetch_matrices(const State& state, const MixerVectors<A>& vectors, int layer) {
  for_own_heads<A, Tokens>(state, layer, [&](int sequence, int head) {
    StateMatrix<A>::prefetch(kept_matrix<A>(state, sequence, layer, head));
    ptx::prefetch_line(vectors.head_norm + lane() * 4 % A::kValueDim);
  });
}

// Warp n receives and publishes for node n.
template <class A, int Tokens>
DEVICE void apply_delta_rule(State& state, const MixerVectors<A>& vectors, int layer) {
  for_own_heads<A, Tokens>(state, layer, [&](int sequence, int head) {
    const int node = state.warp;
    const bool leads =
        node < node_count<Tokens>(state) && (Tokens == 1 || broadcast(shared().tree.nodes[node].sequence) == sequence);
    auto& kept = kept_matrix<A>(state, sequence, layer, head);
    StateMatrix<A> matrix;
    matrix.load(kept);
    const Floats<4> gates = leads ? receive_inputs<A>(state, vectors, node, head) : Floats<4>{};
    sync_consumers();
    step_matrix(matrix, sequence);
    if constexpr (Tokens > 1) {
      matrix.store(kept);
      step_drafts(state, matrix, sequence, kept);
    }
    sync_consumers();
    if (leads) publish_output<A>(state, vectors, node, head, gates);
    if constexpr (Tokens == 1) {
      matrix.store(kept);
    } else if (leads && node != sequence) {
      const Words<4>* from = &view<Words<4>>(&delta_scratch<A>().updates[node]);
      Words<4>* to = &view<Words<4>>(&draft_log<A>(state, layer).updates[head][node]);
      UNROLL for (u32 i = 0; i < sizeof(Update<A>) / 16; i += 32) {
        if (i + lane() < sizeof(Update<A>) / 16) to[i + lane()] = from[i + lane()];
      }
    }
    sync_consumers();  // The next task or stage reuses this shared memory.
  });
}
