// The twins of the functions in templates/cuda/wgmma_ptx.cuh. The longer ones are in mbarrier.cpp and wgmma.cpp.
#pragma once
#include "device.h"

unsigned shared_address(const void* pointer);

void sync_named(unsigned barrier, unsigned threads, int line = __builtin_LINE());
void sync_cluster(int line = __builtin_LINE());

void init_mbarrier(unsigned long long& barrier, unsigned arrivals, int line = __builtin_LINE());
void fence_mbarrier_init();
void arrive_if(bool condition, unsigned long long& barrier, int line = __builtin_LINE());
void arrive_in_block_if(bool condition, unsigned long long& barrier, unsigned rank, int line = __builtin_LINE());
void arrive_expecting(unsigned long long& barrier, unsigned bytes, int line = __builtin_LINE());
void await_phase(unsigned long long& barrier, unsigned parity, int line = __builtin_LINE());
void copy_bulk(void* shared, const void* global, unsigned bytes, unsigned long long& barrier, int line = __builtin_LINE());
void multicast_bulk(void* shared, const void* global, unsigned bytes, unsigned long long& barrier, unsigned short ranks,
                    int line = __builtin_LINE());

namespace emulator {
void start_wgmma(bool is_f16, float* d, int count, const unsigned* a, unsigned long long b, int line);
void retire_wgmma(unsigned pending, int line);
}

void fence_wgmma(int line = __builtin_LINE());
template <bool IS_F16, int COUNT> void wgmma(float (&d)[COUNT], const unsigned (&a)[4], unsigned long long b, int line = __builtin_LINE()) {
    static_assert(COUNT % 4 == 0 && COUNT <= 128, "n is a multiple of 8, up to 256");
    emulator::start_wgmma(IS_F16, d, COUNT, a, b, line);
}
void commit_wgmma(int line = __builtin_LINE());
template <int PENDING> void await_wgmma(int line = __builtin_LINE()) { emulator::retire_wgmma(PENDING, line); }

// These speak only to NVIDIA's compiler and to the register file.
template <class T, int COUNT> void pin(T (&)[COUNT]) {}
template <int COUNT> void release_registers() { static_assert(COUNT % 8 == 0 && COUNT >= 24 && COUNT <= 256); }
template <int COUNT> void claim_registers() { release_registers<COUNT>(); }
