// Tries the link between ranks with the decode kernel's own all-reduce traffic, and times it. Some drivers allow peer
// access and then lose or spoil the data, so it checks every word, and gives up in time rather than trap.
#pragma once
#include "comm/all_reduce.cuh"

// The time of all rounds but the first, which waits for the ranks to start; and a flag for each way to fail.
enum LinkResult { kLinkNanoseconds, kLinkLate, kLinkCorrupt };

struct LinkTest {
  Link link;
  u64* results;  // Host memory, by LinkResult.
  u64 limit_ns;  // Of each wait.
  int rounds;
};
struct LinkTests {
  LinkTest of_rank[kCardRanks];
};

DEVICE u32 test_word(int rank, int round, int row) {
  return (rank + kMaxRanks * (row + 40503u * round) + 1) * 2654435761u & ~1u;
}

// A thread exchanges with the same thread of each rank, so rule 2 needs no barrier. Returns any failure.
DEVICE u32 exchange(const LinkTest& test, int round, int index) {
  u64 deadline_ns = 0;
  const Link& link = test.link;
  const int row = ResidualRows::first(ptx::block()) + index;
  const u32 tag = ~round >> 1 & 1;
  push(link, partial_at(link, round % 2, 0, link.rank, index), test_word(link.rank, round, row), tag);
  PendingPush pending[kRanks];
  UNROLL for (int rank = 0; rank < kRanks; rank++) pending[rank].expect(partial_at(link, round % 2, 0, rank, index),
                                                                        tag);
  for (u32 polls = 1; poll_all(pending), check_all(pending); polls++) {
    ptx::relax();
    if (polls == 256) deadline_ns = ptx::nanoseconds() + test.limit_ns;
    if (polls % 256 == 0 && ptx::nanoseconds() > deadline_ns) return kLinkLate;
  }
  u32 wrong = 0;
  UNROLL for (int rank = 0; rank < kRanks; rank++) wrong |= pending[rank].word(0) ^ test_word(rank, round, row);
  return wrong ? kLinkCorrupt : 0;
}

KERNEL(kThreads) link_test(BY_VALUE LinkTests tests) {
  const LinkTest& test = tests.of_rank[kCardRanks > 1 ? ptx::grid_row() : 0];
  if (ptx::thread() >= ResidualRows::rows(ptx::block())) return;
  u64 start = 0;
  ROLLED for (int round = 0; round < test.rounds; round++) {
    if (const u32 failure = exchange(test, round, ptx::thread())) {
      return ptx::store_host(test.results + failure, 1);
    }
    if (round == 0) start = ptx::nanoseconds();
  }
  if (ptx::block() == 0 && ptx::thread() == 0) {
    ptx::store_host(test.results + kLinkNanoseconds, ptx::nanoseconds() - start);
  }
}
