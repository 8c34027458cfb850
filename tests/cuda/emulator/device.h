// What CUDA C++ has built in. Every module is compiled with this, so it includes nothing.
#pragma once

struct uint3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

// `line` is the caller's, for messages.
void __syncthreads(int line = __builtin_LINE());
void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE());
int __any_sync(unsigned mask, int predicate, int line = __builtin_LINE());

namespace emulator {

enum class Shuffle { index, up, down, butterfly };
unsigned long long shuffle(Shuffle, unsigned mask, unsigned long long bits, int lane, int width, int line);

// A module exports one of these for each kernel, as `entry_NAME`.
struct Entry {
    void (*call)(void** arguments);
    const unsigned* sizes;  // Of the arguments, ended by 0.
    unsigned most_threads;
    uint3 cluster;

    // Named after the attributes `__launch_bounds__` and `__cluster_dims__`.
    constexpr Entry launch_bounds(unsigned threads, unsigned /* least_blocks */ = 0) const { return {call, sizes, threads, cluster}; }
    constexpr Entry cluster_dims(unsigned x, unsigned y = 1, unsigned z = 1) const { return {call, sizes, most_threads, {x, y, z}}; }
};

template <class To, class From> inline To bit_cast(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <auto KERNEL> struct Kernel;
template <class... Arguments, void (*KERNEL)(Arguments...)> struct Kernel<KERNEL> {
    template <int... I> struct Caller {
        static void call(void** arguments) { KERNEL(*(Arguments*)arguments[I]...); }
    };
    static constexpr unsigned sizes[] = {sizeof(Arguments)..., 0};
    static constexpr Entry entry() { return {Caller<__integer_pack(int(sizeof...(Arguments)))...>::call, sizes, 1024, {1, 1, 1}}; }
};

}  // namespace emulator

#ifdef NIBBLESMITH_EMULATED

#define __CUDA_ARCH__ 900
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// g++ would take it to mean that other threads do not write there either.
#define __restrict__
// Fibers share their thread's storage, and the driver can find all of a module's to poison it.
#define __shared__ thread_local

constexpr int warpSize = 32;

#define SHUFFLE(name, kind)                                                                        \
    template <class T> T name(unsigned mask, T value, int lane, int width = 32, int line = __builtin_LINE()) { \
        static_assert(sizeof(T) <= 8);                                                             \
        using namespace emulator;                                                                  \
        return bit_cast<T>(shuffle(Shuffle::kind, mask, bit_cast<unsigned long long>(value), lane, width, line)); \
    }
SHUFFLE(__shfl_sync, index)
SHUFFLE(__shfl_up_sync, up)
SHUFFLE(__shfl_down_sync, down)
SHUFFLE(__shfl_xor_sync, butterfly)
#undef SHUFFLE

// One thread runs at a time.
inline void __threadfence() {}
inline void __threadfence_block() {}
inline unsigned atomicAdd(unsigned* p, unsigned x) { return (*p += x) - x; }
inline int atomicAdd(int* p, int x) { return (*p += x) - x; }

template <class T> T __ldg(const T* p) { return *p; }
template <class T> T __ldcg(const T* p) { return *p; }
template <class T> void __stcg(T* p, T value) { *p = value; }

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline int2 make_int2(int x, int y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline double2 make_double2(double x, double y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

extern "C" {
float fmaf(float, float, float), copysignf(float, float), fabsf(float), sqrtf(float);
float rintf(float), roundf(float), floorf(float), ceilf(float), truncf(float);
float expf(float), exp2f(float), logf(float), tanhf(float), erff(float), erfcf(float);
double fma(double, double, double), fabs(double), rint(double), sqrt(double);
}

// A NaN loses, and -0 is less than +0.
inline float fmaxf(float a, float b) { return a > b || b != b || (a == b && __float_as_int(a) >= 0) ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b || (a == b && __float_as_int(a) < 0) ? a : b; }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float min(float a, float b) { return fminf(a, b); }
template <class A, class B> auto max(A a, B b) -> decltype(a | b) { return a > b ? a : b; }
template <class A, class B> auto min(A a, B b) -> decltype(a | b) { return a < b ? a : b; }
inline int abs(int x) { return x < 0 ? -x : x; }
inline bool isnan(double x) { return x != x; }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline double __drcp_rn(double x) { return 1 / x; }
inline double __dsqrt_rn(double x) { return sqrt(x); }

inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(x); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
inline unsigned __float2uint_rz(float x) { return x >= 0x1p32f ? ~0u : x > 0 ? unsigned(x) : 0; }
inline unsigned __float2uint_rn(float x) { return __float2uint_rz(rintf(x)); }
// Unlike a float's, a double's NaN becomes the least integer.
inline int __double2int_rz(double x) { return x >= 0x1p31 ? 0x7fffffff : x > -0x1p31 ? int(x) : -0x7fffffff - 1; }
inline int __double2int_rn(double x) { return __double2int_rz(rint(x)); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __double2float_rn(double x) { return x; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) >> (shift & 31);
}

#endif
