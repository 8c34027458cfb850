#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "wgmma needs the target sm_90a, and runs on compute capability 9.0 alone"
#endif

// Hopper's inline PTX, in whose place an emulator can put C++.
#ifndef NIBBLESMITH_EMULATED

// Like __syncthreads, for some whole warps. Barriers 1 to 15 are free.
DEVICE void sync_named(u32 barrier, u32 threads) { asm volatile("barrier.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory"); }

// Like __syncthreads, for all threads of the cluster, which may call it from different places.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory"); }

// An mbarrier's phase ends when its arrivals, and all bytes that they announced, have come.
DEVICE void init_mbarrier(u64& barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

// Shows this thread's new mbarriers to the cluster, and to bulk copies. A barrier must follow.
DEVICE void fence_mbarrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;\n\tfence.proxy.async.shared::cta;" ::: "memory");
}

// Under a predicate, because a branch between wgmmas can make ptxas serialize them.
DEVICE void arrive_if(bool condition, u64& barrier) {
    asm volatile("{\n\t.reg .pred arrives;\n\tsetp.ne.u32 arrives, %1, 0;\n\t@arrives mbarrier.arrive.shared::cta.b64 _, [%0];\n\t}"
        :: "r"(shared_address(&barrier)), "r"((u32)condition) : "memory");
}

// The same, at the mbarrier in that place of the cluster's block with this rank.
DEVICE void arrive_in_block_if(bool condition, u64& barrier, u32 rank) {
    asm volatile("{\n\t.reg .pred arrives;\n\t.reg .b32 remote;\n\tsetp.ne.u32 arrives, %2, 0;\n\t"
        "mapa.shared::cluster.u32 remote, %0, %1;\n\t@arrives mbarrier.arrive.shared::cluster.b64 _, [remote];\n\t}"
        :: "r"(shared_address(&barrier)), "r"(rank), "r"((u32)condition) : "memory");
}

DEVICE void arrive_expecting(u64& barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity. The first phase has 0, and a wait for 1 passes during it.
DEVICE void await_phase(u64& barrier, u32 parity) {
    u32 has_ended;
    do {
        asm volatile("{\n\t.reg .pred ended;\n\tmbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;\n\t"
            "selp.u32 %0, 1, 0, ended;\n\t}"
            : "=r"(has_ended) : "r"(shared_address(&barrier)), "r"(parity) : "memory");
    } while (!has_ended);
}

// Starts a copy, whose bytes `barrier` counts. Both addresses and the size are multiples of 16.
DEVICE void copy_bulk(void* shared, const void* global, u32 bytes, u64& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :: "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// The same, to each block of the cluster that has a bit in `ranks`.
DEVICE void multicast_bulk(void* shared, const void* global, u32 bytes, u64& barrier, u16 ranks) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
        :: "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(shared_address(&barrier)), "h"(ranks) : "memory");
}

// Must lie between a write to registers of A or D and the wgmma that takes them.
DEVICE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// A warpgroup starts to add A[64][16] * B[16][ROWS] to D. A warp has 16 rows, with A and each four
// registers of D as in `mma_f16`. `b` describes shared memory. The last operands say: add to D,
// negate neither side, and K is contiguous in B.
#define WGMMA(type) asm volatile("{\n\t.reg .pred adds;\n\tsetp.ne.b32 adds, 1, 0;\n\t" \
    "wgmma.mma_async.sync.aligned." WGMMA_SHAPE ".f32." type "." type " " WGMMA_OPERANDS ", adds, 1, 1, 0;\n\t}" \
    : WGMMA_SUMS(d) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory")

template <bool IS_F16> DEVICE void wgmma(float (&d)[ROWS / 2], const u32 (&a)[4], u64 b) {
    if constexpr (IS_F16) WGMMA("f16");
    else WGMMA("bf16");
}

// Closes a group of wgmmas.
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all groups but the latest PENDING. Until then a wgmma owns its A, its B and its D.
template <int PENDING> DEVICE void await_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving work on these registers across a fence or a wait.
template <int COUNT> DEVICE void pin(float (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i]) :: "memory");
}

template <int COUNT> DEVICE void pin(u32 (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(values[i]) :: "memory");
}

// A whole warpgroup goes down, or up, to COUNT registers a thread. A claim waits until others have released enough.
template <int COUNT> DEVICE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }

#endif
