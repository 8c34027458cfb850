// Switches stacks without the system call that swapcontext makes. A fiber is its stack pointer.
#pragma once

extern "C" [[gnu::visibility("hidden")]] void switch_fiber(void** from, void* to);

#if defined(__x86_64__)
asm(R"(
    .pushsection .text
switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
#elif defined(__aarch64__)
asm(R"(
    .pushsection .text
    .balign 4
switch_fiber:
    stp x29, x30, [sp, -160]!
    stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
    stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
    stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]
    ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
    ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
    ldp x29, x30, [sp], 160
    ret
    .popsection
)");
constexpr int FRAME_WORDS = 20, RETURN_WORD = 1;
#else
#error "the CUDA emulator needs x86-64 or AArch64"
#endif

// `top` is aligned to 16 bytes, and `body` never returns.
inline void* new_fiber(void* top, void (*body)()) {
    void** frame = (void**)top - FRAME_WORDS;
    frame[RETURN_WORD] = (void*)body;
    return frame;
}
