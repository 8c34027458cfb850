#define ROWS 16
#define PANELS 1
#define WARPS 8
#define STAGES 2
#define PREPARED_BYTES 4608
#define SHARED_BYTES 56320
#define OPERAND F16
#define X_TERMS 1
#define LEVEL_TERMS 1
#define INPUT F16
#define OUTPUT F16
#define ACTIVATION load<INPUT>(x, at)
#define TENSOR_PARAMETERS
#define TENSOR_ARGUMENTS
#define SCALARS
#define EPILOGUE \
    auto acc = sum; \
    return acc;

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

DEVICE u32 subtract_f16x2(u32 a, u32 b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// As `b * -1 + a`, since sm_80 has no subtraction for bf16.
DEVICE u32 subtract_bf16x2(u32 a, u32 b) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80u));
    return a;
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

// Only a first half.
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
#define UNROLL _Pragma("unroll")

enum Element { F32, F16, BF16, U8, I8 };

// Copying one is a single load or store.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector { T at[COUNT]; };

// For F16 and BF16.
template <Element E> DEVICE float widen(u32 bits) { return E == F16 ? f16_to_float(bits) : bf16_to_float(bits); }
template <Element E> DEVICE u32 narrow(float value) { return E == F16 ? float_to_f16(value) : float_to_bf16(value); }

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

#if CONV

// A convolution. Along each axis, tap t of output o meets the input (o * step + origin + t * reach)
// / divisor, if that is whole and its numerator is below the limit. What is negative wraps.
struct Window {
    u32 outputs[4], taps[4], tap_bits[4]; // depth, height, width, and nothing
    u32 step[4], origin[4], reach[4], divisor[4], limit[4], x_strides[4];
    u32 x_image, x_channel, y_image, y_pixel, y_channel;
    u32 pixels; // of one output image
    u32 group_inputs, group_outputs;
};

constexpr u32 OUTSIDE = ~0u;

// The inputs of one output pixel. Rows count those of all images.
struct Patch {
    u64 image;
    u32 corner[3];

    DEVICE Patch(u32 row, const Window& w) {
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            corner[axis] = row % w.outputs[axis] * w.step[axis] + w.origin[axis];
            row /= w.outputs[axis];
        }
        image = (u64)row * w.x_image;
    }

    // How far along an axis a tap's input lies in the image, or OUTSIDE.
    DEVICE u32 offset(int axis, u32 tap, const Window& w) const {
        u32 input = corner[axis] + tap * w.reach[axis];
        if (input >= w.limit[axis]) return OUTSIDE;
        if (w.divisor[axis] == 1) return input * w.x_strides[axis];
        return input % w.divisor[axis] == 0 ? input / w.divisor[axis] * w.x_strides[axis] : OUTSIDE;
    }
};

#endif
#if !DEPTHWISE

// block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32 activations=f32
//
// A panel is 16 rows, as a stream of chunks: the fields as u32[word][row], then the codes as
// u32[vector][row][4]. A slot is 16 weights of a row, and word t of the vectors has its quad t.
constexpr int BITS = 4;
constexpr int CHUNK = 256;
constexpr int VECTORS = 8;
constexpr int FIELD_VECTORS = 5 * 4;
constexpr int CHUNK_VECTORS = FIELD_VECTORS + VECTORS * 16;
// Weights in which only the code changes.
constexpr int RUN = 32;
// Activations that share a scale, if they are quantized.
constexpr int GROUP = 32;
// A level is its byte plus BIAS. A dot product lacks UNABSORBED_BIAS of that.
constexpr int BIAS = 0;
constexpr int UNABSORBED_BIAS = 0;
#define INTEGER 0
#define HAS_RUNS 1
#define BYTE_TABLE 0
#define FLOAT_TABLE 0
#define CODEBOOKS 0
#define PLAIN 0
// What multiplies every scale of this matrix.
#define GAIN(p) 1

// K counts the places of a row. Unless these are its columns, a table says what each holds.
#if GATHER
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
DEVICE u32 raw_codes(const Words& words, int slot) {
    switch (slot) {
        case 0: return words[0];
        case 1: return (words[0] >> 4u);
        case 2: return words[1];
        case 3: return (words[1] >> 4u);
        case 4: return words[2];
        case 5: return (words[2] >> 4u);
        case 6: return words[3];
        case 7: return (words[3] >> 4u);
        case 8: return words[4];
        case 9: return (words[4] >> 4u);
        case 10: return words[5];
        case 11: return (words[5] >> 4u);
        case 12: return words[6];
        case 13: return (words[6] >> 4u);
        case 14: return words[7];
        default: return (words[7] >> 4u);
    }
}

DEVICE u32 codes(const Words& words, int slot) { return raw_codes(words, slot) & 0x0f0f0f0fu; }

template <class Convert> DEVICE void load_table(Convert) {}

DEVICE u32 bytes(const Words& words, int slot) { return codes(words, slot); }

// The levels of a quad, less LACKING.
template <int LACKING> DEVICE Vector<float, 4> levels(const Words& words, int slot) {
    Vector<float, 4> found;
    // Under the exponent of 2^23 a byte counts as itself, which is faster than a conversion.
    constexpr u32 LIFT = BYTE_TABLE || BITS == 8 ? 128 : 0;
    constexpr float BASE = 8388608.0f + LIFT - (BIAS - LACKING);
    u32 quad = bytes(words, slot) ^ LIFT * 0x01010101u;
    UNROLL for (int i = 0; i < 4; i++) found.at[i] = __uint_as_float(pick_bytes(quad, 0x4b000000u, 0x7440 + i)) - BASE;
    return found;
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
    u32 bits = field(row, 0u + i / 256u * 16u, 16u);
    return f16_to_float(bits);
}

template <class Row> DEVICE float offset_float(const Row& row, u32 start, u32 i) {
    u32 bits = field(row, 16u + i / 256u * 16u, 16u);
    return f16_to_float(bits);
}

template <class Row> DEVICE float scale_small(const Row& row, u32 start, u32 i) {
    u32 bits = field(row, 32u + i / 32u * 8u, 8u);
    return __uint_as_float(0x4b000000u | bits) - 8388608.0f;
}

template <class Row> DEVICE float offset_small(const Row& row, u32 start, u32 i) {
    u32 bits = field(row, 96u + i / 32u * 8u, 8u);
    return __uint_as_float(0x4b000000u | bits) - 8388608.0f;
}

// As on the CPU: every operation rounds, and none is fused.
template <class Row> DEVICE float weight(float level, const Row& row, u32 start, u32 i, float gain) {
    float scaled = __fmul_rn(scale_float(row, start, i) * scale_small(row, start, i), level);
    return __fadd_rn(scaled, offset_float(row, start, i) * offset_small(row, start, i));
}

// What multiplies a run's dot product, and what multiplies the sum of its activations.
struct Factors { float scale, offset; };

template <class Row> DEVICE Factors factors(const Row& row, u32 start, u32 i, float gain) {
    Factors found = { scale_float(row, start, i) * scale_small(row, start, i), offset_float(row, start, i) * offset_small(row, start, i) };
    return found;
}

// A run of activations: the scale of their codes, and the sum of their values.
struct alignas(8) Run { float scale, sum; };

DEVICE float fold(float acc, float dot, Factors w, Run x) {
    acc = fmaf(w.offset, x.sum, acc);
    return fmaf(w.scale, dot, acc);
}

#endif
#if DEQUANTIZE

struct Parameters { u32 n, k, y_stride, chunks, panel_vectors; SCALARS };

// Four threads take a chunk of a row, each one quad of every slot.
extern "C" __global__ void __launch_bounds__(256) dequantize(const uint4* __restrict__ weights, void* y, COLUMNS_PARAMETER Parameters p) {
    load_table([](u32 bits) { return bits; });
    await_earlier_kernels();
    u64 record = blockIdx.x * 4ull + threadIdx.x / 64;
    u32 panel = record / p.chunks, chunk = record % p.chunks, row = threadIdx.x / 4 % 16, t = threadIdx.x % 4;
    u32 n = panel * 16 + row, start = chunk * CHUNK;
    if (n >= p.n) return;

    const uint4* stream = weights + (u64)panel * p.panel_vectors;
#if CODEBOOKS
    Words words = { (const u32*)(stream + chunk * CHUNK_VECTORS) + row, 16, start, t * 4 };
#else
    Words words;
    UNROLL for (int vector = 0; vector < VECTORS; vector++) {
        u32 at = chunk * CHUNK_VECTORS + FIELD_VECTORS + vector * 16 + row;
        words[vector] = at < p.panel_vectors ? ((const u32*)(stream + at))[t] : 0;
    }
#endif
    StoredFields fields = { stream + chunk * CHUNK_VECTORS, row };
    UNROLL for (int slot = 0; slot < CHUNK / 16; slot++) {
        u32 i = slot * 16 + t * 4;
        if (start + i >= p.k) return;
        Vector<float, 4> quad = levels<0>(words, slot);
        UNROLL for (int j = 0; j < 4; j++) quad.at[j] = weight(quad.at[j], fields, start, i, GAIN(p));
#if GATHER
        UNROLL for (int j = 0; j < 4; j++) {
            u32 column = columns[start + i + j];
            if (column != PADDING) store<OUTPUT>(y, (u64)n * p.y_stride + column, quad.at[j]);
        }
#else
        store_quad<OUTPUT>(y, (u64)n * p.y_stride + start + i, quad);
#endif
    }
}

#else

struct Parameters {
    u32 m, n, k;        // m counts this batch of rows
    u32 first_row;      // of the batch
    u32 x_stride, y_stride;
    u32 chunks;         // of a row
    u32 slice_chunks;   // that one block takes
    u32 panel_vectors;
    u32 sums_at, counts_at, counts; // where a split of K keeps its state, in vectors of scratch
#if CONV
    u32 first_group;    // of the launch, whose grid has one for each z
    u32 group_vectors, group_scratch;
    Window window;
#endif
    SCALARS
};

DEVICE float activation(const void* x, u64 at, const Parameters& p) { return ACTIVATION; }

// Where output n of row m lies: in an operand by column, in y, and in an operand by element.
#if CONV
DEVICE u64 column_at(u64 n, const Parameters& p) { return (p.first_group + blockIdx.z) * p.window.group_outputs + n; }
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p) {
    const Window& w = p.window;
    return (u64)((u32)m / w.pixels) * w.y_image + (u32)m % w.pixels * w.y_pixel + column_at(n, p) * w.y_channel;
}
DEVICE u64 element_at(u64 m, u64 n, const Parameters& p) { return output_at(m, n, p); }

// Each group is a product with weights and scratch of its own.
#define ENTER_WEIGHTS weights += (u64)(p.first_group + blockIdx.z) * p.group_vectors
#define ENTER_SCRATCH scratch += (u64)blockIdx.z * p.group_scratch
#else
DEVICE u64 column_at(u64 n, const Parameters& p) { return n; }
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p) { return m * p.y_stride + n; }
DEVICE u64 element_at(u64 m, u64 n, const Parameters& p) { return m * p.n + n; }

#define ENTER_WEIGHTS
#define ENTER_SCRATCH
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

// The code of a result. A convention adds the zero point before rounding, or after.
DEVICE float requantize(float value, float scale, float before, float after, float ties_away, float low, float high) {
    float ratio = __fadd_rn(value != value ? 0 : __fdiv_rn(value, scale), before);
    return fminf(fmaxf((ties_away != 0 ? roundf(ratio) : rintf(ratio)) + after, low), high);
}

DEVICE float epilogue(float sum, u64 m, u64 n, const void* y, TENSOR_PARAMETERS const Parameters& p) { EPILOGUE }

#if DEPTHWISE

// A thread for each output, in the order of y. The weights are f32[tap][channel].
extern "C" __global__ void __launch_bounds__(256) depthwise(const float* __restrict__ weights, const void* x, void* y, TENSOR_PARAMETERS Parameters p) {
    await_earlier_kernels();
    admit_next_kernel();
    const Window& w = p.window;
    u32 thread = blockIdx.x * 256 + threadIdx.x;
    if (thread >= p.m * p.n) return;
    u32 row = p.first_row + (w.y_channel == 1 ? thread / p.n : thread % p.m), n = w.y_channel == 1 ? thread % p.n : thread / p.m;

    Patch patch(row, w);
    u64 channel = patch.image + n / w.group_outputs * w.x_channel;
    float sum = 0;
    for (u32 depth = 0; depth < w.taps[0]; depth++) {
        for (u32 height = 0; height < w.taps[1]; height++) {
            u32 plane = patch.offset(0, depth, w), line = patch.offset(1, height, w);
            if (plane == OUTSIDE || line == OUTSIDE) continue;
            const float* taps = weights + (u64)(depth * w.taps[1] + height) * w.taps[2] * p.n + n;
            for (u32 width = 0; width < w.taps[2]; width++) {
                u32 pixel = patch.offset(2, width, w);
                if (pixel != OUTSIDE) sum = fmaf(taps[(u64)width * p.n], activation(x, channel + plane + line + pixel, p), sum);
            }
        }
    }
    store<OUTPUT>(y, output_at(row, n, p), epilogue(sum, row, n, y, TENSOR_ARGUMENTS p));
}

#else

// One row of the activations, by places. `at` gives value `j` of the quad at place `k`.
#if CONV
// The table has a place's channel, and below that its tap along each axis.
struct Source {
    const void* x;
    const u32* columns;
    Patch patch;
    const Parameters& p;

    DEVICE Source(const void* x, const u32* columns, u32 row, const Parameters& p) : x(x), columns(columns), patch(row, p.window), p(p) {}

    DEVICE float at(u32 k, int j) const {
        const Window& w = p.window;
        u32 place = columns[k + j], offset = 0;
        if (place == PADDING) return 0;
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            u32 along = patch.offset(axis, place & (1u << w.tap_bits[axis]) - 1, w);
            if (along == OUTSIDE) return 0;
            offset += along;
            place >>= w.tap_bits[axis];
        }
        u32 channel = (p.first_group + blockIdx.z) * w.group_inputs + place;
        return activation(x, patch.image + offset + channel * w.x_channel, p);
    }
};
#else
struct Source {
    const void* x;
    const u32* columns;
    u64 first;
    const Parameters& p;

    DEVICE Source(const void* x, const u32* columns, u32 row, const Parameters& p) : x(x), columns(columns), first((u64)row * p.x_stride), p(p) {}

    DEVICE float at(u32 k, int j) const {
#if GATHER
        u32 column = columns[k + j];
        return column == PADDING ? 0 : activation(x, first + column, p);
#else
        return activation(x, first + k + j, p);
#endif
    }
};
#endif

// Defining LEAST_BLOCKS, for a multiprocessor, overrides the compiler's trade of registers for blocks.
#ifdef LEAST_BLOCKS
#define BOUNDS(threads) __launch_bounds__(threads, LEAST_BLOCKS)
#else
#define BOUNDS(threads) __launch_bounds__(threads)
#endif

// `prepare` leaves the activations in scratch just as `multiply` reads them, with zeros up to
// whole tiles and chunks. Scratch has a `Prepared` for each chunk of each INTERLEAVED rows.
constexpr int INTERLEAVED = STAGES == 0 ? 1 : 8;

struct alignas(16) Prepared {
#if STAGES == 0 && INTEGER
    Vector<u32, 4> quads[CHUNK / 16];
#elif STAGES == 0
    Vector<float, 4> quads[CHUNK / 4];
#elif INTEGER
    Vector<u32, 2> fragments[CHUNK / 32][32]; // two slots for each lane of a matrix instruction
#else
    Vector<u32, 4> fragments[X_TERMS][CHUNK / 32][32];
#endif
#if HAS_RUNS
    Run runs[CHUNK / RUN][INTERLEAVED];
#endif
};
static_assert(sizeof(Prepared) == PREPARED_BYTES, "plans size the scratch");

#if INTEGER
// The scale of the group that holds activation `k`: NaN if any of its values is not finite.
DEVICE float group_scale(const Source& x, u32 length, u32 k, const Vector<float, 4>& quad) {
    // Neighbouring lanes that are sure to be in the same group share the work.
    constexpr int LANES = (GROUP & -GROUP) < 128 ? (GROUP & -GROUP) / 4 : 32;
    u32 peak = 0;
    auto include = [&](float value) { peak = max(peak, __float_as_uint(value) & 0x7fffffffu); };
    if (GROUP == 4 * LANES) {
        UNROLL for (int i = 0; i < 4; i++) include(quad.at[i]);
    } else {
        u32 first = k - k % GROUP, end = min(first + GROUP, length);
        for (u32 at = first + k % (4 * LANES); at < end; at += 4 * LANES) {
            UNROLL for (int i = 0; i < 4; i++) include(x.at(at, i));
        }
    }
    UNROLL for (int step = 1; step < LANES; step *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, step));
    return peak < 0x7f800000u ? __fdiv_rn(__uint_as_float(peak), 127) : __uint_as_float(0x7fc00000u);
}
#endif

// A thread for each quad.
extern "C" __global__ void __launch_bounds__(256) prepare(const void* x, uint4* scratch, COLUMNS_PARAMETER Parameters p) {
    // `multiply` reads weights before it waits, so it may start only when they are written.
    // Defining CONSTANT_WEIGHTS promises that no kernel writes them, and lets it start sooner.
#ifdef CONSTANT_WEIGHTS
    admit_next_kernel();
    await_earlier_kernels();
#else
    await_earlier_kernels();
    admit_next_kernel();
#endif
    ENTER_SCRATCH;
    u32 thread = blockIdx.x * 256 + threadIdx.x;
    for (u32 tile = thread; tile < p.counts; tile += gridDim.x * 256) ((u32*)(scratch + p.counts_at))[tile] = 0;
    u64 record = (u64)blockIdx.x * (1024 / CHUNK) + threadIdx.x / (CHUNK / 4);
    if (record >= (u64)(p.m + ROWS - 1) / ROWS * ROWS * p.chunks) return;

    u32 row = (u32)record / p.chunks, chunk = (u32)record % p.chunks, i = threadIdx.x * 4 % CHUNK;
    u32 k = chunk * CHUNK + i, length = row < p.m ? p.k : 0;
    Source source(x, COLUMNS_ARGUMENT, p.first_row + row, p);
    Prepared& out = ((Prepared*)scratch)[row / INTERLEAVED * p.chunks + chunk];
    Vector<float, 4> quad;
    UNROLL for (int j = 0; j < 4; j++) quad.at[j] = k < length ? source.at(k, j) : 0;

    Run run = { 1, 0 };
#if INTEGER
    run.scale = group_scale(source, length, k, quad);
    u32 codes = 0;
    UNROLL for (int j = 0; j < 4; j++) {
        // Dividing, because the reciprocal of a tiny scale is infinite.
        quad.at[j] = run.scale > 0 ? rintf(fminf(fmaxf(__fdiv_rn(quad.at[j], run.scale), -127), 127)) : 0;
        codes |= (__float2int_rn(quad.at[j]) & 0xffu) << 8 * j;
    }
#endif
#if HAS_RUNS
    float sum = (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
    UNROLL for (int step = 1; step < RUN / 4; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    run.sum = run.scale * sum;
    if (i % RUN == 0) out.runs[i / RUN][row % INTERLEAVED] = run;
#endif

#if STAGES == 0 && INTEGER
    out.quads[i / 16].at[i / 4 % 4] = codes;
#elif STAGES == 0
    out.quads[i / 4] = quad;
#elif INTEGER
    out.fragments[i / 32][row % 8 * 4 + i / 4 % 4].at[i / 16 % 2] = codes;
#else
    UNROLL for (int term = 0; term < X_TERMS; term++) {
        // Weights come out of a word as bytes 0 and 2, then 1 and 3.
        Vector<u16, 4> halves;
        UNROLL for (int j = 0; j < 4; j++) {
            u32 bits = narrow<OPERAND>(quad.at[j]);
            halves.at[j % 2 * 2 + j / 2] = bits;
            quad.at[j] -= widen<OPERAND>(bits);
        }
        ((Vector<u16, 4>*)&out.fragments[term][i / 32][row % 8 * 4 + i / 4 % 4])[i / 16 % 2] = halves;
    }
#endif
}

#if STAGES == 0

// A block multiplies ROWS rows of activations by PANELS panels. Each half of a warp takes one
// chunk at a time, a row to a lane.

// A lane's chunk of a row.
struct Fetched {
    u32 fields[PLAIN ? 1 : FIELD_VECTORS / 4];
#if CODEBOOKS
    DEVICE Words quads(int t, u32 start) const { return { fields, 1, start, 4u * t }; }
#else
    Words words[4];
    DEVICE const Words& quads(int t, u32) const { return words[t]; }
#endif
};

DEVICE void fetch(Fetched (&fetched)[PANELS], const uint4* const (&streams)[PANELS], u32 chunk, const Parameters& p) {
    u32 row = threadIdx.x % 16, first = chunk * CHUNK_VECTORS + FIELD_VECTORS + row;
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        const uint4* record = streams[panel] + chunk * CHUNK_VECTORS;
#if !CODEBOOKS
        UNROLL for (int vector = 0; vector < VECTORS; vector++) {
            bool exists = first + vector * 16 < p.panel_vectors;
            uint4 loaded = exists ? load_once(record + FIELD_VECTORS + row + vector * 16) : make_uint4(0, 0, 0, 0);
            u32 words[4] = { loaded.x, loaded.y, loaded.z, loaded.w };
            UNROLL for (int t = 0; t < 4; t++) fetched[panel].words[t][vector] = words[t];
        }
#endif
        UNROLL for (int word = 0; word < FIELD_VECTORS / 4; word++) fetched[panel].fields[word] = StoredFields{ record, row }[word];
    }
}

#if INTEGER
typedef int Dot;
typedef Vector<u32, 4> Slot;

DEVICE Dot add_quad(Dot dot, const Words& words, int slot, const Slot& x, int t) { return dot_bytes(bytes(words, slot), x.at[t], dot); }
#else
typedef float Dot;
struct Slot { Vector<float, 4> at[4]; };

DEVICE Dot add_quad(Dot dot, const Words& words, int slot, const Slot& x, int t) {
    Vector<float, 4> quad = levels<UNABSORBED_BIAS>(words, slot);
    UNROLL for (int i = 0; i < 4; i++) dot = fmaf(quad.at[i], x.at[t].at[i], dot);
    return dot;
}
#endif

DEVICE void multiply_chunk(float (&acc)[PANELS][ROWS], const Fetched (&fetched)[PANELS], const Prepared* x, u32 chunk, const Parameters& p) {
    Dot dots[PANELS][ROWS] = {};
    UNROLL for (int slot = 0; slot < CHUNK / 16; slot++) {
        UNROLL for (int m = 0; m < ROWS; m++) {
            const Prepared& prepared = x[m * p.chunks + chunk];
            Slot activations = ((const Slot*)prepared.quads)[slot];
            UNROLL for (int at = 0; at < 4 * PANELS; at++) {
                int t = at / PANELS, panel = at % PANELS, i = slot * 16 + t * 4;
                Dot& dot = dots[panel][m];
                dot = add_quad(dot, fetched[panel].quads(t, chunk * CHUNK), slot, activations, t);
                if ((i + 4) % RUN != 0) continue;
#if HAS_RUNS
                Run run = prepared.runs[i / RUN][0];
#else
                Run run = {};
#endif
                acc[panel][m] = fold(acc[panel][m], dot, factors(fetched[panel].fields, chunk * CHUNK, i, GAIN(p)), run);
                dot = 0;
            }
        }
    }
}

extern "C" __global__ void BOUNDS(32 * WARPS) multiply(const uint4* __restrict__ weights, uint4* scratch, void* y, TENSOR_PARAMETERS Parameters p) {
    ENTER_WEIGHTS;
    ENTER_SCRATCH;
    u32 row_tiles = (p.m + ROWS - 1) / ROWS, first_m = blockIdx.x % row_tiles * ROWS, first_panel = blockIdx.x / row_tiles * PANELS;
    const uint4* streams[PANELS];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        // A panel past the end repeats the last.
        streams[panel] = weights + (u64)min(first_panel + panel, (p.n - 1) / 16) * p.panel_vectors;
    }
    // Loads stand at the end of the loop, or the compiler would issue each only when it is needed.
    u32 chunk = threadIdx.x / 16;
    Fetched fetched[PANELS];
    if (chunk < p.chunks) fetch(fetched, streams, chunk, p);
    load_table([](u32 bits) { return bits; });
    await_earlier_kernels();
    admit_next_kernel();

    float acc[PANELS][ROWS] = {};
    while (chunk < p.chunks) {
        multiply_chunk(acc, fetched, (const Prepared*)scratch + first_m * p.chunks, chunk, p);
        chunk += 2 * WARPS;
        if (chunk < p.chunks) fetch(fetched, streams, chunk, p);
    }

    __shared__ float sums[WARPS][ROWS][PANELS * 16];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        UNROLL for (int m = 0; m < ROWS; m++) {
            float both = acc[panel][m] + __shfl_xor_sync(~0u, acc[panel][m], 16);
            if (threadIdx.x % 32 < 16) sums[threadIdx.x / 32][m][panel * 16 + threadIdx.x % 16] = both;
        }
    }
    __syncthreads();
    UNROLL for (int first = 0; first < ROWS * PANELS * 16; first += 32 * WARPS) {
        u32 at = first + threadIdx.x, m = at / (PANELS * 16), column = at % (PANELS * 16), n = first_panel * 16 + column;
        if (m >= ROWS || first_m + m >= p.m || n >= p.n) return;
        float sum = 0;
        UNROLL for (int warp = 0; warp < WARPS; warp++) sum += sums[warp][m][column];
        u64 row = p.first_row + first_m + m;
        store<OUTPUT>(y, output_at(row, n, p), epilogue(sum, row, n, y, TENSOR_ARGUMENTS p));
    }
}

#else

// Tensor cores take 16 rows of levels as their A, and 8 rows of activations as their B. Levels
// stay unscaled, so they are exact, and scales are applied to the f32 sums.
//
// `Levels` is a lane's share of two slots: `words[0]` is its upper row, `words[1]` the lower.
// `dot_run` multiplies both slots, or if runs are shorter than 32, the one slot that is named.

#if INTEGER

typedef int Dot;
struct Levels { u32 a[4]; };
struct Activations { Vector<u32, 2> b; };

DEVICE Levels unpack(const Words (&words)[2], int pair) {
    Levels levels;
    UNROLL for (int i = 0; i < 4; i++) levels.a[i] = bytes(words[i % 2], 2 * pair + i / 2);
    return levels;
}

DEVICE Activations fetch(const Prepared& x, int pair) { return { x.fragments[pair][threadIdx.x % 32] }; }

DEVICE void dot_run(Dot (&dot)[4], const Levels& w, const Activations& x, int slot) {
    if (RUN == 32) mma_i8_k32(dot, w.a, x.b.at[0], x.b.at[1]);
    else mma_i8_k16(dot, w.a[2 * slot], w.a[2 * slot + 1], x.b.at[slot]);
}

DEVICE u32 table_entry(u32 bits) { return bits; }

#else

typedef float Dot;
struct Levels { u32 a[LEVEL_TERMS][2][4]; };
struct Activations { Vector<u32, 4> b[X_TERMS]; };

// A float level as two terms, the greater in the low half.
DEVICE u32 table_entry(u32 bits) {
    float level = __uint_as_float(bits);
    u32 first = narrow<OPERAND>(level);
    return first | narrow<OPERAND>(level - widen<OPERAND>(first)) << 16;
}

// One term of levels 0 and 2 of a quad, or with a shift of 8, of levels 1 and 3.
DEVICE u32 level_pair(const Words& words, int slot, int shift, int term) {
#if PLAIN
    if (WEIGHT == OPERAND) return words[2 * slot + shift / 8];
    Vector<float, 4> quad = levels<0>(words, slot);
    auto terms = [&](int i) { return table_entry(__float_as_uint(quad.at[shift / 8 + i])); };
    return pick_bytes(terms(0), terms(2), term == 0 ? 0x5410 : 0x7632);
#elif FLOAT_TABLE
    u32 quad = codes(words, slot) >> shift;
    return pick_bytes(table[quad & 0xff], table[quad >> 16 & 0xff], term == 0 ? 0x5410 : 0x7632);
#else
    // Under the exponent of 1024 in f16, or of 128 in bf16, a small integer counts as itself.
    constexpr u32 BASE = OPERAND == F16 ? 0x6400 : 0x4300, BOTH = 0x10001;
    auto subtract = [](u32 a, u32 b) { return OPERAND == F16 ? subtract_f16x2(a, b) : subtract_bf16x2(a, b); };
    if (!BYTE_TABLE && BITS < 8) {
        u32 lifted = mask_and_flip(raw_codes(words, slot) >> shift, ((1u << BITS) - 1) * BOTH, BASE * BOTH);
        return subtract(lifted, ((int)BASE + UNABSORBED_BIAS - BIAS) * BOTH);
    }
    u32 pair = bytes(words, slot) >> shift;
    if (OPERAND == F16) return subtract(mask_and_flip(pair, 0xff * BOTH, (BASE + 128) * BOTH), (BASE + 128) * BOTH);
    // bf16 has room for seven bits. The sign turns the 128 that is subtracted into 256.
    return subtract(mask_and_flip(pair, 0x7f * BOTH, BASE * BOTH), mask_and_flip(pair, 0x80 * BOTH, BASE * BOTH));
#endif
}

DEVICE Levels unpack(const Words (&words)[2], int pair) {
    Levels levels;
    UNROLL for (int term = 0; term < LEVEL_TERMS; term++) {
        UNROLL for (int i = 0; i < 8; i++) levels.a[term][i / 4][i % 4] = level_pair(words[i % 2], 2 * pair + i / 4, i / 2 % 2 * 8, term);
    }
    return levels;
}

DEVICE Activations fetch(const Prepared& x, int pair) {
    Activations activations;
    UNROLL for (int term = 0; term < X_TERMS; term++) activations.b[term] = x.fragments[term][pair][threadIdx.x % 32];
    return activations;
}

DEVICE void dot_run(Dot (&dot)[4], const Levels& w, const Activations& x, int first_slot) {
    auto add = [&](int level_term, int x_term) {
        UNROLL for (int step = 0; step < (RUN + 15) / 16; step++) {
            int slot = first_slot + step;
            const u32* b = x.b[x_term].at + 2 * slot;
            if (OPERAND == F16) mma_f16(dot, w.a[level_term][slot], b[0], b[1]);
            else mma_bf16(dot, w.a[level_term][slot], b[0], b[1]);
        }
    };
    // The product of the two lesser terms is too small to matter.
    if (X_TERMS > 1) add(0, X_TERMS - 1);
    if (LEVEL_TERMS > 1) add(LEVEL_TERMS - 1, 0);
    add(0, 0);
}

#endif

// A block multiplies ROWS rows of activations by WARPS * PANELS panels, over one slice of K.
// Chunks of both pass through STAGES buffers in shared memory.
//
//                   TILES x 8 rows of activations
//                  +---+---+---+---+
//   warp 0  PANELS |   |   |   |   |   each cell is one 16 x 8 matrix instruction,
//   warp 1  PANELS |   |   |   |   |   and four sums in each lane
//   ...            +---+---+---+---+
constexpr int TILES = ROWS / 8, THREADS = 32 * WARPS, COLUMNS = WARPS * PANELS * 16;

typedef Vector<float, 4> Sums[PANELS][TILES];

struct Stage {
    Prepared x[TILES];
    uint4 weights[WARPS][PANELS][CHUNK_VECTORS];
};

// The padding keeps a warp's stores in different banks.
struct Output { float sums[ROWS][COLUMNS + 4]; };

static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES && sizeof(Output) <= SHARED_BYTES, "plans size shared memory");

DEVICE void copy_weights(Stage& stage, const uint4* const (&streams)[PANELS], u32 chunk, const Parameters& p) {
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        u32 at = chunk * CHUNK_VECTORS + threadIdx.x % 32;
        const uint4* source = streams[panel] + at;
        UNROLL for (int first = 0; first < CHUNK_VECTORS; first += 32) {
            u32 i = first + threadIdx.x % 32;
            if (i < CHUNK_VECTORS) copy_async(&stage.weights[threadIdx.x / 32][panel][i], source + first, at + first < p.panel_vectors);
        }
    }
}

DEVICE void copy_activations(Stage& stage, const Prepared* x, u32 chunk, const Parameters& p) {
    constexpr int LENGTH = sizeof(Prepared) / 16;
    UNROLL for (int first = 0; first < TILES * LENGTH; first += THREADS) {
        u32 i = first + threadIdx.x;
        if (i < TILES * LENGTH) copy_async((uint4*)stage.x + i, (const uint4*)(x + i / LENGTH * p.chunks + chunk) + i % LENGTH, true);
    }
}

// The 128 weights of a row that are one `part` of the chunk. Their codes are BITS vectors.
DEVICE void multiply_part(Sums& acc, const Stage& stage, u32 start, u32 part, float gain) {
    const auto& weights = stage.weights[threadIdx.x / 32];
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    Words words[PANELS][2];
    UNROLL for (int pair = 0; pair < 4; pair++) {
        Levels levels[PANELS];
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
#if CODEBOOKS
            UNROLL for (int half = 0; half < 2; half++) words[panel][half] = { (const u32*)weights[panel] + g + 8 * half, 16, start, part * 128 + 4 * t };
#else
            UNROLL for (int vector = 0; vector < BITS; vector++) {
                // Each vector is loaded for the first slots that need it.
                const uint4* rows = &weights[panel][FIELD_VECTORS + (part * BITS + vector) * 16];
                if (vector * 4 / BITS == pair) load_matrix(words[panel][0][vector], words[panel][1][vector], rows + threadIdx.x % 16);
            }
#endif
            levels[panel] = unpack(words[panel], pair);
        }
        UNROLL for (int run = 0; run < 32 / RUN; run++) {
            u32 in_pair = run * RUN, i = part * 128 + pair * 32 + in_pair;
            Factors w[PANELS][2];
            UNROLL for (int at = 0; at < 2 * PANELS; at++) w[at / 2][at % 2] = factors(StoredFields{ weights[at / 2], g + at % 2 * 8 }, start, i, gain);
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                Activations x = fetch(stage.x[tile], part * 4 + pair);
                // A run that is shorter than a slot belongs to some of the lanes.
                if (RUN < 16 && 4 * t / RUN != in_pair % 16 / RUN) x = Activations();
#if HAS_RUNS
                Vector<Run, 2> runs = ((const Vector<Run, 2>*)stage.x[tile].runs[i / RUN])[t];
#else
                Vector<Run, 2> runs = {};
#endif
                UNROLL for (int panel = 0; panel < PANELS; panel++) {
                    Dot dot[4] = {};
                    dot_run(dot, levels[panel], x, in_pair / 16);
                    float* sums = acc[panel][tile].at;
                    UNROLL for (int j = 0; j < 4; j++) sums[j] = fold(sums[j], dot[j], w[panel][j / 2], runs.at[j % 2]);
                }
            }
        }
    }
}

// Every slice leaves its sums in scratch. The one that ends last adds them all in the order of K,
// so that the result does not depend on which one that is. Only it returns true.
DEVICE bool join_slices(Sums& acc, uint4* scratch, u32 rows, const Parameters& p) {
    auto place = [&](u32 slice, int cell) {
        return (float4*)(scratch + p.sums_at) + (((u64)blockIdx.x * gridDim.y + slice) * PANELS * TILES + cell) * THREADS + threadIdx.x;
    };
    auto is_padding = [&](int cell) { return cell % TILES * 8 + threadIdx.x % 4 * 2 >= rows; };
    UNROLL for (int cell = 0; cell < PANELS * TILES; cell++) {
        const float* sums = acc[cell / TILES][cell % TILES].at;
        if (!is_padding(cell)) *place(blockIdx.y, cell) = make_float4(sums[0], sums[1], sums[2], sums[3]);
        acc[cell / TILES][cell % TILES] = {};
    }
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd((u32*)(scratch + p.counts_at) + blockIdx.x, 1) == gridDim.y - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return false;
    constexpr int AT_ONCE = PANELS * TILES < 4 ? 8 : PANELS * TILES < 16 ? 2 : 1;
    for (u32 first = 0; first < gridDim.y; first += AT_ONCE) {
        UNROLL for (int at = 0; at < AT_ONCE * PANELS * TILES; at++) {
            u32 slice = first + at / (PANELS * TILES), cell = at % (PANELS * TILES);
            float4 part = slice >= gridDim.y || is_padding(cell) ? make_float4(0, 0, 0, 0) : __ldcg(place(slice, cell));
            float* sums = acc[cell / TILES][cell % TILES].at;
            sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
        }
    }
    return true;
}

// Goes through shared memory, so that neighbouring threads write neighbouring outputs.
DEVICE void finish(const Sums& acc, u32 first_m, u32 first_n, void* y, TENSOR_PARAMETERS const Parameters& p) {
    Output& output = *(Output*)dynamic_shared();
    __syncthreads();
    UNROLL for (int at = 0; at < PANELS * TILES * 4; at++) {
        u32 panel = at / 4 / TILES, tile = at / 4 % TILES, j = at % 4;
        u32 m = tile * 8 + threadIdx.x % 4 * 2 + j % 2, n = (threadIdx.x / 32 * PANELS + panel) * 16 + threadIdx.x % 32 / 4 + j / 2 * 8;
        output.sums[m][n] = acc[panel][tile].at[j];
    }
    __syncthreads();
    u32 rows = min((u32)ROWS, p.m - first_m), column = threadIdx.x % (COLUMNS / 4) * 4, n = first_n + column;
    for (u32 m = threadIdx.x / (COLUMNS / 4); m < rows; m += THREADS / (COLUMNS / 4)) {
        u64 row = p.first_row + first_m + m;
        Vector<float, 4> quad = *(const Vector<float, 4>*)&output.sums[m][column];
        UNROLL for (int j = 0; j < 4; j++) {
            if (n + j < p.n) quad.at[j] = epilogue(quad.at[j], row, n + j, y, TENSOR_ARGUMENTS p);
        }
#if CONV
        if (p.window.y_channel != 1) {
            UNROLL for (int j = 0; j < 4; j++) if (n + j < p.n) store<OUTPUT>(y, output_at(row, n + j, p), quad.at[j]);
            continue;
        }
#endif
        if (n + 4 <= p.n) {
            store_quad<OUTPUT>(y, output_at(row, n, p), quad);
        } else {
            UNROLL for (int j = 0; j < 3; j++) if (n + j < p.n) store<OUTPUT>(y, output_at(row, n, p) + j, quad.at[j]);
        }
    }
}

extern "C" __global__ void BOUNDS(THREADS) multiply(const uint4* __restrict__ weights, uint4* scratch, void* y, TENSOR_PARAMETERS Parameters p) {
    ENTER_WEIGHTS;
    ENTER_SCRATCH;
    // Blocks that read the same weights run side by side.
    u32 row_tiles = (p.m + ROWS - 1) / ROWS, first_m = blockIdx.x % row_tiles * ROWS, first_n = blockIdx.x / row_tiles * COLUMNS;
    u32 first = blockIdx.y * p.slice_chunks, end = min(first + p.slice_chunks, p.chunks);
    const Prepared* x = (const Prepared*)scratch + first_m / 8 * p.chunks;
    Stage* stages = (Stage*)dynamic_shared();

    const uint4* streams[PANELS];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        // A panel past the end repeats the last.
        streams[panel] = weights + (u64)min(first_n / 16 + threadIdx.x / 32 * PANELS + panel, (p.n - 1) / 16) * p.panel_vectors;
    }
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
        if (first + stage < end) copy_weights(stages[stage], streams, first + stage, p);
    }
    load_table([](u32 bits) { return table_entry(bits); });
    await_earlier_kernels();
    admit_next_kernel();
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
        if (first + stage < end) copy_activations(stages[stage], x, first + stage, p);
        commit_copies();
    }

    Sums acc = {};
    for (u32 chunk = first, current = 0, vacant = STAGES - 1; chunk < end; chunk++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        if (chunk + STAGES - 1 < end) {
            copy_weights(stages[vacant], streams, chunk + STAGES - 1, p);
            copy_activations(stages[vacant], x, chunk + STAGES - 1, p);
        }
        commit_copies();
        // With more code in a row, ptxas loads so far ahead that it spills.
        _Pragma("unroll 1") for (u32 part = 0; part < CHUNK / 128; part++) multiply_part(acc, stages[current], chunk * CHUNK, part, GAIN(p));
        vacant = current;
        current = current == STAGES - 1 ? 0 : current + 1;
    }
    if (gridDim.y == 1 || join_slices(acc, scratch, p.m - first_m, p)) finish(acc, first_m, first_n, y, TENSOR_ARGUMENTS p);
}

#endif
#endif
#endif
