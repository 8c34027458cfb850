// What goes on beside a cluster's threads: bulk copies (mbarrier.cpp) and wgmma (wgmma.cpp). Either
// ends only when no thread can run, which is as late as a device may end it.
#pragma once
#include "scheduler.h"

namespace emulator {

// Where dynamic shared memory starts. A device promises 16 bytes of alignment, so this has no more.
constexpr unsigned DYNAMIC_ADDRESS = 1024 + 16;

// What is in flight on 16 bytes of a block's dynamic shared memory.
struct Traffic { unsigned short wgmmas, copies; };
Traffic& traffic(unsigned rank, unsigned offset);

// Before a cluster starts.
void forget_copies();
void forget_wgmmas();

// Each ends a random part of what is in flight, and returns false if there is nothing to end.
bool advance_copies();
bool advance_wgmmas();

// When the last thread of a block has returned.
void expect_no_copies(unsigned rank);
void expect_no_wgmmas(unsigned rank);

}  // namespace emulator
