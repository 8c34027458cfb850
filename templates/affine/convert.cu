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
