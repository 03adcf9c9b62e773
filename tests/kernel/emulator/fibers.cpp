#include "fibers.h"

#include <sched.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "tensor_core.h"

namespace emulator {

// No multiple of the page, or the tops of a warp's stacks would all compete for one set of the cache.
constexpr size_t kStackBytes = (64 << 10) + 7 * 64;

struct Block;
struct Warp {
  Block* block;
  unsigned ready = ~0u, meeting = 0, at_barrier[2] = {};  // Sets of lanes.
  unsigned words[32], sources[32];
  Fragments fragments;
  Fiber lanes[32];
};
struct Block {
  std::vector<Warp> warps;
  std::vector<char> shared;
  int at_barrier[2] = {};
  std::vector<std::function<void()>> pending;
};

Fiber* current;
static Context scheduler;
static bool polled, polled_link, trapped;
static size_t running;
static std::function<void()> body;
static std::vector<std::pair<unsigned*, unsigned>> stores;

static int lane() { return current->thread & 31; }

// To the warp's next lane that is ready. After the last one its turn is over.
IN_PLACE Handover pass_on() {
  Fiber* from = current;
  const unsigned later = from->warp->ready >> lane() >> 1;
  if (later & 1) return {from, current = from + 1};  // Nearly always, and as a branch the CPU needn't wait to know.
  if (!later) return {from, &scheduler};
  return {from, current = from + 1 + __builtin_ctz(later)};
}
IN_PLACE Handover join(unsigned& waiting) {
  Warp& warp = *current->warp;
  const unsigned own = 1u << lane();
  const Handover next = pass_on();
  waiting |= own;
  warp.ready &= ~own;
  return next;
}

Handover after_poll() {
  polled = true;
  return pass_on();
}

// The last lane to come goes on at once, ahead of the others.
template <class Work>
static Handover meet_warp(Work work) {
  Warp& warp = *current->warp;
  if (~warp.meeting != 1u << lane()) return join(warp.meeting);
  work(warp);
  warp.meeting = 0;
  warp.ready = ~0u;
  return {current, current};
}
Handover meet_warp() {
  return meet_warp([](Warp&) {});
}

static Handover meet_at(int barrier, int threads) {
  Block& block = *current->warp->block;
  if (++block.at_barrier[barrier] < threads) return join(current->warp->at_barrier[barrier]);
  block.at_barrier[barrier] = 0;
  for (Warp& warp : block.warps) warp.ready |= std::exchange(warp.at_barrier[barrier], 0);
  return {current, current};
}
Handover meet_block() { return meet_at(0, current->warp->block->warps.size() * 32); }
Handover meet_first(int threads) { return meet_at(1, threads); }

Handover shuffle(unsigned word, int source) {
  current->warp->words[lane()] = word;
  current->warp->sources[lane()] = source;
  return meet_warp([](Warp& warp) {
    for (int i = 0; i < 32; i++) warp.lanes[i].word = warp.words[warp.sources[i] % 32];
  });
}

Handover reduce(unsigned word, Reduction reduction) {
  current->warp->words[lane()] = word;
  return meet_warp([=](Warp& warp) {
    const unsigned *first = warp.words, *last = first + 32;
    unsigned all = 0;
    if (reduction == Reduction::kMax) all = *std::max_element(first, last);
    if (reduction == Reduction::kAdd) all = std::accumulate(first, last, 0u);
    if (reduction == Reduction::kOr) all = std::accumulate(first, last, 0u, std::bit_or());
    for (Fiber& fiber : warp.lanes) fiber.word = all;
    if (reduction != Reduction::kSame) return;
    for (int i = 0; i < 32; i++) {
      for (int other = 0; other < 32; other++) warp.lanes[i].word |= unsigned{first[other] == first[i]} << other;
    }
  });
}

[[gnu::noinline]] static void finish_mma(Warp& warp, bool bf16) {
  (bf16 ? multiply<true> : multiply<false>)(warp.fragments);
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 4; i++) warp.lanes[lane].sums[i] = warp.fragments.c[i][place(lane)];
  }
}
Handover mma(const float* c, const unsigned* a, const unsigned* b, bool bf16) {
  Fragments& fragments = current->warp->fragments;
  const int own = place(lane());
  for (int i = 0; i < 4; i++) fragments.a[i][own] = a[i];
  for (int i = 0; i < 2; i++) fragments.b[i][own] = b[i];
  for (int i = 0; i < 4; i++) fragments.c[i][own] = c[i];
  return meet_warp([=](Warp& warp) { finish_mma(warp, bf16); });
}

void trap() {
  trapped = true;
  wait({current, &scheduler});
}
void fail(const char* problem) {
  std::fprintf(stderr, "block %d, thread %d: %s\n", current->block, current->thread, problem);
  trap();
}
unsigned long long nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void copy_later(void* to, const void* from, unsigned bytes) {
  current->warp->block->pending.push_back([=] { std::memcpy(to, from, bytes); });
}
void call_later(void (*work)(unsigned long long*), unsigned long long* argument) {
  current->warp->block->pending.push_back([=] { work(argument); });
}

void store_later(unsigned* to, unsigned word) { stores.emplace_back(to, word); }
unsigned load_from_link(const unsigned* from) {
  polled_link = true;
  return *static_cast<const volatile unsigned*>(from);
}

// Lands about one in `odds` of the stores that are on their way.
static void land_stores(std::minstd_rand& random, unsigned odds) {
  const auto lands = [&](const auto& store) {
    if (random() % odds) return false;
    *static_cast<volatile unsigned*>(store.first) = store.second;
    return true;
  };
  stores.erase(std::remove_if(stores.begin(), stores.end(), lands), stores.end());
}

bool run_in_order(int blocks, int threads, Kernel kernel, const void* arguments) {
  Fiber fiber = {};
  current = &fiber;
  for (fiber.block = 0; fiber.block < blocks; fiber.block++) {
    for (fiber.thread = 0; fiber.thread < threads; fiber.thread++) kernel(arguments);
  }
  return true;
}

static void enter() {
  body();
  running--;
  unsigned ended = 0;
  wait(join(ended));
}

// Makes the fiber begin at `enter` on this stack.
static void create(Fiber& fiber, char* stack) {
#ifdef __x86_64__
  static_cast<Context&>(fiber) = {{reinterpret_cast<void*>(enter), stack + kStackBytes - 8}};  // As after a call.
#else
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stack, 0, kStackBytes};
  const auto park = [] {
    wait({current, &scheduler});
    enter();
  };
  makecontext(&start, +park, 0);
  current = &fiber;
  if (!__builtin_setjmp(scheduler.saved)) setcontext(&start);
#endif
}

// Each of its ready lanes runs until it waits, `turns` times. A warp that polls gains nothing from more turns.
static void give_turns(Warp& warp, int turns) {
  for (polled = false; turns > 0 && warp.ready && !polled && !trapped; turns--) {
    current = &warp.lanes[__builtin_ctz(warp.ready)];
    switch_context(&scheduler, current);
  }
}

bool run_together(int in_row, int rows, int threads, int shared_bytes, int absent, Kernel kernel,
                  const void* arguments) {
  const int count = in_row * rows;
  const size_t stack_bytes = count * threads * kStackBytes;
  char* stacks =
      static_cast<char*>(mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::vector<Block> blocks(count);
  std::vector<Warp*> order;
  for (int index = 0; index < count; index++) {
    if (index == absent) continue;
    Block& block = blocks[index];
    block.shared.assign(shared_bytes, -1);  // NaN, as is any stale value.
    block.warps.assign(threads / 32, {&block});
    for (Warp& warp : block.warps) order.push_back(&warp);
    for (int thread = 0; thread < threads; thread++) {
      Warp& warp = block.warps[thread / 32];
      warp.lanes[thread % 32] = {{}, index / in_row, index % in_row, thread, block.shared.data(), &warp};
      create(warp.lanes[thread % 32], stacks + (index * threads + thread) * kStackBytes);
    }
  }
  std::minstd_rand random(1);
  body = [=] { kernel(arguments); };
  trapped = false;
  int round = 0, late_row = -1;
  for (running = order.size() * 32; running && !trapped;) {
    std::shuffle(order.begin(), order.end(), random);
    if (rows > 1 && round++ % 40 == 0) late_row = random() % (3 * rows);  // Now and then a whole rank falls behind.
    for (Warp* warp : order) {
      if (warp->lanes[0].row != late_row) give_turns(*warp, random() % 24);
    }
    land_stores(random, 2);
    if (std::exchange(polled_link, false) && rows == 1) sched_yield();  // The other cards are threads.
    for (Block& block : blocks) {
      if (random() % 2) continue;
      for (const auto& work : block.pending) work();
      block.pending.clear();
    }
  }
  land_stores(random, 1);
  munmap(stacks, stack_bytes);
  return !trapped && std::all_of(blocks.begin(), blocks.end(), [](Block& block) { return block.pending.empty(); });
}

}  // namespace emulator
