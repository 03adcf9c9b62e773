// Attention: all warps work through a split's cached positions, then one warp a head adds their results up.
#pragma once
#include "newest.cuh"
#include "tile.cuh"

struct Task {
  int unit;
  int split;

  DEVICE explicit Task(int index) : unit(static_cast<u32>(index) % kUnits), split(static_cast<u32>(index) / kUnits) {}
  DEVICE int first_head() const { return unit * kUnitHeads; }
  DEVICE int kv_head() const { return first_head() / (kHeads / kKvHeads); }
  DEVICE int first_tile(const State& state, const Spread& spread) const { return state.warp * spread.splits + split; }
  // The last split has the fewest tiles, so it takes the current position too.
  DEVICE bool has_newest(const Spread& spread) const {
    return split == spread.splits - 1;
  }
};

// Starts this block's first keys and values on their way to L2, a stage before they are needed.
DEVICE void prefetch_cache(const State& state, const Spread& spread, int layer) {
  const Task task(ptx::block());
  if (task.split >= spread.splits) return;
  const Cached cached(state, spread, layer, task.kv_head());
  UNROLL for (int i = 0; i < kTilesAhead; i++) {
    const int tile = task.first_tile(state, spread) + i * kWarps * spread.splits;
    if (tile < spread.tiles) cached.prefetch(tile);
  }
}

// Adds up the warps' results for head `warp()` of the unit, and the current position with its score.
DEVICE void publish_head(const State& state, const Spread& spread, Task task, Words<2> value, float score) {
  const auto& from = shared().attention;
  float most = score;
  UNROLL for (float peak : from.peak[warp()]) most = fmaxf(most, peak);
  const float own = task.has_newest(spread) ? ptx::exp2(score - most) : 0;
  float mass = own, sums[4];
  UNROLL for (int i = 0; i < 4; i++) sums[i] = own * half_at(value, i);
  UNROLL for (int w = 0; w < kWarps; w++) {
    const float weight = ptx::exp2(from.peak[warp()][w] - most);
    mass += weight * from.mass[warp()][w];
    UNROLL for (int half = 0; half < 2; half++) {
      const auto pair = view<Floats<2>>(from.mixed[w][warp()] + HeadVector::channel(half));
      UNROLL for (int i = 0; i < 2; i++) sums[2 * half + i] += weight * pair.at[i];
    }
  }
  mass = mass == 0 ? 1 : mass;  // A wide split may be empty.
  const float scale = ptx::divide(1, mass);
  const int head = task.first_head() + warp();
  Split& to =
      spread.wide ? state.launch.mail->wide[task.split] : outbox(state).narrow[spread.narrow_index() + task.split];
  const auto send = [&](u32* at, u32 word) {
    spread.wide ? publish(at, word, spread.wide_tag(state)) : broadcast(at, word, spread.narrow_tag(state));
  };
  UNROLL for (int half = 0; half < 2; half++) {
    const u32 word = pair_word(sums[2 * half] * scale, sums[2 * half + 1] * scale);
    if (HeadVector::active()) send(to.mixed + (head * kHeadDim + HeadVector::channel(half)) / 2, word);
  }
  if (lane() == 0) send(to.log_mass + head, ptx::bits(most + ptx::log2(mass)));
}

DEVICE void attend_split(State& state, const Spread& spread, int layer, Task task) {
  const Cached cached(state, spread, layer, task.kv_head());
  const int stride = kWarps * spread.splits;
  const bool leads = state.warp < kUnitHeads;
  int index = task.first_tile(state, spread);
  Tile tile = {};
  if (index < spread.tiles) {  // The cache does not depend on the query, so load it while that is on the way.
    tile.load_keys(cached, index);
    tile.load_values(cached, index);
  }

  Newest newest = {};
  if (leads) {
    newest.receive_head(state, state.launch.vectors[layer], task.first_head() + warp(), task.kv_head(),
                        task.has_newest(spread));
    newest.query.store_as_operand(shared().attention.queries[warp()]);
  }
  sync_consumers();
  float score = newest.query.dot(newest.key);
  const Words<2> value = {newest.value.pair(0), newest.value.pair(1)};
  if (state.warp == 0 && task.has_newest(spread) && task.first_head() % (kHeads / kKvHeads) == 0) {
    newest.key.store(cached.keys + state.position * kHeadDim);
    newest.value.store(cached.values + state.position * kHeadDim);
  }

  Softmax softmax;
  const auto valid = [&] { return cached.end - cached.first - index * kTilePositions; };
  if (index < spread.tiles) softmax.mix(tile, softmax.score<true>(tile, valid()));
  // Later tiles come from L2, keys and values in turn: there are too few registers to hold both and the sums.
  ROLLED for (index += stride; index < spread.tiles; index += stride) {
    const int ahead = index + (kTilesAhead - 1) * stride;
    if (kTilesAhead > 0 && ahead < spread.tiles) cached.prefetch(ahead);
    tile.load_keys(cached, index);
    const Words<2> weights = softmax.score<false>(tile, valid());
    tile.load_values(cached, index);
    softmax.mix(tile, weights);
  }
  score = warp_sum(score) * (kScoreScale * kLog2E);
  softmax.store();
  sync_consumers();

  if (leads) publish_head(state, spread, task, value, task.has_newest(spread) ? score : kNothing);
  sync_consumers();  // The next stage reuses this shared memory.
}

DEVICE void attend(State& state, const Spread& spread, int layer) {
  spread.flip_tags(state);
  ROLLED for (int task = ptx::block(); task < kUnits * spread.splits; task += kBlocks) {
    attend_split(state, spread, layer, Task(task));
  }
  if (spread.wide) merge_wide(state, spread);
}
