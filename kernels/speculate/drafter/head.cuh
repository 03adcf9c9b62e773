// The drafter's head, and its few best tokens. It adds the Gumbel noise that the target will add at that position, so
// that a draft tends to be the sample and not just the likeliest token.
#pragma once
#include "comm/all_gather.cuh"
#include "gemv/gemv.cuh"
#include "gemv/rmsnorm.cuh"
#include "sampling/gumbel.cuh"

template <class D>
DEVICE void score_drafts(State& state, const Sequence& sequence, const u16* norm) {
  using Head = typename D::Head;
  gemv<Head, 1>(
      state,
      [&](int) { return load_normed<Head, 1>(state, Residuals<typename D::Mixer>{kAfterMlp, state.tags}, norm); },
      [&](int, int index, const float* sums) {
        float score = D::kHeadNorm ? sums[0] * inverse_rms(0, D::Mixer::kRmsEps) : sums[0];
        if (sequence.temperature > 0) {
          const float noise = Noise(sequence.seed, state.position + 2).gumbel(draft_shared<D>().ids[index]);
          score = fmaf(noise, sequence.temperature * kDraftNoise, score);
        }
        shared().head.logits[index] = fabsf(score) < 1e30f ? score * (kDraftSharpness * kLog2E) : 0;
      });
  state.ring.rewind();
}

// For warp 0. Each block offers only its best row, which loses little, since the rows are shuffled. Beside the token it
// sends six bits of its share of the softmax denominator. The fences order this pass's cache writes before the next's.
template <class D>
DEVICE void choose_drafts(State& state, DraftChoices& choices) {
  constexpr int kMine = ceil_div(kBlocks, 32);
  const int rows = D::Head::rows(ptx::block());
  const float* scores = shared().head.logits;
  u32 key = 0, id = 0;
  for (int i = lane(); i < rows; i += 32) {
    if (ordered(scores[i]) > key) id = draft_shared<D>().ids[i];
    key = greater(key, ordered(scores[i]));
  }
  const u32 own_best = ptx::warp_max(key);
  float own_sum = 0;
  for (int i = lane(); i < rows; i += 32) own_sum += ptx::exp2(scores[i] - from_ordered(own_best));
  const u32 log_sum = lesser(63, static_cast<int>(fmaf(ptx::log2(warp_sum(own_sum)), 8, 0.5f)));
  const u32 offer = log_sum << kTokenBits | ptx::warp_max(key == own_best ? id : 0);

  u32 keys[kMine] = {}, offers[kMine] = {};
  const u32 round = shared().rounds.argmaxes;
  ptx::fence();
  all_gather(state, state.launch.mailboxes->argmaxes[round % 2], round, own_best, offer,
             [&](int i, u32 word, u32 number) {
               keys[i] = word;
               offers[i] = number;
             });
  if (lane() == 0) shared().rounds.argmaxes = round + 1;

  float top = 0, sum = 0;
  UNROLL for (int option = 0; option < kDraftOptions; option++) {
    u32 best = 0, token = 0;
    UNROLL for (u32 each : keys) best = greater(best, each);
    best = ptx::warp_max(best);
    if (option == 0) {
      top = from_ordered(best);
      UNROLL for (int i = 0; i < kMine; i++) {
        sum += keys[i] ? ptx::exp2(fmaf(offers[i] >> kTokenBits, 0.125f, from_ordered(keys[i]) - top)) : 0;
      }
      sum = warp_sum(sum);
    }
    UNROLL for (int i = 0; i < kMine; i++) {
      token = keys[i] == best ? greater(token, offers[i] & low_bits(kTokenBits)) : token;
      keys[i] = keys[i] == best ? 0 : keys[i];
    }
    token = ptx::warp_max(token);
    const float chance = best ? ptx::divide(ptx::exp2(from_ordered(best) - top), sum) : 0;
    // A runner-up has at most half, so its scale is finer.
    const u32 share = lesser(kDraftShares - 1, static_cast<int>(chance * kDraftShares * (option ? 2 : 1)));
    if (option == 0) {
      ptx::prefetch_line(state.launch.draft_embedding + static_cast<u64>(token) * kHidden +
                         lesser(lane() * 64, kHidden - 1));
    }
    if (lane() == 0) choices.at[option] = share << kTokenBits | token;
    if (lane() == 0 && option == 0) draft_shared<D>().chance = chance;
  }
  ptx::fence();
}
