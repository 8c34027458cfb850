// Runs a kernel, one cluster of blocks at a time and each thread as a fiber. One launch at a time.
#pragma once
#include <cstddef>

#include "device.h"
#include "status.h"

namespace emulator {

constexpr unsigned MOST_SHARED_BYTES = 227 << 10, MOST_CLUSTER_BLOCKS = 8;

struct Memory {
    unsigned char* start;
    size_t bytes;
    bool holds(const void* p, size_t count) const { return count <= bytes && size_t(p) - size_t(start) <= bytes - count; }
};

// Memory between two guard pages, whose end is less than 16 bytes from the second. Null if there is none.
unsigned char* map_guarded(size_t bytes);
void unmap_guarded(Memory);

struct Launch {
    const char* name;
    const Entry* entry;
    uint3 grid, block;
    unsigned dynamic_bytes;
    Memory static_shared;
    void** arguments;
};
Status run(const Launch&);

// The rest is for code that runs inside a kernel.

// Ends the launch, and says why on stderr.
[[noreturn, gnu::format(printf, 2, 3)]] void fail(Status, const char* format, ...);

// The running block's place in its cluster, and the running thread's in its block.
unsigned block_rank();
unsigned thread_rank();
unsigned cluster_blocks();
Memory dynamic_memory(unsigned rank);
bool has_ended(unsigned rank);

// From the launch's seeded sequence.
unsigned random_below(unsigned bound);

// Lets other threads run until `is_over(context)`. If that can never be, the launch fails, naming `what`.
void wait_until(bool (*is_over)(const void*), const void* context, const char* what, int line);
template <class Condition> void wait_until(const Condition& is_over, const char* what, int line) {
    wait_until([](const void* condition) { return (*(const Condition*)condition)(); }, &is_over, what, line);
}

// Fails unless these are 16 aligned bytes of shared memory.
void expect_shared(const void* p, const char* operation, int line);

struct WarpOperation {
    const char* name;
    // Gets each lane's operands, or null for a lane that takes no part.
    void (*perform)(void* const (&operands)[32]);
    // All 32 lanes must come to the same line.
    bool aligned;
};
// Returns when the lanes in `mask` have arrived and the operation is done.
void join_warp(const WarpOperation&, unsigned mask, void* operands, int line);

}  // namespace emulator
