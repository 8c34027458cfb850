// Tensor cores with nothing to load or decode. A block is two warpgroups. Each kernel leaves the
// products that a thread makes in one turn in `out[0]`.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(NIBBLESMITH_EMULATED)

// On Hopper only wgmma reaches the peak. Each is 64 x 128 x 32 bytes, with A in registers.
constexpr int PRODUCTS_OF_BYTES = 4 * 64 * 128 * 32 / 128;

#define EIGHT(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), kind(d[i + 4]), kind(d[i + 5]), kind(d[i + 6]), kind(d[i + 7])
#define WGMMA(shape, flags, kind) asm volatile( \
    "{ .reg .pred adds; setp.eq.u32 adds, 0, 0; wgmma.mma_async.sync.aligned." shape " {" \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31," \
    "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63" \
    "}, {%64,%65,%66,%67}, %68, adds" flags "; }" \
    : EIGHT(kind, 0), EIGHT(kind, 8), EIGHT(kind, 16), EIGHT(kind, 24), EIGHT(kind, 32), EIGHT(kind, 40), EIGHT(kind, 48), EIGHT(kind, 56) \
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory")

DEVICE void multiply(float (&d)[64], const u32 (&a)[4], u64 b) { WGMMA("m64n128k16.f32.bf16.bf16", ", 1, 1, 0", "+f"); }
DEVICE void multiply(int (&d)[64], const u32 (&a)[4], u64 b) { WGMMA("m64n128k32.s32.s8.s8", "", "+r"); }

template <class Sum> DEVICE Sum total(const u32 (&a)[4], u32 turns) {
    __shared__ uint4 b[256];
    b[threadIdx.x] = make_uint4(a[0], a[1], a[2], a[3]);
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    // Without a swizzle, matrices of 8 x 16 bytes lie 128 bytes apart along K, and 256 along N.
    u64 descriptor = (shared_address(b) & 0x3ffff) / 16 | 128ull / 16 << 16 | 256ull / 16 << 32;
    Sum d[64] = {}, sum = 0;
    _Pragma("unroll 1") for (u32 turn = 0; turn < turns; turn++) {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int i = 0; i < 4; i++) multiply(d, a, descriptor);
        // The other warpgroups keep the tensor cores busy meanwhile.
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    }
    UNROLL for (int i = 0; i < 64; i++) sum += d[i];
    return sum;
}

#else

// Eight independent sums hide the latency. Each instruction is 16 x 8 x 32 bytes.
constexpr int PRODUCTS_OF_BYTES = 8 * 16 * 8 * 32 / 32;

DEVICE void multiply(float (&c)[4], const u32 (&a)[4], u32 b) { mma_bf16(c, a, b, b); }
DEVICE void multiply(int (&c)[4], const u32 (&a)[4], u32 b) { mma_i8_k32(c, a, b, b); }

template <class Sum> DEVICE Sum total(const u32 (&a)[4], u32 turns) {
    Sum c[8][4] = {}, sum = 0;
    for (u32 turn = 0; turn < turns; turn++) {
        UNROLL for (int i = 0; i < 8; i++) multiply(c[i], a, a[0] + i);
    }
    UNROLL for (int i = 0; i < 32; i++) sum += c[i / 4][i % 4];
    return sum;
}

#endif

template <class Sum> DEVICE void run(u32* out, u32 turns, u32 products) {
    u32 a[4];
    UNROLL for (int i = 0; i < 4; i++) a[i] = 0x01010101u * ((threadIdx.x + i) % 4);
    // No sum is negative, but the compiler cannot know that.
    if (total<Sum>(a, turns) < 0 || threadIdx.x == 0) *out = products;
}

extern "C" __global__ void __launch_bounds__(256, 2) peak_bf16(u32* out, u32 turns) { run<float>(out, turns, PRODUCTS_OF_BYTES / 2); }
extern "C" __global__ void __launch_bounds__(256, 2) peak_i8(u32* out, u32 turns) { run<int>(out, turns, PRODUCTS_OF_BYTES); }
