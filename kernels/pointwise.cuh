// Prefill's work between two GEMMs, in one pass over memory each. PyTorch takes up to eleven launches for one of them,
// and a short prompt's time goes to those. Sizes are arguments, so one build serves every model of a dtype.
#pragma once
#include "formats/values.cuh"

// Rows are tokens. monokernel/backends/cuda/pointwise.py says what each operation makes of these.
struct Pointwise {
  u16* outputs;
  const u16* inputs;
  float* wide;  // The residual; or the rows of RoPE's table; or what a delta net's queries read.
  const void* weights;
  const void* key_weights;
  int operation;
  int rows;
  int columns;  // Of a row of the residual or the activations, or of a head.
  int heads;
  int kv_heads;
  int stride;  // Between rows of the table, of the gates, or of the experts' outputs.
  int pitch;   // Rows that each head of the outputs has space for.
  int fp32_weights;
  float eps;
};

constexpr int kPointwiseWarps = kPointwiseThreads / 32;

DEVICE float lanes_sum(float x) {
  UNROLL for (int mask = 16; mask; mask /= 2) x += ptx::shuffle_xor(x, mask);
  return x;
}
DEVICE float weight_at(const Pointwise& job, const void* weights, int index) {
  return job.fp32_weights ? (&view<float>(weights))[index] : widen((&view<u16>(weights))[index]);
}
DEVICE Words<2> narrow(const Floats<4>& x) { return {Half::pack(x.at[0], x.at[1]), Half::pack(x.at[2], x.at[3])}; }

// A block takes a row. Each thread reads back only what it wrote.
DEVICE void add_and_normalise(const Pointwise& job) {
  auto& of_warp = view<float[kPointwiseWarps]>(ptx::shared_memory());
  ROLLED for (u64 row = ptx::block(); row < job.rows; row += kPointwiseBlocks) {
    float* residual = job.wide + row * job.columns;
    float squares = 0;
    for (int column = 4 * ptx::thread(); column < job.columns; column += 4 * kPointwiseThreads) {
      Floats<4> x = view<Floats<4>>(residual + column);
      if (job.inputs) {
        const Words<2> added = view<Words<2>>(job.inputs + row * job.columns + column);
        UNROLL for (int i = 0; i < 4; i++) x.at[i] += half_at(added, i);
        view<Floats<4>>(residual + column) = x;
      }
      UNROLL for (float value : x.at) squares = fmaf(value, value, squares);
    }
    of_warp[ptx::thread() / 32] = lanes_sum(squares);
    ptx::sync_block();
    squares = 0;
    UNROLL for (float part : of_warp) squares += part;
    const float scale = ptx::rsqrt(squares / job.columns + job.eps);
    for (int column = 4 * ptx::thread(); column < job.columns; column += 4 * kPointwiseThreads) {
      Floats<4> x = view<Floats<4>>(residual + column);
      UNROLL for (int i = 0; i < 4; i++) x.at[i] *= scale * weight_at(job, job.weights, column + i);
      view<Words<2>>(job.outputs + row * job.columns + column) = narrow(x);
    }
    ptx::sync_block();
  }
}

// SwiGLU, for rows of gates and then ups.
DEVICE void activate_rows(const Pointwise& job) {
  const u32 runs = job.columns / 4;
  for (u32 i = ptx::block() * kPointwiseThreads + ptx::thread(); i < job.rows * runs;
       i += kPointwiseBlocks * kPointwiseThreads) {
    const u16* gates = job.inputs + 4ull * (i + i / runs * runs);
    const Words<2> gate = view<Words<2>>(gates), up = view<Words<2>>(gates + job.columns);
    Floats<4> x;
    UNROLL for (int j = 0; j < 4; j++) x.at[j] = half_at(gate, j) * sigmoid(half_at(gate, j)) * half_at(up, j);
    view<Words<2>>(job.outputs + 4ull * i) = narrow(x);
  }
}

// Adds each row's experts' outputs, weighted, to the residual. `heads` counts the experts.
DEVICE void combine_experts(const Pointwise& job) {
  const u32 runs = job.columns / 4;
  for (u32 i = ptx::block() * kPointwiseThreads + ptx::thread(); i < job.rows * runs;
       i += kPointwiseBlocks * kPointwiseThreads) {
    Floats<4> sums = view<Floats<4>>(job.wide + 4ull * i);
    for (int turn = 0; turn < job.heads; turn++) {
      const u64 pick = i / runs * job.heads + turn;
      const Words<2> output = view<Words<2>>(job.inputs + pick * job.stride + i % runs * 4);
      UNROLL for (int j = 0; j < 4; j++) sums.at[j] =
          fmaf(half_at(output, j), weight_at(job, job.weights, pick), sums.at[j]);
    }
    view<Floats<4>>(job.wide + 4ull * i) = sums;
  }
}

// A warp takes a head of a row. Calls take(row, head, the place of its first channel among all rows' heads).
template <class Take>
DEVICE void for_heads(const Pointwise& job, u32 heads, Take take) {
  ROLLED for (u32 i = ptx::block() * kPointwiseWarps + ptx::uniform_warp(); i < job.rows * heads;
              i += kPointwiseBlocks * kPointwiseWarps) {
    take(static_cast<u64>(i / heads), static_cast<int>(i % heads), static_cast<u64>(i) * job.columns);
  }
}
template <class Value>
DEVICE float inverse_rms_of_head(const Pointwise& job, const Value* head) {
  float squares = 0;
  for (int i = ptx::thread() % 32; i < job.columns; i += 32) squares = fmaf(widen(head[i]), widen(head[i]), squares);
  return ptx::rsqrt(lanes_sum(squares) / job.columns + job.eps);
}

// From the rows of QKV to [head][row][channel], with any QK norm, and RoPE.
DEVICE void make_heads(const Pointwise& job) {
  const int pairs = job.columns / 2;
  for_heads(job, job.heads + 2 * job.kv_heads, [&](u64 row, int head, u64 first) {
    const bool turned = head < job.heads + job.kv_heads;
    const void* weights = !turned ? nullptr : head < job.heads ? job.weights : job.key_weights;
    const u16* from = job.inputs + first;
    u16* to = job.outputs + (static_cast<u64>(head) * job.pitch + row) * job.columns;
    const float scale = weights ? inverse_rms_of_head(job, from) : 1;
    for (int i = ptx::thread() % 32; i < pairs; i += 32) {
      const auto channel = [&](int at) {
        return widen(from[at]) * (weights ? scale * weight_at(job, weights, at) : 1);
      };
      const float low = channel(i), high = channel(pairs + i);
      const Floats<2> angle = turned ? view<Floats<2>>(job.wide + row * job.stride + 2 * i) : Floats<2>{1, 0};
      const u32 pair = Half::pack(low * angle.at[0] - high * angle.at[1], high * angle.at[0] + low * angle.at[1]);
      to[i] = pair;
      to[pairs + i] = pair >> 16;
    }
  });
}

// A delta net's norm of each head, times the SiLU of its gates.
DEVICE void gate_heads(const Pointwise& job) {
  for_heads(job, job.heads, [&](u64 row, int head, u64 first) {
    const u16* gates = job.inputs + row * job.stride + head * job.columns;
    const float scale = inverse_rms_of_head(job, job.wide + first);
    for (int i = ptx::thread() % 32; i < job.columns; i += 32) {
      const float gate = widen(gates[i]), normed = job.wide[first + i] * scale * weight_at(job, job.weights, i);
      job.outputs[first + i] = Half::pack(normed * gate * sigmoid(gate), 0);
    }
  });
}

KERNEL(kPointwiseThreads) pointwise(BY_VALUE Pointwise job) {
  if (job.operation == kNormalise) add_and_normalise(job);
  if (job.operation == kActivate) activate_rows(job);
  if (job.operation == kCombine) combine_experts(job);
  if (job.operation == kMakeHeads) make_heads(job);
  if (job.operation == kGateHeads) gate_heads(job);
}
