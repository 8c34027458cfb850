// Arithmetic and matrix instructions, after NVIDIA's "Parallel Thread Execution ISA".
#include "ptx.h"

#include "scheduler.h"

using namespace emulator;

float f16_to_float(unsigned bits) {
    unsigned sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
    if (rest >= 0x7c00) return bit_cast<float>(rest > 0x7c00 ? 0x7fffffff : sign | 0x7f800000);
    float magnitude = rest < 0x400 ? rest * 0x1p-24f : bit_cast<float>((rest << 13) + (112 << 23));
    return bit_cast<float>(sign | bit_cast<unsigned>(magnitude));
}

static float bf16_to_float(unsigned bits) { return bit_cast<float>(bits << 16); }

// To nearest, ties to even.
static unsigned drop_bits(unsigned bits, int count) { return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count; }

unsigned float_to_f16(float value) {
    if (value != value) return 0x7fff;
    unsigned sign = bit_cast<unsigned>(value) >> 16 & 0x8000;
    float magnitude = __builtin_fabsf(value);
    if (magnitude >= 65520) return sign | 0x7c00;
    if (magnitude < 0x1p-14f) return sign | unsigned(__builtin_rintf(magnitude * 0x1p24f));
    return sign | drop_bits(bit_cast<unsigned>(magnitude) - (112 << 23), 13);
}

unsigned float_to_bf16(float value) { return value != value ? 0x7fff : drop_bits(bit_cast<unsigned>(value), 16); }

unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        signed char byte = bytes >> 8 * (selector & 7);
        result |= ((selector & 8 ? byte >> 7 : byte) & 0xffu) << 8 * i;
    }
    return result;
}

static int i8_to_int(unsigned bits) { return (signed char)bits; }
static int u8_to_int(unsigned bits) { return bits & 0xff; }

int dot_bytes(unsigned a, unsigned b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += unsigned(i8_to_int(a >> shift) * i8_to_int(b >> shift));
    return sum;
}

unsigned add_bytes(unsigned word, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += word >> shift & 0xff;
    return sum;
}

// A float has so many more digits that rounding twice does no harm.
template <auto WIDEN, auto NARROW> static unsigned subtract_pair(unsigned a, unsigned b) {
    return NARROW(WIDEN(a) - WIDEN(b)) | NARROW(WIDEN(a >> 16) - WIDEN(b >> 16)) << 16;
}
unsigned subtract_f16x2(unsigned a, unsigned b) { return subtract_pair<f16_to_float, float_to_f16>(a, b); }
unsigned subtract_bf16x2(unsigned a, unsigned b) { return subtract_pair<bf16_to_float, float_to_bf16>(a, b); }

template <auto WIDEN, auto NARROW> static unsigned multiply_add_pair(unsigned a, unsigned b, unsigned c) {
    auto half = [&](int shift) { return NARROW(double(WIDEN(a >> shift)) * WIDEN(b >> shift) + WIDEN(c >> shift)) << shift; };
    return half(0) | half(16);
}
unsigned multiply_add_f16x2(unsigned a, unsigned b, unsigned c) { return multiply_add_pair<f16_to_float, float_to_f16>(a, b, c); }
unsigned multiply_add_bf16x2(unsigned a, unsigned b, unsigned c) { return multiply_add_pair<bf16_to_float, float_to_bf16>(a, b, c); }
unsigned pack_f16x2(float low, float high) { return float_to_f16(low) | float_to_f16(high) << 16; }
unsigned pack_bf16x2(float low, float high) { return float_to_bf16(low) | float_to_bf16(high) << 16; }

namespace {

// Where element i of a lane's fragment lies, with `group` = lane / 4 and `member` = lane % 4.
// Elements fill the registers in order, from the low bits up.
struct Place { int row, column; };

// "Matrix Fragments for mma.m16n8k16 with floating point type"
struct FloatK16 {
    static constexpr int K = 16, BITS = 16;
    static Place a(int group, int member, int i) {
        return {i < 2 || (4 <= i && i < 6) ? group : group + 8, member * 2 + (i & 1) + (i < 4 ? 0 : 8)};
    }
    static Place b(int group, int member, int i) { return {member * 2 + (i & 1) + (i < 2 ? 0 : 8), group}; }
};

// "Matrix Fragments for mma.m16n8k16 with integer type"
struct IntegerK16 {
    static constexpr int K = 16, BITS = 8;
    static Place a(int group, int member, int i) { return {i < 4 ? group : group + 8, member * 4 + (i & 3)}; }
    static Place b(int group, int member, int i) { return {member * 4 + i, group}; }
};

// "Matrix Fragments for mma.m16n8k32", .s8 and .u8
struct IntegerK32 {
    static constexpr int K = 32, BITS = 8;
    static Place a(int group, int member, int i) {
        return {i < 4 || (8 <= i && i < 12) ? group : group + 8, member * 4 + (i & 3) + (i < 8 ? 0 : 16)};
    }
    static Place b(int group, int member, int i) { return {member * 4 + (i & 3) + (i < 4 ? 0 : 16), group}; }
};

// The same for all three.
Place accumulator(int group, int member, int i) { return {i < 2 ? group : group + 8, member * 2 + (i & 1)}; }

template <class Sum> struct Fragments {
    Sum* c;
    unsigned a[4], b[2];
};

// Sums in doubles, which hold the integer products exactly.
template <class Shape, auto WIDEN, class Sum, auto WIDEN_B> void multiply(void* const (&lanes)[32]) {
    constexpr int K = Shape::K, PER_REGISTER = 32 / Shape::BITS;
    auto element = [](const unsigned* registers, int i) { return registers[i / PER_REGISTER] >> i % PER_REGISTER * Shape::BITS; };
    double a[16][K], b[K][8], product[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        auto& fragments = *(Fragments<Sum>*)lanes[lane];
#pragma GCC unroll 16
        for (int i = 0; i < 16 * K / 32; i++) {
            Place at = Shape::a(lane / 4, lane % 4, i);
            a[at.row][at.column] = WIDEN(element(fragments.a, i));
        }
#pragma GCC unroll 8
        for (int i = 0; i < K * 8 / 32; i++) {
            Place at = Shape::b(lane / 4, lane % 4, i);
            b[at.row][at.column] = WIDEN_B(element(fragments.b, i));
        }
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < K; k++)
#pragma GCC unroll 8
            for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; lane++) {
        Sum* c = ((Fragments<Sum>*)lanes[lane])->c;
        for (int i = 0; i < 4; i++) {
            Place at = accumulator(lane / 4, lane % 4, i);
            double sum = c[i] + product[at.row][at.column];
            c[i] = Shape::BITS == 8 ? Sum((long long)sum) : Sum(sum);
        }
    }
}

template <class Shape, auto WIDEN, class Sum, auto WIDEN_B = WIDEN> void mma(Fragments<Sum> fragments, int line) {
    static const WarpOperation MMA = {"mma", multiply<Shape, WIDEN, Sum, WIDEN_B>, true};
    join_warp(MMA, ~0u, &fragments, line);
}

}  // namespace

void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line) {
    mma<FloatK16, f16_to_float, float>({c, {a[0], a[1], a[2], a[3]}, {b0, b1}}, line);
}
void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line) {
    mma<FloatK16, bf16_to_float, float>({c, {a[0], a[1], a[2], a[3]}, {b0, b1}}, line);
}
void mma_i8_k32(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line) {
    mma<IntegerK32, i8_to_int, int>({c, {a[0], a[1], a[2], a[3]}, {b0, b1}}, line);
}
void mma_u8_k32(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line) {
    mma<IntegerK32, i8_to_int, int, u8_to_int>({c, {a[0], a[1], a[2], a[3]}, {b0, b1}}, line);
}
void mma_i8_k16(int (&c)[4], unsigned a0, unsigned a1, unsigned b0, int line) {
    mma<IntegerK16, i8_to_int, int>({c, {a0, a1}, {b0}}, line);
}

// ldmatrix: lanes 0 to 7 name the rows of one matrix, 8 to 15 those of the next, and so on. Each four
// consecutive lanes receive a row of each.
template <int COUNT> static void load_matrices(unsigned (&words)[COUNT], const void* row, int line) {
    struct Operands { const unsigned* row; unsigned* words; int line; };
    static const WarpOperation LOAD = {"load_matrix", [](void* const (&lanes)[32]) {
        auto of = [&](int lane) -> Operands& { return *(Operands*)lanes[lane]; };
        for (int lane = 0; lane < 8 * COUNT; lane++) expect_shared(of(lane).row, "load_matrix", of(lane).line);
        for (int lane = 0; lane < 32; lane++)
            for (int matrix = 0; matrix < COUNT; matrix++) of(lane).words[matrix] = of(matrix * 8 + lane / 4).row[lane % 4];
    }, true};
    Operands operands = {(const unsigned*)row, words, line};
    join_warp(LOAD, ~0u, &operands, line);
}

void load_matrix(unsigned& upper, unsigned& lower, const void* row, int line) {
    unsigned words[2];
    load_matrices(words, row, line);
    upper = words[0], lower = words[1];
}

void load_four_matrices(unsigned (&words)[4], const void* row, int line) { load_matrices(words, row, line); }
