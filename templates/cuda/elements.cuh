// NVRTC does not reliably unroll a loop whose bounds depend on an outer one, so all are constants.
#define UNROLL _Pragma("unroll")

enum Element { F32, F16, BF16 };

// Copying one is a single load or store.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector { T at[COUNT]; };

// For F16 and BF16.
template <Element E> DEVICE float widen(u32 bits) { return E == F16 ? f16_to_float(bits) : bf16_to_float(bits); }
template <Element E> DEVICE u32 narrow(float value) { return E == F16 ? float_to_f16(value) : float_to_bf16(value); }

template <Element E> DEVICE float load(const void* buffer, u64 at) {
    return E == F32 ? ((const float*)buffer)[at] : widen<E>(((const u16*)buffer)[at]);
}

template <Element E> DEVICE void store(void* buffer, u64 at, float value) {
    if (E == F32) ((float*)buffer)[at] = value;
    else ((u16*)buffer)[at] = narrow<E>(value);
}

// Four values, at once if their address allows it.
template <Element E> DEVICE void store_quad(void* buffer, u64 at, const Vector<float, 4>& values) {
    constexpr int BYTES = E == F32 ? 4 : 2;
    u8* address = (u8*)buffer + at * BYTES;
    if ((u64)address % (4 * BYTES) != 0) {
        UNROLL for (int i = 0; i < 4; i++) store<E>(address, i, values.at[i]);
    } else if (E == F32) {
        *(Vector<float, 4>*)address = values;
    } else {
        Vector<u16, 4> halves;
        UNROLL for (int i = 0; i < 4; i++) halves.at[i] = narrow<E>(values.at[i]);
        *(Vector<u16, 4>*)address = halves;
    }
}

// K counts the places of a row. Unless these are its columns, a table has the column of each, or
// all ones for padding.
#if GATHER
#define COLUMNS_PARAMETER const u32* __restrict__ columns,
#else
#define COLUMNS_PARAMETER
constexpr const u32* columns = nullptr;
#endif
