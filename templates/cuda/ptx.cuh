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
