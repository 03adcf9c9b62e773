// A grid of CUDA threads as fibers on one CPU thread. Warps take turns in a shuffled order, and some sit a turn
// out, so that a missing barrier or wait shows as a wrong result. Within a turn, each lane hands over to the next.
#pragma once

// Switching fibers in the kernel's own functions lets the CPU predict where each goes on.
#define IN_PLACE [[gnu::always_inline]] inline

namespace emulator {

struct Context {
  void* saved[5];
};
struct Fiber : Context {
  int row, block, thread;
  void* shared;
  struct Warp* warp;
  unsigned word;  // What a shuffle or a reduction gave this lane,
  float sums[4];  // and what an MMA did.
};

// Each runtime loads its own copy of a build, and runs it on one thread.
[[gnu::visibility("hidden")]] extern Fiber* current;

#ifdef __x86_64__
IN_PLACE void switch_context(Context* from, Context* to) {
  asm volatile(
      "lea 1f(%%rip), %%rax; mov %%rax, (%0); mov %%rsp, 8(%0); mov %%rbp, 16(%0);"
      "mov 8(%1), %%rsp; mov 16(%1), %%rbp; jmp *(%1); 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
        "cc", "memory");
}
#else
// Slower, but still with no system call, unlike swapcontext.
[[gnu::noinline]] inline void jump(Context* to) { __builtin_longjmp(to->saved, 1); }
[[gnu::noinline]] inline void switch_context(Context* from, Context* to) {
  if (!__builtin_setjmp(from->saved)) jump(to);
}
#endif

// The functions that return this only note what the current fiber waits for. `wait` does the waiting.
struct [[nodiscard]] Handover {
  Context *from, *to;
};
IN_PLACE void wait(Handover handover) { switch_context(handover.from, handover.to); }

Handover after_poll();
Handover meet_warp();
Handover meet_block();
Handover meet_first(int threads);

// These meet the warp too. The last lane to come does the work for all, and leaves each its part in its Fiber.
enum class Reduction { kMax, kAdd, kOr, kSame };
Handover shuffle(unsigned word, int lane);
Handover reduce(unsigned word, Reduction reduction);
Handover mma(const float* c, const unsigned* a, const unsigned* b, bool bf16);

void trap();
void fail(const char* problem);
inline void require(bool holds, const char* problem) {
  if (!holds) fail(problem);
}
unsigned long long nanoseconds();

// A block's late work is done in the order in which it was asked for.
void copy_later(void* to, const void* from, unsigned bytes);
void call_later(void (*work)(unsigned long long*), unsigned long long* argument);
// A store that leaves the card. Each takes its own time, so they land in any order.
void store_later(unsigned* to, unsigned word);
unsigned load_from_link(const unsigned* from);

using Kernel = void (*)(const void* arguments);
// For a kernel whose threads never wait for each other.
bool run_in_order(int blocks, int threads, Kernel kernel, const void* arguments);
// Returns whether every thread ended, with no trap and no copy still on its way. Block `absent`, counted through all
// rows, never starts.
bool run_together(int blocks, int rows, int threads, int shared_bytes, int absent, Kernel kernel,
                  const void* arguments);

}  // namespace emulator
