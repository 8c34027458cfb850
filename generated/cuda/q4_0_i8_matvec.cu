#define PANELS 1
#define WARPS 4
#define SHARED_BYTES 0
#define ROWS 1
#define PREPARED_ROW_BYTES 160
#define TAKES_FLOATS 0
#define DIRECT 0
#define INPUT F16
#define GATED 0
#define ROUTED 0
#define ACTIVATION load<INPUT>(x, at)
#define OUTPUT F16
#define TENSOR_PARAMETERS const void* tensor0,
#define TENSOR_ARGUMENTS tensor0,
#define EPILOGUE \
    auto acc = sum * p.tensor_scale; \
    auto operand0 = load<F32>(tensor0, column_at(n, p)); /* bias */ \
    return op_silu((acc + operand0));

struct Parameters {
    // The rows of this batch.
    unsigned m;
    unsigned n;
    unsigned k;
    // Where the batch starts among all rows.
    unsigned first_row;
    unsigned x_stride;
    unsigned y_stride;
    // The chunks of a row, and those that one block takes.
    unsigned chunks;
    unsigned slice_chunks;
    // The size of a panel. A vector is 16 bytes.
    unsigned panel_vectors;
    // Split-K keeps the slices' sums, and `counts` counts of finished slices, at these vectors of scratch.
    unsigned sums_at;
    unsigned counts_at;
    unsigned counts;
    float tensor_scale;
};

// NVRTC has no standard headers.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__

// All inline PTX is here, so that an emulator can put C++ in its place.
#ifndef NIBBLESMITH_EMULATED

// No kernel uses every constant.
#pragma nv_diag_suppress 177

DEVICE u8* dynamic_shared() {
    extern __shared__ uint4 memory[];
    return (u8*)memory;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Conversions take or give the low 16 bits, and round to nearest, ties to even.
DEVICE float f16_to_float(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

DEVICE u32 float_to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE u32 float_to_bf16(float value) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// `(word & mask) ^ flip`. With two constants the compiler would spend two instructions.
DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flip) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flip));
    return word;
}

// Each of the low four nibbles of `selector` picks one of the eight bytes; with its top bit set,
// that byte's sign.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// `sum` plus the products of four pairs of signed bytes.
DEVICE int dot_bytes(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// The byte of a shared table that byte `i` of `indices`, which is below 128, picks. One product both
// cuts the index out and adds the table's address, and leaves the integer pipe free.
DEVICE u32 shared_byte(const void* table, u32 indices, int i) {
    return *(const u8*)__cvta_shared_to_generic((u32)dot_bytes(indices, 1u << 8 * i, shared_address(table)));
}

// `sum` plus four unsigned bytes.
DEVICE u32 add_bytes(u32 word, u32 sum) {
    asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
    return sum;
}

DEVICE u32 subtract_f16x2(u32 a, u32 b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// As `b * -1 + a`, since sm_80 has no subtraction for bf16.
DEVICE u32 subtract_bf16x2(u32 a, u32 b) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80u));
    return a;
}

// `a * b + c` in both halves, rounded once. The result has a register of its own: if a wgmma's A
// shares one with earlier values, ptxas may take those for writes in flight, and serialize.
DEVICE u32 multiply_add_f16x2(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

DEVICE u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// The instruction takes the high half first.
DEVICE u32 pack_f16x2(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 pack_bf16x2(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// The matrix instructions add A[16][k] * B[k][8] to C[16][8]. With g = lane / 4 and t = lane % 4:
//
//   a[0], a[2]  row g          b0, b1  column g       c[0], c[1]  row g,     columns 2t and 2t + 1
//   a[1], a[3]  row g + 8                             c[2], c[3]  row g + 8, the same columns
//
// a[0], a[1] and b0 hold the t-th word of the first half of k; the others that of the second.
DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_i8_k32(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// With only the first half of k.
DEVICE void mma_i8_k16(int (&c)[4], u32 a0, u32 a1, u32 b0) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(b0));
}

// Lanes 0 to 15 each name a row of 16 bytes in shared memory. A lane gets word t of rows g and
// g + 8.
DEVICE void load_matrix(u32& upper, u32& lower, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
        : "=r"(upper), "=r"(lower) : "r"(shared_address(row)) : "memory");
}

// Starts to copy 16 aligned bytes, or to write zeros without reading.
DEVICE void copy_async(void* shared, const void* global, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        :: "r"(shared_address(shared)), "l"(global), "r"(exists ? 16 : 0) : "memory");
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// For constant data that is read once, and should not push anything out of L1.
DEVICE uint4 load_once(const uint4* global) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(global));
    return v;
}

// From sm_90 on, a kernel can be launched so that it starts before the one ahead of it has ended.
// Every thread must then call `await_earlier_kernels` before it touches anything but weights.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif

DEVICE float bf16_to_float(u32 bits) { return __uint_as_float(bits << 16); }

// NVRTC does not reliably unroll a loop whose bounds depend on an outer one, so all are constants.
// It also sinks loads to save registers, unless they cross the end of a loop. Read the SASS after
// changing a kernel.
#define UNROLL _Pragma("unroll")

// Defining LEAST_BLOCKS, the blocks on a multiprocessor, overrides the compiler's trade of registers for blocks.
#ifdef LEAST_BLOCKS
#define BOUNDS(threads) __launch_bounds__(threads, LEAST_BLOCKS)
#else
#define BOUNDS(threads) __launch_bounds__(threads)
#endif

// In a source that joins several products, their kernels are functions that one kernel calls.
#if JOINED
#define ENTRY(bounds) DEVICE void
#else
#define ENTRY(bounds) extern "C" __global__ void bounds
#endif

enum Element { F32, F16, BF16, U8, I8 };

// Copying a vector is a single load or store.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector { T at[COUNT]; };

// From and to the bits of an F16 or a BF16.
template <Element E> DEVICE float widen(u32 bits) { return E == F16 ? f16_to_float(bits) : bf16_to_float(bits); }
template <Element E> DEVICE u32 narrow(float value) { return E == F16 ? float_to_f16(value) : float_to_bf16(value); }
template <Element E> DEVICE u32 narrow_pair(float low, float high) { return E == F16 ? pack_f16x2(low, high) : pack_bf16x2(low, high); }

// The value of a U8 or an I8 is its code.
template <Element E> DEVICE float load(const void* buffer, u64 at) {
    if (E == U8 || E == I8) return E == U8 ? ((const u8*)buffer)[at] : ((const signed char*)buffer)[at];
    return E == F32 ? ((const float*)buffer)[at] : widen<E>(((const u16*)buffer)[at]);
}

template <Element E> DEVICE void store(void* buffer, u64 at, float value) {
    if (E == F32) ((float*)buffer)[at] = value;
    else if (E == U8 || E == I8) ((u8*)buffer)[at] = __float2int_rn(value);
    else ((u16*)buffer)[at] = narrow<E>(value);
}

// Four values, at once if their address allows it.
template <Element E> DEVICE void store_quad(void* buffer, u64 at, const Vector<float, 4>& values) {
    constexpr int BYTES = E == F32 ? 4 : E == U8 || E == I8 ? 1 : 2;
    u8* address = (u8*)buffer + at * BYTES;
    if ((u64)address % (4 * BYTES) != 0) {
        UNROLL for (int i = 0; i < 4; i++) store<E>(address, i, values.at[i]);
    } else if (E == F32) {
        *(Vector<float, 4>*)address = values;
    } else if (BYTES == 1) {
        Vector<u8, 4> codes;
        UNROLL for (int i = 0; i < 4; i++) codes.at[i] = __float2int_rn(values.at[i]);
        *(Vector<u8, 4>*)address = codes;
    } else {
        Vector<u16, 4> halves;
        UNROLL for (int i = 0; i < 4; i++) halves.at[i] = narrow<E>(values.at[i]);
        *(Vector<u16, 4>*)address = halves;
    }
}

// block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32
//
// A panel is 16 rows, as a stream of chunks: the fields as u32[word][row], then the codes as
// u32[vector][row][4]. A segment is 16 weights of a row, and word t of the vectors has its quad t.
constexpr int BITS = 4;
constexpr int CHUNK = 128;
constexpr int VECTORS = 4;
constexpr int FIELD_VECTORS = 2 * 4;
constexpr int CHUNK_VECTORS = FIELD_VECTORS + VECTORS * 16;
// Activations that share a scale, if they are quantized.
constexpr int GROUP = 32;
// A level is its byte plus BIAS.
constexpr int BIAS = -8;
// An unscaled dot product has DOT_LENGTH weights, in which only the code changes. It lacks UNABSORBED_BIAS of BIAS.
#if TAKES_FLOATS
#define INTEGER 0
#define HAS_SCALE_SUMS 0
constexpr int DOT_LENGTH = 32, UNABSORBED_BIAS = 0;

#else
#define INTEGER 1
#define HAS_SCALE_SUMS 1
constexpr int DOT_LENGTH = 32, UNABSORBED_BIAS = -8;

#endif
#define PLAIN 0
#define COMPUTED_LEVELS 0
#define TRELLIS 0
#define BYTE_TABLE 0
#define FLOAT_TABLE 0
// Whether the fields hold indices that the codes are decoded from. A chunk then has no vectors.
#define INDEXED 0
// What multiplies every scale of this matrix.
#define GAIN(p) 1

// K counts the places of a row. Unless these are its columns, a table says what each holds.
// That table also has the vectors of a transform.
#if HAS_TABLE
#define COLUMNS_PARAMETER const u32* __restrict__ columns,
#define COLUMNS_ARGUMENT columns
#else
#define COLUMNS_PARAMETER
#define COLUMNS_ARGUMENT nullptr
#endif
#define PADDING ~0u

// Word t of each of a row's vectors.
typedef u32 Words[VECTORS];

// A code in each byte, with stray bits above it.
DEVICE u32 raw_codes(const Words& words, int segment) {
    switch (segment) {
        case 0: return words[0];
        case 1: return (words[0] >> 4u);
        case 2: return words[1];
        case 3: return (words[1] >> 4u);
        case 4: return words[2];
        case 5: return (words[2] >> 4u);
        case 6: return words[3];
        default: return (words[3] >> 4u);
    }
}

DEVICE u32 codes(const Words& words, int segment) { return raw_codes(words, segment) & 0x0f0f0f0fu; }

template <class Convert> DEVICE void load_table(Convert) {}

DEVICE u32 bytes(const Words& words, int segment) { return codes(words, segment); }

// The levels of four bytes, less LACKING.
template <int LACKING> DEVICE Vector<float, 4> levels_of_bytes(u32 quad) {
    // Under the exponent of 2^23 a byte counts as itself, which is faster than a conversion.
    constexpr u32 LIFT = BYTE_TABLE || BITS == 8 ? 128 : 0;
    constexpr float BASE = 8388608.0f + LIFT - (BIAS - LACKING);
    Vector<float, 4> found;
    UNROLL for (int i = 0; i < 4; i++) found.at[i] = __uint_as_float(pick_bytes(quad ^ LIFT * 0x01010101u, 0x4b000000u, 0x7440 + i)) - BASE;
    return found;
}

// The levels of a quad, less LACKING.
template <int LACKING> DEVICE Vector<float, 4> levels(const Words& words, int segment) {
    return levels_of_bytes<LACKING>(bytes(words, segment));
}

// The field words of one row, where they lie in a chunk.
struct StoredFields {
    const uint4* chunk;
    u32 row;
    DEVICE u32 operator[](u32 word) const { return ((const u32*)chunk + row)[word * 16]; }
};

// From here on, `row` gives a row's field words, and `i` is a weight of the chunk that begins at
// weight `start`.
template <class Row> DEVICE u32 field(const Row& row, u32 bit, int width) { return row[bit / 32] >> bit % 32 & ~0u >> (32 - width); }

template <class Row> DEVICE float scale_float(const Row& row, u32 start, u32 i) {
    u32 bits = field(row, 0u + i / 32u * 16u, 16u);
    return f16_to_float(bits);
}

// As on the CPU: every operation rounds, and none is fused.
template <class Row> DEVICE float weight(float level, const Row& row, u32 start, u32 i, float gain) {
    float scaled = __fmul_rn(scale_float(row, start, i), level);
    return scaled;
}

// What multiplies a dot product, and what multiplies the sum of its activations.
struct Factors { float scale, offset; };

template <class Row> DEVICE Factors factors(const Row& row, u32 start, u32 i, float gain) {
    Factors found = { scale_float(row, start, i), 0 };
    return found;
}

// For the activations of one dot product: the scale of their codes, and the sum of their values.
struct alignas(8) ScaleSum { float scale, sum; };

DEVICE float fold(float acc, float dot, Factors w, ScaleSum x) {
    if (INTEGER) dot = UNABSORBED_BIAS != 0 ? fmaf(dot, x.scale, UNABSORBED_BIAS * x.sum) : dot * x.scale;
    else if (UNABSORBED_BIAS != 0) dot = fmaf(UNABSORBED_BIAS, x.sum, dot);
    return fmaf(w.scale, dot, acc);
}

DEVICE float activation(const void* x, u64 at, const Parameters& p) { return ACTIVATION; }

// Where output n of row m lies: in an operand by column, in y, and in an operand by element.
// Each operation defines these.
DEVICE u64 column_at(u64 n, const Parameters& p);
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p);
DEVICE u64 element_at(u64 m, u64 n, const Parameters& p);

// The kernels of experts also take the expert that each row of y chose.
#if ROUTED
#define CHOICES_PARAMETER const u32* choices,
#define CHOICES_ARGUMENT choices
#else
#define CHOICES_PARAMETER
#define CHOICES_ARGUMENT nullptr
#endif

// What an epilogue may call. As on the CPU, NaN gives NaN, and an infinity gives the limit.
DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE float or_else(bool present, float value, float identity) { return present ? value : identity; }
DEVICE float op_min(float a, float b) { return b < a || b != b ? b : a; }
DEVICE float op_max(float a, float b) { return b > a || b != b ? b : a; }
DEVICE float op_clamp(float x, float lo, float hi) { return op_min(op_max(x, lo), hi); }
DEVICE float op_relu(float x) { return x < 0 ? 0 : x; }
DEVICE float op_leaky_relu(float x, float slope) { return x < 0 ? x * slope : x; }
DEVICE float op_abs(float x) { return fabsf(x); }
DEVICE float op_sqrt(float x) { return sqrtf(x); }
DEVICE float op_exp(float x) { return expf(x); }
DEVICE float op_tanh(float x) { return tanhf(x); }
DEVICE float op_sigmoid(float x) { float small = expf(-fabsf(x)); return (x < 0 ? small : 1) / (1 + small); }
DEVICE float gate(float x, float share) { return op_max(x, -3.4028235e38f) * share; }
DEVICE float op_silu(float x) { return gate(x, op_sigmoid(x)); }
DEVICE float op_hardswish(float x) { return gate(x, op_clamp(x + 3, 0, 6) / 6); }
DEVICE float op_gelu(float x) { return gate(x, 0.5f * erfcf(-0.70710678f * x)); }
DEVICE float op_gelu_tanh(float x) { return gate(x, op_sigmoid(x * (1.5957692f + 0.071354814f * (x * x)))); }

// The code of a result. A convention divides by the scale, unless it gives a reciprocal. It adds the zero point before rounding, or after.
// In a short product this is most of the work, so what does not depend on `value` is kept apart for the compiler to hoist.
DEVICE float requantize(float value, float scale, float reciprocal, float before, float after, float ties_away, float low, float high) {
    // In this unit, neither the reciprocal nor the remainder below leaves the normal floats.
    float unit = fabsf(scale) < 0x1p-60f ? 0x1p80f : fabsf(scale) > 0x1p60f ? 0x1p-80f : 1;
    float divisor = scale * unit, correction = reciprocal != 0 ? 0 : __frcp_rn(divisor);
    float factor = reciprocal != 0 ? reciprocal * __frcp_rn(unit) : correction;
    float ends[2] = { (low - before - after) * divisor, (high - before - after) * divisor };
    float dividend = fminf(fmaxf(value != value ? 0 : value * unit, fminf(ends[0], ends[1])), fmaxf(ends[0], ends[1]));
    // With a reciprocal that is rounded to nearest, one correction gives the quotient that a division would.
    float guess = __fmul_rn(dividend, factor), ratio = fmaf(fmaf(-guess, divisor, dividend), correction, guess);
    // Setting its last bit takes a tie away from zero, and nothing else as far as a tie. Adding 1.5 * 2^23 rounds.
    float nudged = __uint_as_float(__float_as_uint(__fadd_rn(ratio, before)) | (ties_away != 0));
    return __fadd_rn(__fadd_rn(nudged, 12582912.0f), after - 12582912.0f);
}

// An output of a gated product is made of two sums: the gate's, and that of the up projection.
#if GATED
typedef float2 Sum;
#else
typedef float Sum;
#endif

DEVICE float epilogue(Sum sum, u64 m, u64 n, const void* y, TENSOR_PARAMETERS const Parameters& p) { EPILOGUE }

// A matmul has one matrix of weights, and writes rows of y.
#define ENTER_WEIGHTS
#define ENTER_SCRATCH

DEVICE u64 column_at(u64 n, const Parameters& p) { return n; }
#if TRANSFORMS_OUTPUT
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p) { return (m - p.first_y_row) * p.y_stride + n; }
#else
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p) { return m * p.y_stride + n; }
#endif
DEVICE u64 element_at(u64 m, u64 n, const Parameters& p) { return m * p.n + n; }
DEVICE bool columns_are_adjacent(const Parameters& p) { return true; }

// Four floats of x as they lie there, or four codes less their zero point as f16.
constexpr Element STORED = INPUT == F32 || INPUT == BF16 ? INPUT : F16;
typedef Vector<u32, STORED == F32 ? 4 : 2> StoredQuad;

DEVICE Vector<float, 4> widen_quad(const StoredQuad& quad) {
    Vector<float, 4> values;
    UNROLL for (int j = 0; j < 4; j++) values.at[j] = STORED == F32 ? __uint_as_float(quad.at[j]) : widen<STORED>(quad.at[j / 2] >> j % 2 * 16);
    return values;
}

DEVICE StoredQuad narrow_quad(const Vector<float, 4>& values) {
    StoredQuad quad;
    UNROLL for (int i = 0; i < sizeof quad / 4; i++) quad.at[i] = STORED == F32 ? __float_as_uint(values.at[i]) : narrow_pair<STORED>(values.at[2 * i], values.at[2 * i + 1]);
    return quad;
}

// The activations of a product are the rows of x. `at` gives value `j` of the quad at place `k`.
struct Source {
    const void* x;
    const u32* columns;
    u64 first;
    const Parameters& p;

    DEVICE Source(const void* x, const u32* columns, u32 row, const Parameters& p) : x(x), columns(columns), first((u64)row * p.x_stride), p(p) {}

#if GATHER
    DEVICE u32 column(u32 place) const { return columns[place]; }
#else
    DEVICE u32 column(u32 place) const { return place; }
#endif

    DEVICE float at(u32 k, int j) const {
#if GATHER
        u32 column = columns[k + j];
        return column == PADDING ? 0 : activation(x, first + column, p);
#else
        return activation(x, first + k + j, p);
#endif
    }

    // Whether `dense_quads`, each of which is one load, has `count` places from `k` on, in a row of `length`.
    DEVICE bool is_dense(u32 k, u32 count, u32 length) const {
#if GATHER
        return false;
#else
        return INPUT == STORED && (u64)x % sizeof(StoredQuad) == 0 && p.x_stride % 4 == 0 && k + count <= length;
#endif
    }

    DEVICE const StoredQuad* dense_quads(u32 k) const { return (const StoredQuad*)x + first / 4 + k / 4; }
};

// A `Block` is what one block of `multiply` takes: a tile of the output, and one of the slices of K.
// A product that shares its launch is told its block, and may read what another has prepared.
#if JOINED
struct Block {
    u32 tile, slice, slice_count;
    DEVICE u32 slices() const { return slice_count; }
};
#define JOINT_PARAMETERS Block block, const uint4* prepared,
#define ENTER_BLOCK
#else
struct Block {
    u32 tile, slice;
    // Read before the main loop, this would cost it registers.
    DEVICE u32 slices() const { return gridDim.y; }
};
#define JOINT_PARAMETERS
#define ENTER_BLOCK Block block = { blockIdx.x, blockIdx.y }; [[maybe_unused]] const uint4* prepared = scratch
#endif

// A DIRECT `multiply` is the only launch of its product. It reads x itself, and has no scratch.
#if DIRECT
#define X_PARAMETERS const void* x, COLUMNS_PARAMETER
constexpr uint4* scratch = nullptr;

DEVICE Vector<float, 4> load_quad(const Source& x, u32 k, u32 length);
#else
#define X_PARAMETERS uint4* scratch,
#endif

// Unless `prepare` has waited for them, or no kernel writes them, weights may be an earlier kernel's output.
DEVICE void await_weights() {
#if DIRECT && !defined(CONSTANT_WEIGHTS)
    await_earlier_kernels();
#endif
}

// A gated product has two sides, the gate and the up projection. Each gives half of a tile's rows of weights.
constexpr int SIDES = GATED ? 2 : 1;
#if GATED
#define UP_PARAMETER const uint4* __restrict__ up,
#define UP_ARGUMENT up
DEVICE Sum sum_of(float gate, float up) { return make_float2(gate, up); }
#else
#define UP_PARAMETER
#define UP_ARGUMENT nullptr
DEVICE Sum sum_of(float sum, float) { return sum; }
#endif

// ROWS rows of prepared activations, and the weights that they meet. A tile has `width` columns of y.
struct Tile {
    // The first prepared row, and how many from there on are in use. They may be none, or more than ROWS.
    u32 first_m, rows;
    // Counts the tiles along a row of y.
    u32 across;
    // The weights of this thread's side, and what multiplies their scales.
    const uint4* weights;
    float gain;

#if ROUTED
    Route route;

    // Puts the expert's own number and scale into `p`, for the epilogue.
    DEVICE Tile(u32 number, u32 width, bool is_up, const uint4* gate, const uint4* up, const u32* choices, const uint4* scratch, Parameters& p) {
        // Blocks that are likely to read the same weights run side by side.
        u32 columns = (p.n + width - 1) / width;
        route = find_route(SORTED ? number / columns : number % p.routing.tiles, choices, scratch, p);
        across = SORTED ? number % columns : number / p.routing.tiles;
        first_m = SORTED ? route.first : route.first / p.routing.copies;
        rows = route.rows;
        if (rows == 0) return;
        const uint4* stack = is_up ? up : gate;
        weights = stack + (u64)route.expert * p.routing.expert_vectors;
        gain = factors_of(stack, route.expert, p).gain;
        p.routing.expert = route.expert;
        p.tensor_scale = factors_of(gate, route.expert, p).tensor_scale;
#if GATED
        p.up_tensor_scale = factors_of(up, route.expert, p).tensor_scale;
#endif
    }

    DEVICE u64 row_of_y(u32 m, const uint4* scratch, const Parameters& p) const { return p.first_row + choice_at(route.first + m, scratch, p); }
#else
    DEVICE Tile(u32 number, u32, bool is_up, const uint4* gate, const uint4* up, const u32*, const uint4*, const Parameters& p) {
        // Blocks that read the same weights run side by side.
        u32 row_tiles = (p.m + ROWS - 1) / ROWS;
        first_m = number % row_tiles * ROWS;
        rows = p.m - first_m;
        across = number / row_tiles;
        weights = is_up ? up : gate;
        gain = GAIN(p);
#if GATED
        if (is_up) gain = p.up_gain;
#endif
    }

    DEVICE u64 row_of_y(u32 m, const uint4*, const Parameters& p) const { return p.first_row + first_m + m; }
#endif

    // A panel past the end repeats the last.
    DEVICE const uint4* stream(u32 panel, const Parameters& p) const { return weights + (u64)min(panel, (p.n - 1) / 16) * p.panel_vectors; }
};

#ifdef LEVEL_BYTES
// For four nibbles of a word, their bytes in the table of levels: signed, or else plus 128.
template <bool IS_SIGNED = false> DEVICE u32 look_up_nibbles(u32 word, int half) {
    constexpr u32 LIFTED[4] = { LEVEL_BYTES }, FLIP = IS_SIGNED ? 0x80808080u : 0;
    constexpr u32 LEVELS[4] = { LIFTED[0] ^ FLIP, LIFTED[1] ^ FLIP, LIFTED[2] ^ FLIP, LIFTED[3] ^ FLIP };
    if (BITS < 4) return pick_bytes(LEVELS[0], LEVELS[1], word >> 16 * half);
    u32 indices = (word & 0x77777777u) >> 16 * half, uppers = mask_and_flip(word >> 1, 0x44444444u, 0x32103210u) >> 16 * half;
    return pick_bytes(pick_bytes(LEVELS[0], LEVELS[1], indices), pick_bytes(LEVELS[2], LEVELS[3], indices), uppers);
}
#endif

#ifdef BOOKS
// Small codebooks are in shared memory, with the codes of eight weights as the nibbles of a word. One
// load for each codebook then gives two quads their codes, in the form that selects bytes of a table.
//
// They follow the kernel's own SHARED_BYTES. The copies of a word lie side by side, so with 32 each
// lane reads a bank of its own, whatever its index.
struct Book {
    // In a row's fields.
    u32 first_bit, index_bits, dimension;
    // In CODEBOOK_WORDS, and in a code.
    u32 first_word, pitch, width, code_bit;
    // In shared memory, where a row of four weights has a whole word too. `copies` is 1, 8, 16 or 32.
    u32 first_byte, words, copies;

    DEVICE u32* find(u32 word, u32 byte) const { return (u32*)(dynamic_shared() + SHARED_BYTES + first_byte + (word * 4 * copies | byte)); }
    // With a mask that the compiler cannot see, it keeps the lane's share in a register, and does not mask it for each load.
    DEVICE const u32* find_own(u32 word) const { return find(word, copies == 1 ? 0 : mask_and_flip(threadIdx.x * 4, 4 * copies - 1, 0)); }

    DEVICE void fill(u32 word, u32 nibbles) const {
        if (copies == 1) *find(word, 0) = nibbles;
        // Eight lanes store their vectors in one pass, if each starts in other banks.
        u32 vectors = copies / 4, first = threadIdx.x % 8 * vectors / 8;
        UNROLL for (u32 i = 0; i < 8; i++) {
            if (i < vectors) *(uint4*)find(word, (first ^ i) * 16) = make_uint4(nibbles, nibbles, nibbles, nibbles);
        }
    }
};

DEVICE void load_books(u32 threads) {
    constexpr Book books[] = { BOOKS };
    UNROLL for (Book book : books) {
        u32 quads = book.dimension == 4 ? 1 : 2, per_word = 8 / book.pitch;
        for (u32 word = threadIdx.x; word < book.words; word += threads) {
            u32 nibbles = 0;
            UNROLL for (u32 half = 0; half < quads; half++) {
                u32 quad = word * quads + half;
                u32 entries = CODEBOOK_WORDS[book.first_word + quad / per_word] >> quad % per_word * book.pitch & ((1u << book.width) - 1) * 0x01010101u;
                nibbles |= (pick_bytes(entries | entries >> 4, 0, 0x20) & 0xffff) << 16 * half;
            }
            book.fill(word, nibbles << book.code_bit);
        }
    }
}

// The codes of eight weights from `first` on. `index_of` gives a book's index for each weight in turn.
template <class Index> DEVICE u32 look_up_books(u32 first, Index index_of) {
    constexpr Book books[] = { BOOKS };
    u32 nibbles = 0;
    UNROLL for (int number = 0; number < sizeof books / sizeof(Book); number++) {
        Book book = books[number];
        auto look_up = [&](u32 weight) {
            return *book.find_own(index_of(number, book, weight) * ((book.dimension + 7) / 8) + weight % book.dimension / 8);
        };
        u32 found = look_up(first);
        nibbles |= book.dimension == 4 ? found + (look_up(first + 4) << 16) : found;
    }
    return nibbles;
}
#endif

// GEMV. A block multiplies ROWS rows of activations by PANELS panels. Each half of a warp takes one
// chunk at a time, a row to a lane. If DIRECT, a warp prepares the activations of its two chunks in
// shared memory, while their weights arrive.

constexpr int INTERLEAVED = 1;
// The sixteen lanes of a panel have RUN rows of each side.
constexpr int RUN = 16 / SIDES, WIDTH = PANELS * RUN;

// A chunk of one row of activations, in order.
struct alignas(16) Prepared {
#if INTEGER
    Vector<u32, 4> quads[CHUNK / 16];
#else
    Vector<float, 4> quads[CHUNK / 4];
#endif
#if HAS_SCALE_SUMS
    ScaleSum scale_sums[CHUNK / DOT_LENGTH][INTERLEAVED];
#endif
};

// Stores the quad at value `i` of the chunk.
#if INTEGER
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, u32 codes) { out.quads[i / 16].at[i / 4 % 4] = codes; }
#else
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, Vector<float, 4>& quad) { out.quads[i / 4] = quad; }
#endif

// A lane's chunk of a row of weights.
struct Fetched {
#if TRELLIS
    // The row's views stand in place of the rings.
    u32 fields[FIRST_STATE_WORD + CHUNK / RING_COLUMNS * VIEW_WORDS];
#else
    u32 fields[PLAIN ? 1 : FIELD_VECTORS / 4];
#endif
#if INDEXED
    DEVICE Words quads(int t, u32 start) const { return { fields, 1, start, 4u * t }; }
#else
    Words words[4];
    DEVICE const Words& quads(int t, u32) const { return words[t]; }
#endif
};

DEVICE void fetch(Fetched (&fetched)[PANELS], const uint4* const (&streams)[PANELS], u32 first_run, u32 chunk, const Parameters& p) {
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        u32 row = (first_run + panel) % SIDES * RUN + threadIdx.x % RUN, first = chunk * CHUNK_VECTORS + FIELD_VECTORS + row;
        const uint4* stored = streams[panel] + chunk * CHUNK_VECTORS;
#if ROW_TABLES
        UNROLL for (int t = 0; t < 4; t++) fetched[panel].words[t].table = row_table(streams[panel], row, p);
#endif
#if !INDEXED
        UNROLL for (int vector = 0; vector < VECTORS; vector++) {
            bool exists = first + vector * 16 < p.panel_vectors;
            uint4 loaded = exists ? load_once(stored + FIELD_VECTORS + row + vector * 16) : make_uint4(0, 0, 0, 0);
            u32 words[4] = { loaded.x, loaded.y, loaded.z, loaded.w };
            UNROLL for (int t = 0; t < 4; t++) fetched[panel].words[t][vector] = words[t];
        }
#endif
#if TRELLIS
        UNROLL for (int word = 0; word < FIRST_STATE_WORD; word++) fetched[panel].fields[word] = StoredFields{ stored, row }[word];
        UNROLL for (int word = 0; word < CHUNK / RING_COLUMNS * VIEW_WORDS; word++) {
            fetched[panel].fields[FIRST_STATE_WORD + word] = view_bits((const u32*)stored, row, word / VIEW_WORDS * RING_COLUMNS, word % VIEW_WORDS * 32);
        }
#else
        UNROLL for (int word = 0; word < FIELD_VECTORS / 4; word++) fetched[panel].fields[word] = StoredFields{ stored, row }[word];
#endif
    }
}

#ifdef BOOKS
// With codebooks in shared memory, two neighbouring quads share their loads.
DEVICE u32 quad_bytes(const Words& words, int segment) {
    u32 i = words.i + 16 * segment;
    u32 nibbles = look_up_books(i / 8 * 8, [&](int, const Book& book, u32 weight) {
        return words.index(book.first_bit + weight / book.dimension * book.index_bits, book.index_bits);
    });
    return look_up_nibbles<true>(nibbles, i / 4 % 2);
}

DEVICE Vector<float, 4> quad_levels(const Words& words, int segment) { return levels_of_bytes<UNABSORBED_BIAS>(quad_bytes(words, segment)); }
#elif INTEGER
DEVICE u32 quad_bytes(const Words& words, int segment) { return bytes(words, segment); }
#else
DEVICE Vector<float, 4> quad_levels(const Words& words, int segment) { return levels<UNABSORBED_BIAS>(words, segment); }
#endif

#if INTEGER
typedef int Dot;
typedef Vector<u32, 4> Segment;

DEVICE Dot add_quad(Dot dot, const Words& words, int segment, const Segment& x, int t) { return dot_bytes(quad_bytes(words, segment), x.at[t], dot); }
#else
typedef float Dot;
struct Segment { Vector<float, 4> at[4]; };

DEVICE Dot add_quad(Dot dot, const Words& words, int segment, const Segment& x, int t) {
    Vector<float, 4> quad = quad_levels(words, segment);
    UNROLL for (int i = 0; i < 4; i++) dot = fmaf(quad.at[i], x.at[t].at[i], dot);
    return dot;
}
#endif

DEVICE void multiply_chunk(float (&acc)[PANELS][ROWS], const Fetched (&fetched)[PANELS], const Prepared* x, u32 x_stride, u32 chunk, float gain) {
    Dot dots[PANELS][ROWS] = {};
    UNROLL for (int segment = 0; segment < CHUNK / 16; segment++) {
        UNROLL for (int m = 0; m < ROWS; m++) {
            const Prepared& prepared = x[m * x_stride];
            Segment activations = ((const Segment*)prepared.quads)[segment];
            UNROLL for (int at = 0; at < 4 * PANELS; at++) {
                int t = at / PANELS, panel = at % PANELS, i = segment * 16 + t * 4;
                Dot& dot = dots[panel][m];
                dot = add_quad(dot, fetched[panel].quads(t, chunk * CHUNK), segment, activations, t);
                if ((i + 4) % DOT_LENGTH != 0) continue;
#if HAS_SCALE_SUMS
                ScaleSum scale_sum = prepared.scale_sums[i / DOT_LENGTH][0];
#else
                ScaleSum scale_sum = {};
#endif
                acc[panel][m] = fold(acc[panel][m], dot, factors(fetched[panel].fields, chunk * CHUNK, i, gain), scale_sum);
                dot = 0;
            }
        }
    }
}

template <int CHUNKS> DEVICE void prepare_chunks(Prepared (&out)[CHUNKS], const Source& x, u32 first_chunk, u32 length);

ENTRY(BOUNDS(32 * WARPS)) multiply(JOINT_PARAMETERS const uint4* __restrict__ weights, UP_PARAMETER CHOICES_PARAMETER X_PARAMETERS void* y, TENSOR_PARAMETERS Parameters p) {
    ENTER_WEIGHTS;
    ENTER_SCRATCH;
    ENTER_BLOCK;
    Tile tile(block.tile, WIDTH, threadIdx.x % 16 >= RUN, weights, UP_ARGUMENT, CHOICES_ARGUMENT, scratch, p);
    if (ROUTED && tile.rows == 0) return await_earlier_kernels();
    u32 first_run = tile.across * PANELS;
    const uint4* streams[PANELS];
    UNROLL for (int panel = 0; panel < PANELS; panel++) streams[panel] = tile.stream((first_run + panel) / SIDES, p);
    // Loads stand at the end of the loop, or the compiler would issue each only when it is needed.
    u32 chunk = threadIdx.x / 16;
    Fetched fetched[PANELS];
    await_weights();
    if (chunk < p.chunks) fetch(fetched, streams, first_run, chunk, p);
    load_table([](u32 bits) { return bits; });
#ifdef BOOKS
    load_books(32 * WARPS);
    __syncthreads();
#endif
    await_earlier_kernels();
    admit_next_kernel();

    float acc[PANELS][ROWS] = {};
    while ((DIRECT ? chunk & ~1u : chunk) < p.chunks) {
#if DIRECT
        static_assert(WARPS * ROWS * 2 * sizeof(Prepared) <= SHARED_BYTES, "plans size shared memory");
        // The shuffle keeps the address of shared memory in a uniform register, which loads of codebooks add for free.
        auto& own = ((Prepared (*)[ROWS][2])dynamic_shared())[__shfl_sync(~0u, threadIdx.x / 32, 0)];
        __syncwarp();
        UNROLL for (int m = 0; m < ROWS; m++) {
            prepare_chunks(own[m], Source(x, COLUMNS_ARGUMENT, p.first_row + tile.first_m + m, p), chunk & ~1u, m < tile.rows ? p.k : 0);
        }
        __syncwarp();
        if (chunk < p.chunks) multiply_chunk(acc, fetched, (const Prepared*)own + chunk % 2, 2, chunk, tile.gain);
#else
        multiply_chunk(acc, fetched, (const Prepared*)prepared + tile.first_m * p.chunks + chunk, p.chunks, chunk, tile.gain);
#endif
        chunk += 2 * WARPS;
        if (chunk < p.chunks) fetch(fetched, streams, first_run, chunk, p);
    }

    __shared__ float sums[WARPS][ROWS][PANELS * 16];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        UNROLL for (int m = 0; m < ROWS; m++) {
            float both = acc[panel][m] + __shfl_xor_sync(~0u, acc[panel][m], 16);
            if (threadIdx.x % 32 < 16) sums[threadIdx.x / 32][m][panel * 16 + threadIdx.x % 16] = both;
        }
    }
    __syncthreads();
    UNROLL for (int first = 0; first < ROWS * WIDTH; first += 32 * WARPS) {
        u32 at = first + threadIdx.x, m = at / WIDTH, column = at % WIDTH, n = first_run * RUN + column;
        if (m >= ROWS || m >= tile.rows || n >= p.n) return;
        float sum[2] = {};
        UNROLL for (int i = 0; i < WARPS * SIDES; i++) sum[i % SIDES] += sums[i / SIDES][m][column / RUN * 16 + i % SIDES * RUN + column % RUN];
        u64 row = tile.row_of_y(m, scratch, p);
        store<OUTPUT>(y, output_at(row, n, p), epilogue(sum_of(sum[0], sum[1]), row, n, y, TENSOR_ARGUMENTS p));
    }
}

// `prepare` leaves the activations in scratch just as `multiply` reads them, with zeros up to
// whole tiles and chunks. A launch of its own costs latency, but takes strides, types, padding and
// quantizing out of the inner loop.
//
// Scratch has a `Prepared` for each chunk of each INTERLEAVED rows. The kernel family defines
// those two, and `store_prepared`.
static_assert(sizeof(Prepared) == INTERLEAVED * PREPARED_ROW_BYTES, "plans size the scratch");

#if !TRANSFORMS_INPUT
// The quad at place `k`, or zeros from `length` on.
DEVICE Vector<float, 4> load_quad(const Source& x, u32 k, u32 length) {
    Vector<float, 4> quad;
    UNROLL for (int j = 0; j < 4; j++) quad.at[j] = k < length ? x.at(k, j) : 0;
    return quad;
}
#endif

#if INTEGER
// The scale of the group that holds activation `k`: NaN if any of its values is not finite. The lane
// has HELD `quads` of that group already, from `k` on and 128 apart.
template <int HELD> DEVICE float group_scale(const Source& x, u32 length, u32 k, const Vector<float, 4>* quads) {
    // Neighbouring lanes that are sure to be in the same group share the work.
    constexpr int LANES = (GROUP & -GROUP) < 128 ? (GROUP & -GROUP) / 4 : 32;
    u32 peak = 0;
    auto include = [&](float value) { peak = max(peak, __float_as_uint(value) & 0x7fffffffu); };
    if (GROUP == 4 * LANES * HELD) {
        UNROLL for (int i = 0; i < 4 * HELD; i++) include(quads[i / 4].at[i % 4]);
    } else {
        // The lanes of a warp end together, since they may share the work of loading.
        u32 first = k - k % GROUP, end = min(first + GROUP, (length + 127) / 128 * 128);
        for (u32 at = first + k % (4 * LANES); at < end; at += 4 * LANES) {
            Vector<float, 4> other = load_quad(x, at, length);
            UNROLL for (int i = 0; i < 4; i++) include(other.at[i]);
        }
    }
    UNROLL for (int step = 1; step < LANES; step *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, step));
    return peak < 0x7f800000u ? __fdiv_rn(__uint_as_float(peak), 127) : __uint_as_float(0x7fc00000u);
}

// Each value over `scale`, rounded as a division would, and at most about 127.
DEVICE void divide(Vector<float, 4>& quad, float scale) {
    if (scale >= 0x1p-60f && scale <= 0x1p60f) {
        // With a correctly rounded reciprocal, one correction gives the correctly rounded quotient.
        // Four divisions would each branch, and so run one after another.
        float reciprocal = __frcp_rn(scale);
        UNROLL for (int j = 0; j < 4; j++) {
            float estimate = __fmul_rn(quad.at[j], reciprocal);
            quad.at[j] = fmaf(fmaf(-estimate, scale, quad.at[j]), reciprocal, estimate);
        }
    } else {
        UNROLL for (int j = 0; j < 4; j++) quad.at[j] = scale > 0 ? fminf(fmaxf(__fdiv_rn(quad.at[j], scale), -127), 127) : 0;
    }
}
#else
template <int HELD> DEVICE float group_scale(const Source&, u32, u32, const Vector<float, 4>*) { return 1; }
#endif

// A quad as it is stored, with the scale and the sum of its dot product. All lanes of a warp make theirs together.
struct EncodedQuad {
    ScaleSum scale_sum;
#if INTEGER
    u32 values;
#else
    Vector<float, 4> values;
#endif

    DEVICE EncodedQuad(Vector<float, 4> quad, float scale) {
#if INTEGER
        divide(quad, scale);
        // Adding this rounds to an integer, and leaves that in the low bits.
        constexpr float LIFT = 0x1.8p23f;
        u32 lifted[4];
        UNROLL for (int j = 0; j < 4; j++) {
            lifted[j] = __float_as_uint(__fadd_rn(quad.at[j], LIFT));
            quad.at[j] = __uint_as_float(lifted[j]) - LIFT;
        }
        values = pick_bytes(pick_bytes(lifted[0], lifted[1], 0x40), pick_bytes(lifted[2], lifted[3], 0x40), 0x5410);
#else
        values = quad;
#endif
#if HAS_SCALE_SUMS
        float sum = (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
        UNROLL for (int step = 1; step < DOT_LENGTH / 4; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
        scale_sum = { scale, scale * sum };
#endif
    }

    // At value `i` of a row's chunk.
    DEVICE void store(Prepared& out, u32 row, u32 i) const {
#if HAS_SCALE_SUMS
        if (i % DOT_LENGTH == 0) out.scale_sums[i / DOT_LENGTH][row % INTERLEAVED] = scale_sum;
#endif
        auto consumed = values;
        store_prepared(out, row, i, consumed);
    }
};

#if DIRECT

// In place of the kernel: a warp prepares some chunks of one row.
template <int CHUNKS> DEVICE void prepare_chunks(Prepared (&out)[CHUNKS], const Source& x, u32 first_chunk, u32 length) {
    constexpr int QUADS = CHUNKS * CHUNK / 128, HELD = GROUP == 256 ? 2 : 1;
    u32 i = threadIdx.x % 32 * 4, k = first_chunk * CHUNK + i;
    Vector<float, 4> quads[QUADS];
    if (x.is_dense(first_chunk * CHUNK, 128 * QUADS, length)) {
        UNROLL for (int at = 0; at < QUADS; at++) quads[at] = widen_quad(x.dense_quads(k)[32 * at]);
    } else {
        UNROLL for (int at = 0; at < QUADS; at++) quads[at] = load_quad(x, k + 128 * at, length);
    }
    float scales[QUADS / HELD];
    UNROLL for (int at = 0; at < QUADS; at += HELD) scales[at / HELD] = group_scale<HELD>(x, length, k + 128 * at, quads + at);
    UNROLL for (int at = 0; at < QUADS; at++) EncodedQuad(quads[at], scales[at / HELD]).store(out[128 * at / CHUNK], 0, 128 * at % CHUNK + i);
}

#else

// Split-K counts the finished slices of each tile.
DEVICE void clear_counts(uint4* scratch, const Parameters& p) {
    for (u32 tile = blockIdx.x * 256 + threadIdx.x; tile < p.counts; tile += gridDim.x * 256) ((u32*)(scratch + p.counts_at))[tile] = 0;
}

#if TRANSFORMS_INPUT
// Left to itself, ptxas spills to stay within 32 registers.
#define PREPARE_BOUNDS __launch_bounds__(256, 4)
#else
#define PREPARE_BOUNDS __launch_bounds__(256)
#endif

// A thread for each quad.
ENTRY(PREPARE_BOUNDS) prepare(const void* x, uint4* scratch, COLUMNS_PARAMETER CHOICES_PARAMETER Parameters p) {
    // `multiply` reads weights before it waits, so it may start only when they are written.
    // Defining CONSTANT_WEIGHTS promises that no kernel writes them, and lets it start sooner.
    // Only these first loads overlap the kernel ahead: prefetching more weights into L2 made an H200
    // slower at every distance from 4 to 40 MiB. Which expert's weights to read is never constant.
#if defined(CONSTANT_WEIGHTS) && !ROUTED
    admit_next_kernel();
    await_earlier_kernels();
#else
    await_earlier_kernels();
    admit_next_kernel();
#endif
    ENTER_SCRATCH;
    clear_counts(scratch, p);
    u64 row_chunk = (u64)blockIdx.x * (1024 / CHUNK) + threadIdx.x / (CHUNK / 4);
    if (row_chunk >= (u64)(p.m + ROWS - 1) / ROWS * ROWS * p.chunks) return;

    u32 row = (u32)row_chunk / p.chunks, chunk = (u32)row_chunk % p.chunks, i = threadIdx.x * 4 % CHUNK;
    u32 k = chunk * CHUNK + i, length = row < p.m ? p.k : 0;
#if ROUTED
    if (row >= p.m) return;
    Source source = routed_source(x, COLUMNS_ARGUMENT, choices, row, p);
#else
    Source source(x, COLUMNS_ARGUMENT, p.first_row + row, p);
#endif
    Vector<float, 4> quad = load_quad(source, k, length);

    EncodedQuad encoded(quad, group_scale<1>(source, length, k, &quad));
    auto store_as = [&](u32 row) { encoded.store(((Prepared*)scratch)[row / INTERLEAVED * p.chunks + chunk], row, i); };
#if ROUTED
    for_each_place(row, scratch, p, store_as);
#else
    store_as(row);
#endif
}

#endif
