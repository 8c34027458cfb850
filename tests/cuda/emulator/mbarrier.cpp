// mbarriers and the bulk copies that signal them, after "Parallel Synchronization and Communication
// Instructions: mbarrier" and "cp.async.bulk" in NVIDIA's "Parallel Thread Execution ISA".
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "asynchronous.h"
#include "hopper.h"

namespace emulator {
namespace {

// The limit of an mbarrier's arrivals, and of its bytes in either direction.
constexpr int MOST_COUNT = (1 << 20) - 1;

struct Barrier {
    int arrivals, pending_arrivals, pending_bytes;
    unsigned phase;
    // The thread that initialized it, until that thread's fence.
    int unfenced_by;
};

struct Copy {
    unsigned rank, offset;
    std::vector<unsigned char> data;
    Barrier* barrier;
    int line;
};

// By rank and offset.
std::map<std::pair<unsigned, unsigned>, Barrier> barriers;
std::vector<Copy> copies;
std::vector<Traffic> traffics[MOST_CLUSTER_BLOCKS];

unsigned offset_of(const void* p, size_t bytes, size_t alignment, const char* what, int line) {
    Memory memory = dynamic_memory(block_rank());
    if (!memory.holds(p, bytes)) fail(ILLEGAL_ADDRESS, "line %d: %s outside dynamic shared memory", line, what);
    unsigned offset = (const unsigned char*)p - memory.start;
    if (offset % alignment) fail(MISALIGNED_ADDRESS, "line %d: %s not aligned to %zu bytes", line, what, alignment);
    return offset;
}

// The barrier that lies in the block of `rank` where `own` lies in this one.
Barrier& find(const unsigned long long& own, unsigned rank, int line) {
    if (rank >= cluster_blocks()) fail(ILLEGAL_ADDRESS, "line %d: the cluster has no block %u", line, rank);
    if (has_ended(rank)) fail(LAUNCH_FAILED, "line %d: block %u of the cluster has already ended", line, rank);
    auto found = barriers.find({rank, offset_of(&own, 8, 8, "an mbarrier", line)});
    if (found == barriers.end()) fail(LAUNCH_FAILED, "line %d: the mbarrier is not initialized", line);
    return found->second;
}

void count(Barrier& barrier, int arrivals, int bytes, int line) {
    barrier.pending_arrivals -= arrivals;
    barrier.pending_bytes += bytes;
    if (barrier.pending_arrivals < 0) fail(LAUNCH_FAILED, "line %d: more arrivals than the mbarrier's phase expects", line);
    if (abs(barrier.pending_bytes) > MOST_COUNT) fail(LAUNCH_FAILED, "line %d: more bytes than an mbarrier can count", line);
    if (barrier.pending_arrivals || barrier.pending_bytes) return;
    barrier.phase++;
    barrier.pending_arrivals = barrier.arrivals;
}

// The destination is garbage for as long as it could be on a device.
void start_copy(unsigned rank, void* shared, const void* global, unsigned bytes, unsigned long long& own, int line) {
    unsigned offset = offset_of(shared, bytes, 16, "a bulk copy", line);
    if (size_t(global) % 16 || bytes % 16 || !bytes) fail(MISALIGNED_ADDRESS, "line %d: a bulk copy of %u bytes from %p", line, bytes, global);
    Barrier& barrier = find(own, rank, line);
    if (barrier.unfenced_by >= 0) fail(LAUNCH_FAILED, "line %d: no fence follows the initialization of the copy's mbarrier", line);
    for (unsigned at = offset; at < offset + bytes; at += 16) {
        if (traffic(rank, at).wgmmas) fail(LAUNCH_FAILED, "line %d: a bulk copy overwrites what a wgmma in flight reads", line);
        if (traffic(rank, at).copies++) fail(LAUNCH_FAILED, "line %d: a bulk copy overwrites what a copy in flight writes", line);
    }
    copies.push_back({rank, offset, std::vector<unsigned char>(bytes), &barrier, line});
    memcpy(copies.back().data.data(), global, bytes);
    memset(dynamic_memory(rank).start + offset, 0xff, bytes);
}

void end_copy(const Copy& copy) {
    unsigned char* destination = dynamic_memory(copy.rank).start + copy.offset;
    for (size_t at = 0; at < copy.data.size(); at++) {
        if (destination[at] != 0xff) fail(LAUNCH_FAILED, "line %d: a store changed what this bulk copy in flight writes", copy.line);
        if (at % 16 == 0) traffic(copy.rank, copy.offset + at).copies--;
    }
    memcpy(destination, copy.data.data(), copy.data.size());
    count(*copy.barrier, 0, -int(copy.data.size()), copy.line);
}

}  // namespace

Traffic& traffic(unsigned rank, unsigned offset) {
    if (traffics[rank].empty()) traffics[rank].resize(MOST_SHARED_BYTES / 16);
    return traffics[rank][offset / 16];
}

void forget_copies() {
    barriers.clear();
    copies.clear();
    for (auto& block : traffics) block.clear();
}

// Copies end in any order.
bool advance_copies() {
    if (copies.empty()) return false;
    for (unsigned ending = random_below(copies.size() + 1); ending; ending--) {
        std::swap(copies[random_below(copies.size())], copies.back());
        end_copy(copies.back());
        copies.pop_back();
    }
    return true;
}

void expect_no_copies(unsigned rank) {
    for (const Copy& copy : copies)
        if (copy.rank == rank) fail(LAUNCH_FAILED, "line %d: the block ends while this bulk copy is in flight", copy.line);
}

}  // namespace emulator

using namespace emulator;

unsigned shared_address(const void* pointer) { return DYNAMIC_ADDRESS + offset_of(pointer, 0, 1, "shared_address", 0); }

void init_mbarrier(unsigned long long& barrier, unsigned arrivals, int line) {
    if (arrivals - 1 >= MOST_COUNT) fail(LAUNCH_FAILED, "line %d: an mbarrier for %u arrivals", line, arrivals);
    barriers[{block_rank(), offset_of(&barrier, 8, 8, "an mbarrier", line)}] = {int(arrivals), int(arrivals), 0, 0, int(thread_rank())};
}

void fence_mbarrier_init() {
    for (auto& [place, barrier] : barriers)
        if (place.first == block_rank() && barrier.unfenced_by == int(thread_rank())) barrier.unfenced_by = -1;
}

void arrive_if(bool condition, unsigned long long& barrier, int line) { arrive_in_block_if(condition, barrier, block_rank(), line); }

void arrive_in_block_if(bool condition, unsigned long long& barrier, unsigned rank, int line) {
    if (condition) count(find(barrier, rank, line), 1, 0, line);
}

void arrive_expecting(unsigned long long& barrier, unsigned bytes, int line) { count(find(barrier, block_rank(), line), 1, bytes, line); }

// A parity names the current phase or the one before it, so the odd one is over from the start.
void await_phase(unsigned long long& own, unsigned parity, int line) {
    if (parity > 1) fail(LAUNCH_FAILED, "line %d: a parity of %u", line, parity);
    const Barrier& barrier = find(own, block_rank(), line);
    wait_until([&] { return barrier.phase % 2 != parity; }, "an mbarrier", line);
}

void copy_bulk(void* shared, const void* global, unsigned bytes, unsigned long long& barrier, int line) {
    start_copy(block_rank(), shared, global, bytes, barrier, line);
}

// Each block gets the bytes, and the signal, at the same offsets.
void multicast_bulk(void* shared, const void* global, unsigned bytes, unsigned long long& barrier, unsigned short ranks, int line) {
    for (unsigned rank = 0; rank < 16; rank++)
        if (ranks >> rank & 1) start_copy(rank, shared, global, bytes, barrier, line);
}
