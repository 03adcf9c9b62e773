// Where keys and values lie in a sequence's cache, as monokernel/reference/cache.py lays it out: after the recurrent
// states comes a stack of layers for each shape, and a layer is [keys, values][head][slot][channel]. A position's slot
// is itself, but in a windowed layer's ring, where it is taken modulo kRingPositions.
#pragma once
#include "attention/kv_format.cuh"
#include "attention/schedule.cuh"

// The layer at `index` in A's stack.
template <class A>
struct LayerCache {
  static constexpr bool kRings = kRingPositions > 0 && !A::kDrafts;
  KvCode<A>* start;
  int layers_before;  // That lie between `start` and this one, with as many slots.
  int slots;
  bool is_ring = false;

  DEVICE LayerCache(const Sequence& sequence, int index)
      : layers_before(index), slots(sequence.context + A::kDrafts * kMaxStepTokens) {
    start = reinterpret_cast<KvCode<A>*>(A::kDrafts ? sequence.draft_cache : sequence.cache + 2ull * kStateValues);
    start += static_cast<u64>(A::Stack::kValuesBefore) * sequence.context;
    if constexpr (kRings) {
      const u32* ringed = kRingedValuesBefore + A::Stack::kFirst + index;
      const int spared = greater(0, slots - kRingPositions);
      start += static_cast<u64>(index * A::kCacheParts * A::kKvHeads * A::kHeadDim) * slots -
               static_cast<u64>(ringed[0]) * spared;
      layers_before = 0;
      is_ring = ringed[1] > ringed[0];
      slots -= is_ring ? spared : 0;
    }
  }
  DEVICE u64 head_values() const { return static_cast<u64>(slots) * A::kHeadDim; }
  // The values' heads follow the keys'.
  DEVICE KvCode<A>* head(int index) const {
    return start + (layers_before * A::kCacheParts * A::kKvHeads + index) * head_values();
  }
  DEVICE u32 slot(u32 position) const { return is_ring ? position % greater(kRingPositions, 1) : position; }
};

// One KV head of one layer, as a node sees it.
template <class A>
struct Cached {
  KvCode<A>* keys;
  KvCode<A>* values;
  int first;
  int root;  // Positions from here are a draft's ancestors, which are in AttentionScratch instead.
  // In a ring, its size. Positions then count from the start of a lap, and a node's all lie in that lap or the next.
  u32 ring = 0;

  DEVICE Cached(const State& state, const Node& node, const Schedule<A>& schedule, int layer, int head)
      : first(schedule.first), root(node.root_position()) {
    const LayerCache<A> cache(state.launch.sequences[node.sequence], layers_before<typename A::Stack>(layer));
    keys = cache.head(head);
    values = keys + (A::kCacheParts - 1) * A::kKvHeads * cache.head_values();  // A latent serves as both.
    if constexpr (LayerCache<A>::kRings) {
      const int lowest = lesser(first, greater(root - 1, 0)), lap = lowest - cache.slot(lowest);
      first -= lap;
      root -= lap;
      ring = cache.is_ring ? kRingPositions : 0;
    }
  }
  DEVICE int position(int tile, int within) const { return first + tile * kTilePositions + within; }
  // How many positions a node sees, from the start of a tile.
  DEVICE int seen(const Node& node, int tile) const {
    return (LayerCache<A>::kRings ? root + node.depth : node.position) - position(tile, 0);
  }
  DEVICE int slot(int position) const { return lesser<u32>(position, position - ring); }
  // Positions that are not cached repeat the last that is: what lies there might not be a number.
  template <int Tokens>
  DEVICE u32 offset(int tile, int within) const {
    const int last = Tokens == 1 && !A::kWide ? root - 1 : greater(root - 1, 0);
    return slot(lesser(position(tile, within), last)) * A::kHeadDim;
  }
  // A tree's nodes are written side by side.
  DEVICE int offset_of(const Node& node) const { return slot(root + node.rank) * A::kHeadDim; }
  DEVICE bool reaches_root(int tile) const { return position(tile, kTilePositions - 1) >= root; }

  template <int Tokens>
  DEVICE void prefetch(int tile) const {
    constexpr int kChannels = 128 / sizeof(KvCode<A>);  // In a line of L2.
    UNROLL for (int channel = 0; channel < A::kHeadDim; channel += kChannels) {
      ptx::prefetch_line((lane() < 16 ? keys : values) + offset<Tokens>(tile, lane() % 16) + channel);
    }
  }
};

// Moves an accepted draft's keys and values to its position. Warp 0 does it, so that the argmax for the token after the
// draft orders this before the next step's reads.
template <class A>
DEVICE void compact_cache(const State& state, const Sequence& sequence, const Node& node) {
  constexpr int kChannels = 16 / sizeof(KvCode<A>), kPieces = A::kHeadDim / kChannels;
  constexpr int kHeads = A::kCacheParts * A::kKvHeads, kAll = A::Stack::kCount * kHeads * kPieces;
  if (node.rank == node.depth || state.warp != 0) return;
  // Lanes that left this loop at different times would cost the whole kernel its proof that they run together.
  ROLLED for (int first = ptx::block() * 32; first < kAll; first += kBlocks * 32) {
    const int i = first + lane(), head = i / kPieces;
    // Without rings, the stack's heads are evenly spaced.
    const int layer = LayerCache<A>::kRings ? lesser(head / kHeads, A::Stack::kCount - 1) : 0;
    const LayerCache<A> cache(sequence, layer);
    KvCode<A>* own = cache.head(head - layer * kHeads) + i % kPieces * kChannels;
    Words<4> piece = {};
    ptx::load_relaxed_if(i < kAll, piece, own + cache.slot(node.position + node.rank - node.depth) * A::kHeadDim);
    if (i < kAll) view<Words<4>>(own + cache.slot(node.position) * A::kHeadDim) = piece;
  }
}
