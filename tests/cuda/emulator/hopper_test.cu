// A small pipeline of bulk copies and wgmma, for tests/emulator.rs. It is right unless `mistake` names
// one. Each block of a cluster computes d[64][N] = a[64][K] * b[N][K]^T, with its own a.
typedef unsigned char u8;
typedef unsigned u32;
typedef unsigned long long u64;

constexpr int N = 24, STEPS = 6, STAGES = 2, BLOCKS = 2;
// A step is 64 values of K.
constexpr int STAGE_BYTES = N * 128;

struct Shared {
    u8 b[STAGES][STAGE_BYTES];
    u64 full[STAGES], empty[STAGES];
};

struct Arguments {
    // Pairs of bf16.
    const u32* a;
    // The stages, as they lie in shared memory.
    const u8* b;
    float* d;
    // Without the address.
    u64 descriptor;
    // The bytes from a stage's start to each 16 values of K.
    u32 offsets[4];
    const char* mistake;
};

bool same(const char* a, const char* b) { return *a == *b && (!*a || same(a + 1, b + 1)); }
#define MAKES(name) same(p.mistake, name)

void produce(Shared& s, const Arguments& p) {
    constexpr int HALF = STAGE_BYTES / BLOCKS;
    for (int step = 0; step < STEPS; step++) {
        int stage = step % STAGES, first = blockIdx.x * HALF;
        await_phase(s.empty[stage], step / STAGES % 2 ^ !MAKES("wrong parity"));
        arrive_expecting(s.full[stage], STAGE_BYTES + 16 * MAKES("too many bytes expected"));
        const u8* from = p.b + step * STAGE_BYTES + first + 8 * MAKES("misaligned copy");
        multicast_bulk(s.b[stage] + first, from, HALF, s.full[stage], 3);
        if (MAKES("two copies to one place")) copy_bulk(s.b[stage] + first, from, 16, s.full[stage]);
        if (MAKES("store under a copy")) s.b[stage][first] = 0;
    }
}

void consume(Shared& s, const Arguments& p) {
    u32 row = 64 * blockIdx.x + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, t = threadIdx.x % 4, a[4][4];
    float d[N / 2] = {};
    auto release = [&](int stage) { arrive_in_block_if(threadIdx.x % 32 < BLOCKS, s.empty[stage], threadIdx.x % BLOCKS); };
    for (int step = 0; step < STEPS; step++) {
        int stage = step % STAGES;
        if (!MAKES("no wait for a full stage")) await_phase(s.full[stage], step / STAGES % 2);
        else if (step == 0) sync_named(2, 160);
        if (MAKES("fence before the writes")) fence_wgmma();
        for (int i = 0; i < 16; i++) a[i / 4][i % 4] = p.a[(row + i % 2 * 8) * 32 * STEPS + 32 * step + i / 2 * 4 + t];
        if (!MAKES("no fence") && !MAKES("fence before the writes")) fence_wgmma();
        for (int i = 0; i < 4 - (MAKES("a warp skips a wgmma") && threadIdx.x < 32); i++) {
            u32 address = shared_address(s.b[stage]) + p.offsets[i] + 8192 * MAKES("descriptor past the end");
            wgmma<false>(d, a[i], p.descriptor | address >> 4);
        }
        commit_wgmma();
        if (MAKES("A written in flight")) a[1][2] ^= 1;
        if (MAKES("D scaled in flight")) d[3] *= 2;
        if (MAKES("store under a wgmma")) s.b[stage][0] = 1;
        if (MAKES("stage released in flight")) release(stage);
        if (!MAKES("no last wait") || step < STEPS - 1) await_wgmma<0>();
        if (!MAKES("stage released in flight")) release(stage);
    }
    sync_named(1, MAKES("named barrier for too many") ? 160 : 128);
    for (int i = 0; i < N / 2; i++) p.d[(row + i / 2 % 2 * 8) * N + i / 4 * 8 + 2 * t + i % 2] = d[i];
}

extern "C" __global__ void __launch_bounds__(160) __cluster_dims__(BLOCKS, 1, 1) pipeline(Arguments p) {
    Shared& s = *(Shared*)(dynamic_shared() + (MAKES("stages not aligned") ? 256 : -shared_address(dynamic_shared()) % 1024));
    // Each block has variables of its own.
    __shared__ u32 rank;
    if (threadIdx.x == 0) {
        rank = blockIdx.x;
        for (int stage = 0; stage < STAGES; stage++) init_mbarrier(s.full[stage], 1), init_mbarrier(s.empty[stage], 4 * BLOCKS);
        if (!MAKES("no fence after initializing")) fence_mbarrier_init();
    }
    if (MAKES("no cluster barrier at the start")) __syncthreads();
    else sync_cluster();
    if (MAKES("too many arrivals") && threadIdx.x == 0) arrive_expecting(s.full[0], 16), arrive_if(true, s.full[0]);
    if (MAKES("no wait for a copy")) {
        if (threadIdx.x == 0) copy_bulk(s.b[0], p.b, 16, s.full[0]);
        return;
    }
    if (threadIdx.x < 128) {
        consume(s, p);
    } else if (MAKES("no wait for a full stage")) {
        if (threadIdx.x == 128) copy_bulk(s.b[0], p.b, STAGE_BYTES, s.full[0]);
        sync_named(2, 160);
    } else if (threadIdx.x == 128) {
        produce(s, p);
    }
    if (!MAKES("no cluster barrier at the end") && !(MAKES("a warp skips the cluster barrier") && threadIdx.x >= 128)) sync_cluster();
    if (rank != blockIdx.x) p.d[0] = -1;
}
