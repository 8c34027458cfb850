// One row of the activations, by places.
struct Source {
    const void* x;
    const u32* columns;
    u64 first;

    DEVICE Source(const void* x, const u32* columns, u32 row, const Parameters& p) : x(x), columns(columns), first((u64)row * p.x_stride) {}

    // Value `j` of the quad at place `k`.
    DEVICE float at(u32 k, int j) const {
#if GATHER
        u32 column = columns[k + j];
        return column == ~0u ? 0 : load<INPUT>(x, first + column);
#else
        return load<INPUT>(x, first + k + j);
#endif
    }
};
