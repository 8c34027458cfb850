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
