// Gathers the input of the MLP's down projection.
#pragma once
#include "gather.cuh"

DEVICE Words<4> untagged(const Letter<4>& letter) {
  return {letter.word(0), letter.word(1), letter.word(2), letter.word(3)};
}

// One node's: all its slots, end to end.
DEVICE Plain gather_activations(State& state) {
  using Mine = Cover<Down, 8, kActive>;
  constexpr int kLoads = Mine::loads(kActive), kTogether = kActive == 1 ? kLoads : lesser(kWideLetters, kLoads);
  ROLLED for (int first = 0; first < kLoads; first += kTogether) {
    Piece pieces[kTogether];
    Letter<4> letters[kTogether];
    UNROLL for (int i = 0; i < kTogether; i++) {
      const Piece& piece = pieces[i] = Mine::piece(first + i, kActive);
      letters[i].expect(desk(state, 0).activations[piece.vector] + piece.column / 2, tag_of(state.tags, 0),
                        piece.exists);
    }
    receive(state, letters);
    UNROLL for (int i = 0; i < kTogether; i++) {
      const Piece& piece = pieces[i];
      if (piece.exists) view<Words<4>>(shared().x + piece.vector * kIntermediate + piece.column) = untagged(letters[i]);
    }
  }
  return {};
}

// Several nodes', a window at a time. Four lanes serve each node. The next stretch of columns is on its way while the
// product works through this one.
template <int Width>
struct ActivationWindows {
  static DEVICE int own_node(const State& state) { return state.lane / 4; }

  // `slot` is own_node's, and negative if it has none.
  DEVICE Plain gather(State& state, int first_step, int slot) {
    const int first = first_step * Down::kStepColumns, end = lesser(first + kWindow, kIntermediate);
    if (first == 0) ask(state, 0, slot);
    ROLLED for (int start = first; start < end; start += kStretch) {
      finish_receiving(state, letters);
      u16* to = input_of<Width>(own_node(state)) + own_column(state) + (start - first);
      UNROLL for (int i = 0; i < kTogether; i++) {
        if (wanted(state, start, i, slot)) view<Words<4>>(to + part_offset<Down>(i)) = untagged(letters[i]);
      }
      if (kStretch < kIntermediate) ask(state, start + kStretch, slot);
    }
    return {};
  }

 private:
  static constexpr int kWindow = kWindowSteps<Down, Width> * Down::kStepColumns;
  static constexpr int kTurns = ceil_div(kWindowSteps<Down, Width>, kWarps);
  static constexpr int kTogether =
      kWindowed<Down, Width> ? kTurns * Down::kParts : lesser(kTurns * Down::kParts, kWideLetters);
  static_assert(kTogether % Down::kParts == 0, "a stretch holds whole steps");
  static constexpr int kStretch = kTogether * kWarps * kPartColumns;
  Letter<4> letters[kTogether] = {};  // Left unset, they would hold registers through every other stage.

  static DEVICE int own_column(const State& state) { return state.warp * Down::kStepColumns + state.lane % 4 * 8; }
  static DEVICE bool wanted(const State& state, int start, int i, int slot) {
    const int end = own_node(state) < state.nodes && slot >= 0 ? kIntermediate : 0;
    return part_offset<Down>(i) < end - start - own_column(state);
  }
  DEVICE void ask(State& state, int start, int slot) {
    const int node = own_node(state) % Width;
    const u32* from = desk(state, node).activations[greater(slot, 0)] + (start + own_column(state)) / 2;
    UNROLL for (int i = 0; i < kTogether; i++) {
      letters[i].expect(from + part_offset<Down>(i) / 2, tag_of(state.tags, node), wanted(state, start, i, slot));
    }
    if (!kHinted && start == 0) {  // Polling them all too early takes longer than waiting for one.
      Letter<4> first[1] = {letters[0]};
      receive(state, first);
      letters[0] = first[0];
    }
    poll_all(letters);
  }
};
