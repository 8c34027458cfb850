#define THREADS 256
#define RANK 1
#define REAL_BITS 16
#define REAL_MANTISSA 10
#define ARITHMETIC_BITS 32
#define ARITHMETIC_MANTISSA 23
#define SCALE_BITS 16
#define SCALE_MANTISSA 10
#define ZERO_BITS 8
#define CODE_BITS 4
#define FP8_MANTISSA 0
#define TRAILER_WORDS 0
#define QUANTIZE 1
#define CODE_SIGNED 1
#define ZERO_SIGNED 1
#define DIVIDES 1
#define ADDS_FIRST 0
#define ROUNDS 1
#define TIES_AWAY 0
#define GROUP 8
#define INDEX_BITS 32
#define HAS_SCALES 1
#define HAS_ZEROS 1

struct Axis {
    unsigned long long length;
    unsigned long long block;
    unsigned long long stride;
};

struct Parameters {
    unsigned long long count;
    // The values themselves, or else what to add to an index to find them in their buffers.
    unsigned long long scale;
    unsigned long long zero;
    // The least and the greatest code.
    long long low;
    long long high;
    // The innermost axis first.
    Axis axes[1];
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

// Arithmetic in intrinsics, which are never fused, and conversions that round as the CPU's do.

#if ARITHMETIC_BITS == 64
typedef double Float;
DEVICE Float add(Float a, Float b) { return __dadd_rn(a, b); }
DEVICE Float multiply(Float a, Float b) { return __dmul_rn(a, b); }
DEVICE Float divide(Float a, Float b) { return __ddiv_rn(a, b); }
DEVICE Float round_even(Float v) { return rint(v); }
#else
typedef float Float;
DEVICE Float add(Float a, Float b) { return __fadd_rn(a, b); }
DEVICE Float multiply(Float a, Float b) { return __fmul_rn(a, b); }
DEVICE Float divide(Float a, Float b) { return __fdiv_rn(a, b); }
DEVICE Float round_even(Float v) { return rintf(v); }
#endif

DEVICE Float round_away(Float v) {
    Float even = round_even(v), half = v < 0 ? -0.5f : 0.5f;
    return add(v, -even) == half ? add(v, half) : even;
}

// The width of its mantissa names a float type.
template <int MANTISSA> DEVICE Float decode(u64 bits) {
    if (MANTISSA == 52) return __longlong_as_double(bits);
    if (MANTISSA == 23) return __uint_as_float(bits);
    if (MANTISSA == 10) return f16_to_float(bits);
    if (MANTISSA == 7) return bf16_to_float(bits);
    if (MANTISSA == 2) return f16_to_float(bits << 8);
    // Read as an f16, whose exponent has one more bit, an E4M3 is 256 times too small.
    return multiply(f16_to_float((bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7), 256);
}

// A value that becomes an FP8 must be within its range.
template <int MANTISSA> DEVICE u64 encode(Float value) {
    if (MANTISSA == 52) return __double_as_longlong(value);
    float v = value;
    if (MANTISSA == 23) return __float_as_uint(v);
    if (MANTISSA == 10) return float_to_f16(v);
    if (MANTISSA == 7) return float_to_bf16(v);
    // Adding a power of two whose last place is the FP8's makes the processor do the rounding.
    constexpr u32 DROPPED = MANTISSA == 3 ? 20 : 21, LEAST_NORMAL = (MANTISSA == 3 ? 121 : 113) << 23;
    u32 bits = __float_as_uint(v), exponent = max(bits & 0x7f800000u, LEAST_NORMAL), power = exponent + (DROPPED << 23);
    u32 sum = __float_as_uint(__fadd_rn(fabsf(v), __uint_as_float(power)));
    return bits >> 31 << 7 | (sum - power + ((exponent - LEAST_NORMAL) >> DROPPED));
}

// Rounds to the type of the arithmetic.
DEVICE Float rounded(Float v) { return decode<ARITHMETIC_MANTISSA>(encode<ARITHMETIC_MANTISSA>(v)); }

// Affine quantize or dequantize. A thread takes GROUP elements, which are whole bytes.

// The type that holds fields of so many bits.
template <int BITS> struct Unit { typedef u8 Type; };
template <> struct Unit<16> { typedef u16 Type; };
template <> struct Unit<32> { typedef u32 Type; };
template <> struct Unit<64> { typedef u64 Type; };

typedef Unit<INDEX_BITS>::Type Index;

// A group's fields. They move at once, if they all exist and their address allows it.
template <int BITS> struct Fields {
    typedef typename Unit<BITS>::Type Type;
    static constexpr int PER_UNIT = 8 * sizeof(Type) / BITS, UNITS = GROUP / PER_UNIT;
    typedef Vector<Type, UNITS> Whole;
    Whole units = {};

    DEVICE u64 get(int i) const { return units.at[i / PER_UNIT] >> i % PER_UNIT * BITS & ~0ull >> (64 - BITS); }
    DEVICE void set(int i, u64 field) { units.at[i / PER_UNIT] |= (field & ~0ull >> (64 - BITS)) << i % PER_UNIT * BITS; }

    DEVICE void load(const void* buffer, Index group, int count) {
        const Type* from = (const Type*)buffer + (u64)group * UNITS;
        if (count == GROUP && (u64)buffer % sizeof(Whole) == 0) units = *(const Whole*)from;
        else UNROLL for (int i = 0; i < UNITS; i++) if (i * PER_UNIT < count) units.at[i] = from[i];
    }

    DEVICE void store(void* buffer, Index group, int count) const {
        Type* to = (Type*)buffer + (u64)group * UNITS;
        if (count == GROUP && (u64)buffer % sizeof(Whole) == 0) *(Whole*)to = units;
        else UNROLL for (int i = 0; i < UNITS; i++) if (i * PER_UNIT < count) to[i] = units.at[i];
    }
};

template <int BITS, bool SIGNED> DEVICE u32 extend(u32 field) {
    constexpr int SPARE = BITS < 32 ? 32 - BITS : 0;
    return SIGNED ? (int)(field << SPARE) >> SPARE : field;
}

DEVICE Float from_integer(u32 code) { return CODE_SIGNED ? (Float)(int)code : (Float)code; }

// Walks along the elements, and knows their parameter.
struct Cursor {
    Index parameter = 0, left_in_row = 0, left_in_block = 0;

    DEVICE void seek(Index rest, const Parameters& p) {
        parameter = 0;
        UNROLL for (int i = 0; i < RANK; i++) {
            Index length = p.axes[i].length, block = p.axes[i].block, outer = i + 1 < RANK ? rest / length : 0;
            Index at = rest - outer * length, blocks = at / block;
            if (i == 0) left_in_row = length - at, left_in_block = block - (at - blocks * block);
            parameter += blocks * (Index)p.axes[i].stride;
            rest = outer;
        }
    }

    // Moves on to `element`, and says whether the parameter may have changed.
    DEVICE bool advance(Index element, const Parameters& p) {
        if (RANK == 0) return false;
        if (--left_in_row == 0) seek(element, p);
        else if (--left_in_block == 0) parameter++, left_in_block = p.axes[0].block;
        else return false;
        return true;
    }
};

DEVICE u64 quantize(u64 real, Float factor, Float zero, const Parameters& p) {
    Float v = rounded(decode<REAL_MANTISSA>(real));
    v = rounded(DIVIDES ? divide(v, factor) : multiply(v, factor));
    if (ADDS_FIRST && zero != 0) v = rounded(add(v, zero));
    if (ROUNDS) v = TIES_AWAY ? round_away(v) : round_even(v);
    if (!ADDS_FIRST) v = add(v, zero);
    if (v != v && FP8_MANTISSA != 0) return 0x7f;
    if (v != v) v = zero;

    // The limits of 32-bit codes may be no floats, so those are clamped again as integers.
    Float low = CODE_BITS == 32 ? -0x1p33f : (Float)(int)p.low, high = CODE_BITS == 32 ? 0x1p33f : (Float)(int)p.high;
    v = v > low ? v : low;
    v = v < high ? v : high;
    if (FP8_MANTISSA != 0) return encode<FP8_MANTISSA>(v);
    if (CODE_BITS < 32) return (int)v;
    long long code = v;
    return code < p.low ? p.low : code > p.high ? p.high : code;
}

DEVICE u64 dequantize(u32 code, Float scale, Float zero) {
    Float v = FP8_MANTISSA != 0 ? decode<FP8_MANTISSA>(code) : from_integer(extend<CODE_BITS, CODE_SIGNED>(code));
    return encode<REAL_MANTISSA>(rounded(multiply(rounded(add(v, -zero)), scale)));
}

extern "C" __global__ void __launch_bounds__(THREADS) convert(const void* source, void* results,
#if HAS_SCALES
    const Unit<SCALE_BITS>::Type* scales,
#endif
#if HAS_ZEROS
    const Unit<ZERO_BITS>::Type* zeros,
#endif
    Parameters p) {
#if HAS_SCALES
    auto load_scale = [&](Index parameter) { return decode<SCALE_MANTISSA>(scales[parameter + p.scale]); };
#else
    auto load_scale = [&](Index) { return decode<SCALE_MANTISSA>(p.scale); };
#endif
#if HAS_ZEROS
    // Of 64 bits the low half is enough, since a zero point is a code.
    auto load_zero = [&](Index parameter) { return extend<ZERO_BITS, ZERO_SIGNED>(zeros[parameter + p.zero]); };
#else
    auto load_zero = [&](Index) { return (u32)p.zero; };
#endif

    await_earlier_kernels();
    Index group = (Index)blockIdx.x * THREADS + threadIdx.x, start = group * GROUP, total = p.count;
    if (TRAILER_WORDS > 0 && group == 0) {
        // Burn pads the codes to whole words, and its parameters follow.
        for (Index at = total; at % 4 != 0; at++) ((u8*)results)[at] = 0;
        u32* trailer = (u32*)results + (total + 3) / 4;
        trailer[0] = load_zero(0);
        trailer[TRAILER_WORDS > 1] = encode<23>(load_scale(0));
    }
    if (start >= total) return;

    int count = total - start < GROUP ? total - start : GROUP;
    Fields<QUANTIZE ? REAL_BITS : CODE_BITS> given;
    Fields<QUANTIZE ? CODE_BITS : REAL_BITS> made;
    given.load(source, group, count);
    Cursor cursor;
    cursor.seek(start, p);
    Float factor = 0, zero = 0;
    UNROLL for (int i = 0; i < GROUP; i++) {
        if (i >= count) continue;
        if (i == 0 || cursor.advance(start + i, p)) {
            factor = rounded(load_scale(cursor.parameter));
            if (QUANTIZE && !DIVIDES) factor = divide(1, factor);
            zero = from_integer(load_zero(cursor.parameter));
        }
        made.set(i, QUANTIZE ? quantize(given.get(i), factor, zero, p) : dequantize(given.get(i), factor, zero));
    }
    made.store(results, group, count);
}
