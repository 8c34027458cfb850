// wgmma takes scaled weights from registers as its A, and activations from shared memory as its B.

// Four steps of all rows. The 16 bytes at `column` of a row lie at `column ^ row % 8`, which is
// wgmma's swizzle of 128 bytes. In shared memory a slab must be aligned to 1024 bytes.
struct alignas(16) Slab { u32 words[ROWS][8][4]; };

// The address and two strides, in units of 16 bytes. The first stride is unused, and the second
// leads to the next eight rows. The top bits name the swizzle.
DEVICE u64 describe(const Slab& first, u32 bytes_after) {
    u32 low = (shared_address(&first) % (1 << 18) / 16 | 1 << 16) + bytes_after / 16;
    return low | 64ull << 32 | 1ull << 62;
}

// What a step adds to the descriptor of a part's first slab.
DEVICE u32 step_offset(int step) { return step / 4 * (sizeof(Slab) / 16) + step % 4 * 2; }

constexpr int INTERLEAVED = ROWS;
struct Prepared { Slab slabs[PARTS][2]; };

// Stores the quad at value `i` of a row's chunk.
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, const Vector<float, 4>& quad) {
    u32 t = i / 32 % 4, step = step_of(i / 4 % 8, t);
    UNROLL for (int pair = 0; pair < 2; pair++) {
        out.slabs[i / PART][step / 4].words[row % ROWS][(step % 4 * 2 + pair) ^ row % 8][t] = narrow_pair<OPERAND>(quad.at[weight_of(pair, 0)], quad.at[weight_of(pair, 1)]);
    }
}
