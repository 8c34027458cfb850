#include "scheduler.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <vector>

#include "fiber.h"
#include "ptx.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;

struct Copy {
    void* destination;
    uint4 data;
    unsigned group;
};

struct Thread {
    enum { READY, AT_WARP_OPERATION, AT_BARRIER, RETURNED } state;
    void* fiber;
    uint3 index;
    // What it waits at.
    int line;
    const WarpOperation* operation;
    unsigned mask;
    void* operands;

    unsigned char* stack;
    std::vector<Copy> copies;
    unsigned committed_groups;
};

Thread threads[1024], *current;
void* scheduler;
const Launch* launch;
Memory dynamic;
sigjmp_buf abandon;
thread_local bool in_kernel;
char failure[256];

// Seeded anew for each launch from the number of launches, so that a run can be repeated.
unsigned long long random_state, launches;
unsigned random_below(unsigned bound) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 32) * bound >> 32;
}

void shuffle_order(unsigned* order, unsigned count) {
    for (unsigned i = 0; i < count; i++) {
        unsigned j = random_below(i + 1);
        order[i] = order[j];
        order[j] = i;
    }
}

uint3 unflatten(unsigned i, uint3 size) { return {i % size.x, i / size.x % size.y, i / size.x / size.y}; }

void suspend(decltype(Thread::state) state, int line) {
    current->state = state;
    current->line = line;
    switch_fiber(&current->fiber, scheduler);
}

void thread_body() {
    launch->entry->call(launch->arguments);
    suspend(Thread::RETURNED, 0);
}

const WarpOperation SYNC_WARP = {"__syncwarp", [](void* const (&)[32]) {}, false};

// Performs the operation that `first` waits at, if all its lanes are there.
bool try_operation(Thread* lanes, unsigned count, const Thread& first) {
    void* operands[32] = {};
    const WarpOperation& operation = *first.operation;
    if (operation.aligned && count < 32) return false;
    for (unsigned i = 0; i < count; i++) {
        const Thread& lane = lanes[i];
        if (!(first.mask >> i & 1) || (lane.state == Thread::RETURNED && &operation == &SYNC_WARP)) continue;
        if (lane.state != Thread::AT_WARP_OPERATION || lane.operation != &operation || lane.mask != first.mask) return false;
        if (operation.aligned && lane.line != first.line) return false;
        operands[i] = lane.operands;
    }
    operation.perform(operands);
    for (unsigned i = 0; i < count; i++)
        if (operands[i]) lanes[i].state = Thread::READY;
    return true;
}

// Until every lane has returned or waits at a barrier.
void run_warp(Thread* lanes, unsigned count) {
    for (;;) {
        for (unsigned i = 0, flip = random_below(32); i < 32; i++) {
            if ((i ^ flip) >= count || lanes[i ^ flip].state != Thread::READY) continue;
            current = &lanes[i ^ flip];
            threadIdx = current->index;
            switch_fiber(&scheduler, current->fiber);
        }
        const Thread* waiting = nullptr;
        bool progress = false;
        for (unsigned i = 0; i < count; i++) {
            if (lanes[i].state != Thread::AT_WARP_OPERATION) continue;
            waiting = &lanes[i];
            progress |= try_operation(lanes, count, lanes[i]);
        }
        if (!waiting) return;
        if (progress) continue;
        threadIdx = waiting->index;
        fail(LAUNCH_FAILED, "line %d: not all lanes of %#x reach %s", waiting->line, waiting->mask, waiting->operation->name);
    }
}

// False if all threads have returned.
bool release_barrier(unsigned count) {
    const Thread* first = nullptr;
    for (Thread* thread = threads; thread < threads + count; thread++) {
        if (thread->state != Thread::AT_BARRIER) continue;
        if (!first) first = thread;
        if (thread->line != first->line) {
            threadIdx = thread->index;
            fail(LAUNCH_FAILED, "line %d: other threads wait at the __syncthreads of line %d", thread->line, first->line);
        }
        thread->state = Thread::READY;
    }
    return first;
}

void run_block() {
    memset(dynamic.start, 0xff, dynamic.bytes);
    memset(launch->static_shared.start, 0xff, launch->static_shared.bytes);
    unsigned count = blockDim.x * blockDim.y * blockDim.z, warps = (count + 31) / 32, order[32] = {};
    for (unsigned i = 0; i < count; i++) {
        Thread& thread = threads[i];
        if (!thread.stack) thread.stack = map_guarded(STACK_BYTES);
        if (!thread.stack) fail(OUT_OF_MEMORY, "no memory for a stack");
        // Staggered, or all stacks would compete for the same few cache sets.
        thread.fiber = new_fiber(thread.stack + STACK_BYTES - i % 64 * 320, thread_body);
        thread.state = Thread::READY;
        thread.index = unflatten(i, blockDim);
        thread.copies.clear();
        thread.committed_groups = 0;
    }
    do {
        shuffle_order(order, warps);
        for (unsigned i = 0; i < warps; i++) {
            unsigned first = order[i] * 32;
            run_warp(threads + first, count - first < 32 ? count - first : 32);
        }
    } while (release_barrier(count));
}

struct sigaction earlier_actions[NSIG];

void on_signal(int number, siginfo_t* info, void*) {
    if (in_kernel && number == SIGFPE) fail(LAUNCH_FAILED, "integer division by zero");
    if (in_kernel) {
        size_t offset = (unsigned char*)info->si_addr - dynamic.start;
        if (offset < dynamic.bytes + MOST_SHARED_BYTES)
            fail(ILLEGAL_ADDRESS, "access to byte %zu of %zu bytes of dynamic shared memory", offset, dynamic.bytes);
        fail(ILLEGAL_ADDRESS, "access to %p, outside any allocation", info->si_addr);
    }
    // Not a kernel's. The instruction faults again, into the earlier handler.
    sigaction(number, &earlier_actions[number], nullptr);
}

bool catch_signals() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(number, &action, &earlier_actions[number]);
    return true;
}

constexpr size_t GUARD_BYTES = 256 << 10;
size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

unsigned char* map_guarded(size_t bytes) {
    size_t usable = round_up(bytes, getpagesize());
    auto base = (unsigned char*)mmap(nullptr, usable + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED || mprotect(base + GUARD_BYTES, usable, PROT_READ | PROT_WRITE)) return nullptr;
    return base + GUARD_BYTES + usable - round_up(bytes, 16);
}

void unmap_guarded(Memory memory) {
    size_t usable = round_up(memory.bytes, getpagesize());
    munmap(memory.start + round_up(memory.bytes, 16) - usable - GUARD_BYTES, usable + 2 * GUARD_BYTES);
}

Status run(const Launch& request) {
    [[maybe_unused]] static bool catching = catch_signals();
    static unsigned char* shared = map_guarded(MOST_SHARED_BYTES);
    launch = &request;
    dynamic = {shared + MOST_SHARED_BYTES - round_up(request.dynamic_bytes, 16), request.dynamic_bytes};
    gridDim = request.grid;
    blockDim = request.block;
    random_state = ++launches * 0x9e3779b97f4a7c15;
    std::vector<unsigned> order(size_t(gridDim.x) * gridDim.y * gridDim.z);
    shuffle_order(order.data(), order.size());

    if (int status = sigsetjmp(abandon, false)) {
        in_kernel = false;
        fprintf(stderr, "CUDA emulator: %s, block (%u, %u, %u), thread (%u, %u, %u): %s\n", launch->name,
                blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z, failure);
        return Status(status);
    }
    in_kernel = true;
    for (unsigned block : order) {
        blockIdx = unflatten(block, gridDim);
        run_block();
    }
    in_kernel = false;
    return SUCCESS;
}

void fail(Status status, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure, sizeof failure, format, arguments);
    va_end(arguments);
    siglongjmp(abandon, status);
}

void expect_shared(const void* p, const char* operation, int line) {
    if (!dynamic.holds(p, 16) && !launch->static_shared.holds(p, 16))
        fail(ILLEGAL_ADDRESS, "line %d: %s outside shared memory", line, operation);
    if (size_t(p) % 16) fail(MISALIGNED_ADDRESS, "line %d: %s at a shared address not aligned to 16 bytes", line, operation);
}

void join_warp(const WarpOperation& operation, unsigned mask, void* operands, int line) {
    if (!(mask >> (current - threads) % 32 & 1)) fail(LAUNCH_FAILED, "line %d: %s by a lane outside %#x", line, operation.name, mask);
    current->operation = &operation;
    current->mask = mask;
    current->operands = operands;
    suspend(Thread::AT_WARP_OPERATION, line);
}

unsigned long long shuffle(Shuffle kind, unsigned mask, unsigned long long bits, int operand, int width, int line) {
    struct Operands { unsigned long long given, taken; int source; };
    static const WarpOperation SHUFFLE = {"a shuffle", [](void* const (&lanes)[32]) {
        for (void* lane : lanes) {
            if (!lane) continue;
            auto source = (Operands*)lanes[((Operands*)lane)->source];
            ((Operands*)lane)->taken = source ? source->given : ~0ull;
        }
    }, false};

    int lane = (current - threads) % 32, first = lane & -width;
    operand &= 31;
    int source = kind == Shuffle::index ? first + operand % width
               : kind == Shuffle::up    ? lane - operand
               : kind == Shuffle::down  ? lane + operand
                                        : lane ^ operand;
    if (source >= first + width || (kind == Shuffle::up && source < first)) source = lane;
    Operands operands = {bits, 0, source};
    join_warp(SHUFFLE, mask, &operands, line);
    return operands.taken;
}

void deliver_copies(unsigned pending) {
    auto& copies = current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + pending < current->committed_groups; ++copy)
        memcpy(copy->destination, &copy->data, 16);
    copies.erase(copies.begin(), copy);
}

}  // namespace emulator

using namespace emulator;

void __syncthreads(int line) { suspend(Thread::AT_BARRIER, line); }
void __syncwarp(unsigned mask, int line) { join_warp(SYNC_WARP, mask, current, line); }
unsigned char* dynamic_shared() { return dynamic.start; }

// The destination is garbage for as long as it could be on a device.
void copy_async(void* shared, const void* global, bool exists, int line) {
    expect_shared(shared, "copy_async", line);
    if (size_t(global) % 16) fail(MISALIGNED_ADDRESS, "line %d: copy_async from %p", line, global);
    current->copies.push_back({shared, exists ? *(const uint4*)global : uint4{}, current->committed_groups});
    memset(shared, 0xff, 16);
}

void commit_copies() { current->committed_groups++; }

// Modules are compiled with some of g++'s sanitizers, which call these.
struct Location { const char* file; unsigned line, column; };
extern "C" {
void __ubsan_handle_type_mismatch_v1_abort(Location* at, void* p) {
    fail(MISALIGNED_ADDRESS, "%s:%u: misaligned access to %p", at->file, at->line, p);
}
void __ubsan_handle_out_of_bounds_abort(Location* at, size_t index) {
    fail(ILLEGAL_ADDRESS, "%s:%u: index %d is outside its array", at->file, at->line, int(index));
}
void __ubsan_handle_float_cast_overflow_abort(Location* at, size_t) {
    fail(LAUNCH_FAILED, "%s:%u: a float does not fit its cast; __float2int_rz and its kin saturate", at->file, at->line);
}
}
