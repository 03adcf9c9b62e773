// Attention over heads whose keys, values and sums are too many for one warp's registers. The block takes a round of
// kWarps tiles at a time: each warp scores one tile, and then weighs its own share of the value channels in all of
// them. A node's own position is one more that is not yet cached.
#pragma once
#include "attention/qk_rope.cuh"
#include "attention/sweep.cuh"

// Where the vectors of a task come from, for ordinary heads. attention/latent.cuh has the other source.
template <class A>
struct WideHeads {
  using Vector = HeadVector<A::kHeadDim>;

  static DEVICE void query(State& state, const MixerVectors<A>& vectors, int layer, int node, int position, int head,
                           u16* to) {
    prepared(state, vectors, layer, node, position, kQuery, head).store_as_operand(Kv<A>{}, to);
  }
  static DEVICE void cached(State& state, const MixerVectors<A>& vectors, int layer, int node, int position, int head,
                            int which, KvCode<A>* to) {
    prepared(state, vectors, layer, node, position, kKey + which, head).store(Kv<A>{}, to);
  }

 private:
  static DEVICE Vector prepared(State& state, const MixerVectors<A>& vectors, int layer, int node, int position,
                                int part, int head) {
    const HeadFinisher<A> finisher(Positional<A>(rope_row<A>(state, layer, node, position)), vectors, part, head);
    const u32* from = mixer_buffers<A>(state, node).qkv + head_start<A>(part, head);
    Vector vector = Vector::received(state, from, mixer_tag<A>(state, node));
    finisher.finish(vector, part);
    return vector;
  }
};

// Leaves the queries, and the keys and values of the node and its ancestors, in shared memory. A warp takes a vector.
template <class Heads, class A, int Tokens>
DEVICE void receive_vectors(State& state, const Task<A, Tokens>& task, const Node& child,
                            const MixerVectors<A>& vectors, int layer) {
  const int position = child.position - 1;
  ROLLED for (int job = state.warp; job < A::kGroupHeads + A::kCacheParts * child.depth; job += kWarps) {
    if (job < A::kGroupHeads) {
      Heads::query(state, vectors, layer, task.node, position, task.head_of(job), scratch<A>().queries[job]);
    } else {
      const int depth = (job - A::kGroupHeads) / A::kCacheParts, which = (job - A::kGroupHeads) % A::kCacheParts;
      const int node = child.ancestor(depth);
      Heads::cached(state, vectors, layer, node, child.root_position() + depth, task.kv_head(), which,
                    scratch<A>().uncached[node][which]);
    }
  }
}

template <class A, int Tokens>
DEVICE Floats<4> score_tile(const Cached<A>& cached, const Node& child, int index) {
  constexpr int kAll = A::kHeadDim / kPartColumns, kTurns = ceil_div(kAll, 8);
  constexpr int kParts = kAll % kTurns ? 1 : kAll / kTurns;
  Floats<4> dots[2][2] = {};
  ROLLED for (int channel = 0; channel < A::kHeadDim; channel += kParts * kPartColumns) {
    Tile<A, Tokens, kParts> tile;
    tile.load_keys(cached, index, channel);
    tile.patch_keys(cached, index, child, channel);
    tile.multiply_keys(dots, channel);
  }
  return scaled_scores<A>(dots, cached.seen(child, index));
}

// This warp's value channels are the kParts from `channel`.
template <class A, int Tokens, int Parts>
DEVICE void sweep_rounds(const State& state, const Task<A, Tokens>& task, const Cached<A>& cached, const Node& child,
                         int channel, Softmax<A, Tokens, Parts>& softmax) {
  constexpr int kTogether = kWarps / Parts;  // Tiles whose values are on their way at once.
  const int splits = task.schedule.splits;
  ROLLED for (int first = task.split, set = 0; first < task.tiles(); first += kWarps * splits, set ^= 1) {
    const int own = first + state.warp * splits;
    auto& scores = scratch<A>().scores[set];
    prefetch_tile(task, cached, own + kTilesAhead * kWarps * splits);
    scores[warp()][lane()] = own < task.tiles() ? score_tile<A, Tokens>(cached, child, own)
                                                : Floats<4>{kNothing, kNothing, kNothing, kNothing};
    ROLLED for (int start = 0; start < kWarps && first + start * splits < task.tiles(); start += kTogether) {
      Tile<A, Tokens, Parts> tiles[kTogether];
      UNROLL for (int i = 0; i < kTogether; i++) tiles[i].load_values(cached, first + (start + i) * splits, channel);
      if (start == 0) {
        sync_consumers();
        float top = softmax.max_score;
        UNROLL for (int w = 0; w < kWarps; w++) top = highest(top, scores[w][lane()]);
        softmax.template raise_max<false>(top);
      }
      UNROLL for (int i = 0; i < kTogether; i++) {
        tiles[i].patch_values(cached, first + (start + i) * splits, child, channel);
        softmax.accumulate(tiles[i], softmax.weigh(scores[start + i][lane()]));
      }
    }
  }
}

template <class A, int Tokens, int Parts>
DEVICE void publish_channels(const State& state, const Task<A, Tokens>& task, int channel, bool owns,
                             Softmax<A, Tokens, Parts>& softmax) {
  using Values = typename Tile<A, Tokens, Parts>::Values;
  softmax.pool_denominator();
  const float denominator = softmax.denominator == 0 ? 1 : softmax.denominator;  // A long split may be empty.
  Split<A>& to = split_mailbox(state, task.node, task.schedule, task.split);
  const u32 tag = task.schedule.split_tag();
  UNROLL for (int i = 0; i < 2; i++) {
    const int column = lane() % 4 * 2 + i;
    const float scale = ptx::divide(1, ptx::shuffle(denominator, column * 4));
    u32* words = to.output + (task.head_of(column) * A::kValueDim + channel + lane() / 4 * Values::kLaneChannels) / 2;
    UNROLL for (int n = 0; n < 2 * Parts; n++) {
      const Floats<4>& sums = softmax.output[n / 2][n % 2];
      const u32 word = pair_word(sums.at[i] * scale, sums.at[2 + i] * scale);
      if (owns && column < A::kGroupHeads) publish(words + Values::channel(n / 2) / 2 + n % 2, word, tag);
    }
  }
  const float lse = softmax.max_score + ptx::log2(denominator);
  if (lane() % 4 == 0 && lane() / 4 < A::kGroupHeads)
    publish(to.lse[warp()] + task.head_of(lane() / 4), ptx::bits(lse), tag);
}

template <class Heads, class A, int Tokens>
DEVICE void attend_wide_split(State& state, const Task<A, Tokens>& task, const MixerVectors<A>& vectors, int layer) {
  constexpr int kParts = ceil_div(A::kValueDim / kPartColumns, kWarps), kShare = kParts * kPartColumns;
  static_assert(A::kValueDim % kShare == 0, "see the plan");
  // The node attends as its child would, to what is cached and to its ancestors.
  Node child = node_at<A, Tokens>(state, task.node);
  if (Tokens > 1) child.depth = broadcast(child.depth);
  child.ancestors |= task.node << 3 * child.depth++;
  child.position++;
  const Cached<A> cached(state, child, task.schedule, layer, task.kv_head());
  receive_vectors<Heads>(state, task, child, vectors, layer);
  sync_consumers();

  if (task.has_current() && task.first_head() % (A::kHeads / A::kKvHeads) == 0) {
    constexpr int kChannels = 16 / sizeof(KvCode<A>), kPieces = A::kHeadDim / kChannels;
    const int which = ptx::thread() / kPieces, channel = ptx::thread() % kPieces * kChannels;
    KvCode<A>* to = (which ? cached.values : cached.keys) + cached.offset_of(child) + channel;
    if (which < A::kCacheParts) view<Words<4>>(to) = view<Words<4>>(scratch<A>().uncached[task.node][which] + channel);
  }
  Softmax<A, Tokens, kParts> softmax;
  const int channel = state.warp * kShare % A::kValueDim;  // Spare warps repeat others' channels.
  sweep_rounds(state, task, cached, child, channel, softmax);
  publish_channels(state, task, channel, state.warp * kShare < A::kValueDim, softmax);
  sync_consumers();  // The next stage reuses this shared memory.
}
