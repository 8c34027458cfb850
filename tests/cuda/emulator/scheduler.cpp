#include "scheduler.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <vector>

#include "asynchronous.h"
#include "fiber.h"
#include "ptx.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 256 << 10;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

struct Copy {
    void* destination;
    uint4 data;
    unsigned group;
};

struct Thread {
    enum { READY, AT_WARP_OPERATION, AT_BARRIER, WAITING, RETURNED } state;
    void* fiber;
    uint3 index;
    // What it waits at.
    int line;
    const WarpOperation* operation;
    unsigned mask;
    void* operands;
    bool (*is_over)(const void*);
    const void* condition;
    const char* awaited;

    unsigned char* stack;
    std::vector<Copy> copies;
    unsigned committed_groups;
};

// A barrier that threads wait at until enough have come.
struct Meeting {
    unsigned expected, arrived, round;
};

struct Block {
    Thread threads[1024];
    uint3 index;
    Memory dynamic;
    // A module has its __shared__ variables once, so they are kept here while another block runs.
    std::vector<unsigned char> static_shared;
    Meeting named_barriers[16];
    bool has_ended;
};

Block blocks[MOST_CLUSTER_BLOCKS], *block;
Meeting cluster_barrier;
Thread* current;
void* scheduler;
const Launch* launch;
sigjmp_buf abandon;
thread_local bool in_kernel;
char failure[256];

// Seeded anew for each launch from the number of launches, so that a run can be repeated.
unsigned long long random_state, launches;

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

// Until every lane has returned, or waits for something outside the warp.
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
        for (unsigned i = 0; i < count; i++)
            if (lanes[i].state == Thread::WAITING) return;
        threadIdx = waiting->index;
        fail(LAUNCH_FAILED, "line %d: not all lanes of %#x reach %s", waiting->line, waiting->mask, waiting->operation->name);
    }
}

unsigned block_threads() { return blockDim.x * blockDim.y * blockDim.z; }

// Readies the threads whose wait is over, and returns whether there were any.
bool wake_threads() {
    Thread *threads = block->threads, *end = threads + block_threads();
    const Thread* first = nullptr;
    bool any_waits = false, any_woke = false;
    for (Thread* thread = threads; thread < end; thread++) {
        if (thread->state == Thread::AT_BARRIER && !first) first = thread;
        if (thread->state != Thread::WAITING) continue;
        any_waits = true;
        if (thread->is_over(thread->condition)) thread->state = Thread::READY, any_woke = true;
    }
    if (any_waits) return any_woke;
    if (!first) {
        block->has_ended = true;
        expect_no_copies(block_rank());
        expect_no_wgmmas(block_rank());
        return false;
    }
    for (Thread* thread = threads; thread < end; thread++) {
        if (thread->state != Thread::AT_BARRIER) continue;
        if (thread->line != first->line) {
            threadIdx = thread->index;
            fail(LAUNCH_FAILED, "line %d: other threads wait at the __syncthreads of line %d", thread->line, first->line);
        }
        thread->state = Thread::READY;
    }
    return true;
}

void enter(Block& next) {
    Memory variables = launch->static_shared;
    if (block != &next) {
        block->static_shared.assign(variables.start, variables.start + variables.bytes);
        memcpy(variables.start, next.static_shared.data(), variables.bytes);
    }
    block = &next;
    blockIdx = next.index;
}

void start_block(Block& started, uint3 index) {
    static unsigned char* memories[MOST_CLUSTER_BLOCKS];
    unsigned char*& memory = memories[&started - blocks];
    if (!memory && !(memory = map_guarded(MOST_SHARED_BYTES))) fail(OUT_OF_MEMORY, "no memory for a block");
    started.index = index;
    started.dynamic = {memory + MOST_SHARED_BYTES - round_up(launch->dynamic_bytes, 16), launch->dynamic_bytes};
    started.has_ended = false;
    memset(started.dynamic.start, 0xff, started.dynamic.bytes);
    if (cluster_blocks() > 1) started.static_shared.assign(launch->static_shared.bytes, 0xff);
    for (Meeting& barrier : started.named_barriers) barrier = {};
    for (unsigned i = 0, count = block_threads(); i < count; i++) {
        Thread& thread = started.threads[i];
        if (!thread.stack) thread.stack = map_guarded(STACK_BYTES);
        if (!thread.stack) fail(OUT_OF_MEMORY, "no memory for a stack");
        // Staggered, or all stacks would compete for the same few cache sets.
        thread.fiber = new_fiber(thread.stack + STACK_BYTES - i % 64 * 320, thread_body);
        thread.state = Thread::READY;
        thread.index = unflatten(i, blockDim);
        thread.copies.clear();
        thread.committed_groups = 0;
    }
}

// Until it has ended, or waits for another block or for something in flight.
void run_block() {
    unsigned count = block_threads(), warps = (count + 31) / 32, order[32] = {};
    do {
        shuffle_order(order, warps);
        for (unsigned i = 0; i < warps; i++) {
            unsigned first = order[i] * 32;
            run_warp(block->threads + first, count - first < 32 ? count - first : 32);
        }
    } while (wake_threads());
}

// The first waiting thread of the cluster whose wait is over, or is not.
const Thread* find_waiting(bool is_over) {
    for (Block* other = blocks; other < blocks + cluster_blocks(); other++)
        for (unsigned i = 0; i < block_threads() && !other->has_ended; i++) {
            const Thread& thread = other->threads[i];
            if (thread.state == Thread::WAITING && thread.is_over(thread.condition) == is_over) return enter(*other), &thread;
        }
    return nullptr;
}

void run_cluster(unsigned first_block) {
    unsigned count = cluster_blocks(), order[MOST_CLUSTER_BLOCKS] = {};
    for (unsigned rank = 0; rank < count; rank++) start_block(blocks[rank], unflatten(first_block + rank, gridDim));
    block = blocks;
    memset(launch->static_shared.start, 0xff, launch->static_shared.bytes);
    cluster_barrier = {};
    forget_copies();
    forget_wgmmas();
    for (;;) {
        shuffle_order(order, count);
        for (unsigned i = 0; i < count; i++)
            if (!blocks[order[i]].has_ended) enter(blocks[order[i]]), run_block();
        if (find_waiting(true) || (advance_copies() | advance_wgmmas())) continue;
        const Thread* stuck = find_waiting(false);
        if (!stuck) return;
        threadIdx = stuck->index;
        fail(LAUNCH_FAILED, "line %d: the wait for %s never ends", stuck->line, stuck->awaited);
    }
}

void meet(Meeting& meeting, unsigned threads, const char* what, int line) {
    if (meeting.arrived && meeting.expected != threads)
        fail(LAUNCH_FAILED, "line %d: %s for %u threads, at which others wait for %u", line, what, threads, meeting.expected);
    unsigned round = meeting.round;
    meeting.expected = threads;
    if (++meeting.arrived == threads) meeting = {0, 0, round + 1};
    wait_until([&] { return meeting.round != round; }, what, line);
}

struct sigaction earlier_actions[NSIG];

void on_signal(int number, siginfo_t* info, void*) {
    if (in_kernel && number == SIGFPE) fail(LAUNCH_FAILED, "integer division by zero");
    if (in_kernel) {
        Memory dynamic = block->dynamic;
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
    launch = &request;
    gridDim = request.grid;
    blockDim = request.block;
    random_state = ++launches * 0x9e3779b97f4a7c15;
    std::vector<unsigned> order(size_t(gridDim.x) * gridDim.y * gridDim.z / cluster_blocks());
    shuffle_order(order.data(), order.size());

    if (int status = sigsetjmp(abandon, false)) {
        in_kernel = false;
        fprintf(stderr, "CUDA emulator: %s, block (%u, %u, %u), thread (%u, %u, %u): %s\n", launch->name,
                blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z, failure);
        return Status(status);
    }
    in_kernel = true;
    for (unsigned cluster : order) run_cluster(cluster * cluster_blocks());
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

unsigned block_rank() { return block - blocks; }
unsigned thread_rank() { return current - block->threads; }
unsigned cluster_blocks() { return launch->entry->cluster.x; }
Memory dynamic_memory(unsigned rank) { return blocks[rank].dynamic; }
bool has_ended(unsigned rank) { return blocks[rank].has_ended; }

unsigned random_below(unsigned bound) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 32) * bound >> 32;
}

void wait_until(bool (*is_over)(const void*), const void* context, const char* what, int line) {
    current->is_over = is_over;
    current->condition = context;
    current->awaited = what;
    // A phase can be over and come round again before the thread runs, which a device would miss too.
    while (!is_over(context)) suspend(Thread::WAITING, line);
}

void expect_shared(const void* p, const char* operation, int line) {
    if (!block->dynamic.holds(p, 16) && !launch->static_shared.holds(p, 16))
        fail(ILLEGAL_ADDRESS, "line %d: %s outside shared memory", line, operation);
    if (size_t(p) % 16) fail(MISALIGNED_ADDRESS, "line %d: %s at a shared address not aligned to 16 bytes", line, operation);
}

void join_warp(const WarpOperation& operation, unsigned mask, void* operands, int line) {
    if (!(mask >> thread_rank() % 32 & 1)) fail(LAUNCH_FAILED, "line %d: %s by a lane outside %#x", line, operation.name, mask);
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

    int lane = thread_rank() % 32, first = lane & -width;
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
unsigned char* dynamic_shared() { return block->dynamic.start; }

int __any_sync(unsigned mask, int predicate, int line) {
    static const WarpOperation VOTE = {"__any_sync", [](void* const (&lanes)[32]) {
        bool any = false;
        for (void* lane : lanes) any |= lane && *(int*)lane;
        for (void* lane : lanes)
            if (lane) *(int*)lane = any;
    }, false};
    join_warp(VOTE, mask, &predicate, line);
    return predicate;
}

// Barrier 0 is that of __syncthreads.
void sync_named(unsigned barrier, unsigned threads, int line) {
    if (barrier - 1 >= 15 || threads % 32) fail(LAUNCH_FAILED, "line %d: barrier %u for %u threads", line, barrier, threads);
    meet(block->named_barriers[barrier], threads, "a named barrier", line);
}

void sync_cluster(int line) { meet(cluster_barrier, cluster_blocks() * block_threads(), "the cluster's barrier", line); }

// Why the latest launch that failed did so, for the emulator's own tests.
extern "C" const char* emulator_failure() { return failure; }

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
