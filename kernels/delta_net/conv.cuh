// A delta net's first stage: QKV, and the causal convolution over its first kConvDim rows. The block that has a row
// convolves it, before the exchange.
#pragma once
#include "delta_net/state.cuh"
#include "layers/qkv.cuh"

// This block's rows that are convolved.
template <class A>
DEVICE int conv_rows() {
  return greater(0, lesser(A::Qkv::rows(ptx::block()), A::kConvDim - A::Qkv::first(ptx::block())));
}

template <class A>
struct ConvWeights {
  float at[A::kConvWidth];

  DEVICE ConvWeights(const MixerVectors<A>& vectors, int row) {
    UNROLL for (int i = 0; i < A::kConvWidth; i++) at[i] = widen(vectors.conv[i][row]);
  }
};

template <class A>
struct ConvWindow {
  static constexpr int kEarlier = A::kConvWidth - 1;
  float earlier[kEarlier];

  DEVICE ConvWindow(const ConvHistory<A>& from, int row) {
    UNROLL for (int i = 0; i < kEarlier; i++) earlier[i] = from[i][row];
  }
  DEVICE void store(ConvHistory<A>& to, int row) const {
    UNROLL for (int i = 0; i < kEarlier; i++) to[i][row] = earlier[i];
  }
  DEVICE void push(float input) {
    UNROLL for (int i = 0; i < kEarlier; i++) earlier[i] = i + 1 < kEarlier ? earlier[(i + 1) % kEarlier] : input;
  }
  DEVICE float convolve(const ConvWeights<A>& weights, float input) const {
    float sum = input * weights.at[kEarlier];
    UNROLL for (int i = 0; i < kEarlier; i++) sum = fmaf(earlier[i], weights.at[i], sum);
    return sum * sigmoid(sum);
  }
};

template <class A, int Tokens>
DEVICE void prefetch_conv(const State& state, const MixerVectors<A>& vectors, int layer) {
  const int first = A::Qkv::first(ptx::block());
  ROLLED for (int index = ptx::thread(); index < conv_rows<A>(); index += kThreads) {
    UNROLL for (int i = 0; i < A::kConvWidth; i++) ptx::prefetch_line(vectors.conv[i] + first + index);
    ROLLED for (int sequence = 0; sequence < (Tokens == 1 ? 1 : state.launch.count); sequence++) {
      for (auto& inputs : kept_history<A>(state, sequence, layer)) ptx::prefetch_line(inputs + first + index);
    }
  }
}

// A draft's window has its ancestors' inputs, which other threads made. The roots move the history once all have read
// it.
template <class A>
DEVICE void convolve_nodes(const State& state, const MixerVectors<A>& vectors, int layer) {
  const DraftLog<A>& log = draft_log<A>(state, layer);
  const int first = A::Qkv::first(ptx::block()), rows = conv_rows<A>();
  UNROLL for (int moves = 0; moves < 2; moves++) {
    sync_consumers();
    ROLLED for (int i = ptx::thread(); i < (moves ? state.launch.count : state.nodes) * A::Qkv::kMaxRows;
                i += kThreads) {
      const int own = i / A::Qkv::kMaxRows, index = i % A::Qkv::kMaxRows, row = first + index;
      if (index >= rows) continue;
      const Node& node = shared().tree.nodes[own];
      ConvHistory<A>& kept = kept_history<A>(state, node.sequence, layer);
      ConvWindow<A> window(kept, row);
      if (moves) {
        window.push(log.inputs[own][row]);
        window.store(kept, row);
        continue;
      }
      UNROLL for (int back = A::kConvWidth - 1; back > 0; back--) {
        if (back <= node.depth) window.push(log.inputs[node.ancestor(node.depth - back)][row]);
      }
      publish_qkv<A>(state, own, index, window.convolve({vectors, row}, log.inputs[own][row]));
    }
  }
}

template <class A, int Tokens>
DEVICE void project_and_convolve(State& state, const MixerVectors<A>& vectors, int layer) {
  prefetch_conv<A, Tokens>(state, vectors, layer);
  project_qkv<A, Tokens>(state, vectors, layer_input<A, Tokens>(state, layer), [&](int node, int index, float value) {
    const int row = A::Qkv::first(ptx::block()) + index;
    if (row >= A::kConvDim) return publish_qkv<A>(state, node, index, value);
    if constexpr (Tokens == 1) {
      ConvHistory<A>& kept = kept_history<A>(state, 0, layer);
      ConvWindow<A> window(kept, row);
      publish_qkv<A>(state, node, index, window.convolve({vectors, row}, value));
      window.push(value);
      window.store(kept, row);
    } else {
      draft_log<A>(state, layer).inputs[node][row] = value;
    }
  });
  if constexpr (Tokens > 1) convolve_nodes<A>(state, vectors, layer);
}
