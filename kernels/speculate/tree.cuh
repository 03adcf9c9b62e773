// The tokens that share one read of the weights: a tree for each sequence. Its root is the sequence's last token, and
// the other nodes are drafts of what follows their parents.
#pragma once
#include "common/types.cuh"

struct Node {
  int token;
  int position;
  int sequence = 0;
  int depth = 0;
  int rank = 0;       // Among its tree's nodes. Its key and value wait that far past the root's in the cache.
  int ancestors = 0;  // Three bits each, from the root down.
  int predicted = 0;  // Whether it comes from the sequence's prediction.

  DEVICE int ancestor(int at_depth) const { return ancestors >> 3 * at_depth & 7; }
  DEVICE int root_position() const { return position - depth; }
};
static_assert(kStepTokens == 1 || kStepTokens == 4 || kStepTokens == 8, "an MMA takes one quad of nodes, or two");

struct TokenTree {
  Node nodes[kStepTokens];  // The roots come first, and a parent before its children.
  int count;
  int proposals;      // The times that the first block has proposed drafts.
  int next_proposal;  // Not before the first sequence has reached this position.
  u32 resting;        // Bit n: the learned drafter keeps missing on sequence n.

  DEVICE void place(int index, int rank, int parent, int token, bool predicted) {
    const Node& above = nodes[parent];
    const int ancestors = above.ancestors | parent << 3 * above.depth;
    nodes[index] = {token, above.position + 1, above.sequence, above.depth + 1, rank, ancestors, predicted};
  }
};
