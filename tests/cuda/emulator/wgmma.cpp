// wgmma with A in registers and B in shared memory, K-major. The rules are those of "Asynchronous
// Warpgroup Level Matrix Multiply-Accumulate Instructions" in NVIDIA's "Parallel Thread Execution
// ISA", and the layouts agree with CUTLASS's cute/atom/mma_traits_sm90_gmma.hpp.
//
// A warp multiplies its 16 rows of A when it issues the instruction. Until a wait retires that, its
// sums are hidden, and its operands are watched.
#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "asynchronous.h"
#include "ptx.h"

namespace emulator {
namespace {

// A signalling NaN, which any arithmetic changes.
constexpr unsigned HIDDEN = 0x7fa00bad;

// An A or a D of all the lanes of a warp.
struct Registers {
    unsigned* lanes[32];
    int count;
    bool are_sums;
    // By lane, as of the last fence or wgmma.
    std::vector<unsigned> values;
    unsigned instructions_in_flight;

    bool are_hidden() const { return are_sums && instructions_in_flight; }
    void remember() {
        for (int lane = 0; lane < 32; lane++) memcpy(&values[lane * count], lanes[lane], 4 * count);
    }
    bool have_changed() const {
        unsigned difference = 0;
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < count; i++) difference |= lanes[lane][i] ^ (are_hidden() ? HIDDEN : values[lane * count + i]);
        return difference;
    }
    void show() {
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < count; i++) lanes[lane][i] = are_hidden() ? HIDDEN : values[lane * count + i];
    }
};

// Eight values of K, of one column of B.
struct Piece { unsigned offset; unsigned short values[8]; };

struct Instruction {
    Registers *a, *d;
    std::vector<Piece> b;
    unsigned group;
    int line;
};

struct Warp {
    // By lane 0's address, and the count.
    std::map<std::pair<unsigned*, int>, Registers> registers;
    std::deque<Instruction> in_flight;
    unsigned committed_groups, ended_groups, awaited_groups;
    bool has_fenced;
    // A hash of the instructions so far, in which a warpgroup must agree.
    unsigned long long history;
};

// By the block's rank and the warp's.
std::map<std::pair<unsigned, unsigned>, Warp> warps;

Warp& own_warp() { return warps[{block_rank(), thread_rank() / 32}]; }

// Where K's `half` of column `n` of B lies in dynamic shared memory.
unsigned locate(unsigned long long descriptor, int n, int half, int line) {
    auto bytes = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) << 4; };
    if (descriptor & ~0xc0003fff3fff3fffull) fail(LAUNCH_FAILED, "line %d: descriptor %#llx has a base offset or reserved bits", line, descriptor);
    // Eight columns are that many rows of `width` bytes. A swizzle flips an address's bits from 4 on by those from 7 on.
    const unsigned WIDTHS[] = {16, 128, 64, 32}, width = WIDTHS[descriptor >> 62];
    if (width > 16 && bytes(0) % (8 * width) + 32 > width)
        fail(MISALIGNED_ADDRESS, "line %d: B is not aligned to the %u bytes of its swizzle's pattern", line, 8 * width);
    unsigned address = bytes(0) + n / 8 * bytes(32) + n % 8 * width + half * (width == 16 ? bytes(16) : 16);
    unsigned offset = (address ^ (address >> 7) % (width / 16) << 4) - DYNAMIC_ADDRESS;
    if (size_t(offset) + 16 > dynamic_memory(block_rank()).bytes) fail(ILLEGAL_ADDRESS, "line %d: B is outside dynamic shared memory", line);
    return offset;
}

struct Operands {
    Warp* warp;
    bool is_f16;
    unsigned *a, *d;
    int count;
    unsigned long long b;
    int line;
};

Registers& watch(void* const (&lanes)[32], unsigned* Operands::*which, int count) {
    const Operands& first = *(Operands*)lanes[0];
    auto [entry, is_new] = first.warp->registers.try_emplace({first.*which, count});
    Registers& registers = entry->second;
    if (is_new) {
        registers = {{}, count, false, std::vector<unsigned>(32 * count), 0};
        for (int lane = 0; lane < 32; lane++) registers.lanes[lane] = ((Operands*)lanes[lane])->*which;
        registers.remember();
    }
    const char* name = which == &Operands::a ? "A" : "D";
    if (registers.have_changed() && registers.instructions_in_flight)
        fail(LAUNCH_FAILED, "line %d: registers of %s were written while a wgmma was in flight on them", first.line, name);
    if (registers.have_changed() || !first.warp->has_fenced)
        fail(LAUNCH_FAILED, "line %d: no fence follows the last write to the registers of %s", first.line, name);
    registers.are_sums = which == &Operands::d;
    registers.instructions_in_flight++;
    return registers;
}

void issue(void* const (&lanes)[32]) {
    const Operands& first = *(Operands*)lanes[0];
    for (void* lane : lanes)
        if (((Operands*)lane)->b != first.b) fail(LAUNCH_FAILED, "line %d: the lanes of a wgmma have different descriptors", first.line);
    Warp& warp = *first.warp;
    warp.history = (warp.history ^ first.b ^ first.line) * 0x9e3779b97f4a7c15 + 1;
    warp.in_flight.push_back({&watch(lanes, &Operands::a, 4), &watch(lanes, &Operands::d, first.count), {}, warp.committed_groups, first.line});
    Instruction& instruction = warp.in_flight.back();

    auto widen = [&](unsigned bits) { return first.is_f16 ? f16_to_float(bits) : bit_cast<float>(bits << 16); };
    double a[16][16];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 8; i++)
            a[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = widen(instruction.a->values[4 * lane + i / 2] >> i % 2 * 16);
    for (int n = 0; n < 2 * first.count; n++) {
        double products[16] = {};
        for (int half = 0; half < 2; half++) {
            Piece piece = {locate(first.b, n, half, first.line), {}};
            Traffic& in_flight = traffic(block_rank(), piece.offset);
            if (in_flight.copies) fail(LAUNCH_FAILED, "line %d: a wgmma reads what a bulk copy in flight writes", first.line);
            in_flight.wgmmas++;
            memcpy(piece.values, dynamic_memory(block_rank()).start + piece.offset, 16);
            instruction.b.push_back(piece);
            for (int k = 0; k < 8; k++) {
                double b = widen(piece.values[k]);
#pragma GCC unroll 16
                for (int row = 0; row < 16; row++) products[row] += a[8 * half + k][row] * b;
            }
        }
        for (int row = 0; row < 16; row++) {
            unsigned& sum = instruction.d->values[(row % 8 * 4 + n % 8 / 2) * first.count + n / 8 * 4 + row / 8 * 2 + n % 2];
            sum = bit_cast<unsigned>(float(bit_cast<float>(sum) + products[row]));
        }
    }
    instruction.d->show();
}

void retire(const Instruction& instruction) {
    for (Registers* registers : {instruction.a, instruction.d}) {
        if (registers->have_changed())
            fail(LAUNCH_FAILED, "line %d: registers of %s were written while this wgmma was in flight on them", instruction.line, registers->are_sums ? "D" : "A");
        if (--registers->instructions_in_flight == 0 && registers->are_sums) registers->show();
    }
    for (const Piece& piece : instruction.b) {
        if (memcmp(piece.values, dynamic_memory(block_rank()).start + piece.offset, 16))
            fail(LAUNCH_FAILED, "line %d: a store changed what this wgmma in flight reads", instruction.line);
        traffic(block_rank(), piece.offset).wgmmas--;
    }
}

}  // namespace

void start_wgmma(bool is_f16, float* d, int count, const unsigned* a, unsigned long long b, int line) {
    static const WarpOperation WGMMA = {"wgmma", issue, true};
    Operands operands = {&own_warp(), is_f16, (unsigned*)a, (unsigned*)d, count, b, line};
    join_warp(WGMMA, ~0u, &operands, line);
}

void retire_wgmma(unsigned pending, int line) {
    static const WarpOperation RETIRE = {"await_wgmma", [](void* const (&lanes)[32]) {
        Warp& warp = *(Warp*)lanes[0];
        for (; !warp.in_flight.empty() && warp.in_flight[0].group < warp.ended_groups; warp.in_flight.pop_front()) retire(warp.in_flight[0]);
    }, true};
    Warp& warp = own_warp();
    warp.awaited_groups = warp.committed_groups - std::min(pending, warp.committed_groups);
    wait_until([&] { return warp.ended_groups >= warp.awaited_groups; }, "wgmma", line);
    join_warp(RETIRE, ~0u, &warp, line);
}

void forget_wgmmas() { warps.clear(); }

bool advance_wgmmas() {
    bool any = false;
    for (auto& [place, warp] : warps) {
        if (warp.ended_groups >= warp.awaited_groups) continue;
        any = true;
        if (random_below(2)) warp.ended_groups = warp.awaited_groups;
    }
    return any;
}

void expect_no_wgmmas(unsigned rank) {
    for (auto& [place, warp] : warps) {
        if (place.first != rank) continue;
        if (!warp.in_flight.empty()) fail(LAUNCH_FAILED, "line %d: the block ends while this wgmma is in flight", warp.in_flight[0].line);
        for (unsigned other = place.second / 4 * 4; other < place.second / 4 * 4 + 4; other++) {
            auto found = warps.find({rank, other});
            if (found == warps.end() || found->second.history != warp.history)
                fail(LAUNCH_FAILED, "warps %u and %u of a warpgroup did not issue the same wgmmas", place.second, other);
        }
    }
}

}  // namespace emulator

using namespace emulator;

void fence_wgmma(int line) {
    static const WarpOperation FENCE = {"fence_wgmma", [](void* const (&lanes)[32]) {
        Warp& warp = *(Warp*)lanes[0];
        warp.has_fenced = true;
        for (auto& [place, registers] : warp.registers)
            if (!registers.instructions_in_flight) registers.remember();
    }, true};
    join_warp(FENCE, ~0u, &own_warp(), line);
}

void commit_wgmma(int line) {
    static const WarpOperation COMMIT = {"commit_wgmma", [](void* const (&lanes)[32]) { ((Warp*)lanes[0])->committed_groups++; }, true};
    join_warp(COMMIT, ~0u, &own_warp(), line);
}
