#include "emulator/fiber.h"

#include <sys/mman.h>

#include <new>

// Saves the callee-saved registers on this stack and its pointer in `*from`, then restores those of
// the stack `to`. A new fiber "returns" to `enter_fiber`, with its function in two of them.
void switch_stack(void** from, void* to) asm("ck_switch_stack");
void enter_fiber() asm("ck_enter_fiber");

#if defined(__x86_64__)
constexpr int frame_words = 7, entry_word = 0, argument_word = 1, return_word = 6;
asm(R"(
  .text
  .p2align 4
  .globl ck_switch_stack
  .globl ck_enter_fiber
ck_switch_stack:
  pushq %rbp
  pushq %rbx
  pushq %r12
  pushq %r13
  pushq %r14
  pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15
  popq %r14
  popq %r13
  popq %r12
  popq %rbx
  popq %rbp
  ret
ck_enter_fiber:
  movq %r14, %rdi
  callq *%r15
)");
#elif defined(__aarch64__)
constexpr int frame_words = 20, entry_word = 0, argument_word = 1, return_word = 11;
asm(R"(
  .text
  .p2align 4
  .globl ck_switch_stack
  .globl ck_enter_fiber
ck_switch_stack:
  stp x19, x20, [sp, #-160]!
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x9, sp
  str x9, [x0]
  mov sp, x1
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  ldp x19, x20, [sp], #160
  ret
ck_enter_fiber:
  mov x0, x20
  blr x19
)");
#else
#error "The emulator runs on x86-64 and AArch64."
#endif

namespace ck::emulator {
namespace {

// Pages that a fiber never touches cost nothing. The guard is a whole page at any page size.
constexpr std::size_t guard_bytes = 64 << 10;
constexpr std::size_t mapping_bytes = guard_bytes + (256 << 10);

}  // namespace

Fiber::Fiber(int colour) {
  void* mapping =
      mmap(nullptr, mapping_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mprotect(mapping, guard_bytes, PROT_NONE);
  mapping_ = static_cast<std::byte*>(mapping);
  top_ = mapping_ + mapping_bytes - colour % 64 * 576;
}

Fiber::~Fiber() { munmap(mapping_, mapping_bytes); }

void Fiber::restart(void (*entry)(void*), void* argument) {
  void** frame = reinterpret_cast<void**>(top_) - frame_words;
  frame[entry_word] = reinterpret_cast<void*>(entry);
  frame[argument_word] = argument;
  frame[return_word] = reinterpret_cast<void*>(enter_fiber);
  stack_pointer_ = frame;
}

void Fiber::resume() { switch_stack(&caller_stack_pointer_, stack_pointer_); }

void Fiber::suspend() { switch_stack(&stack_pointer_, caller_stack_pointer_); }

bool Fiber::stack_holds(const void* address) const { return address >= mapping_ && address < top_; }

}  // namespace ck::emulator
