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
