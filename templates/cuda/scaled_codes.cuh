// A *part* is 128 weights of a row, and takes eight *steps* of one matrix instruction. Lane t of
// each four has weights 32t to 32t + 31, of rows g and g + 8, and gives each step one quad of both.
// So it decodes a group's scale once, where four lanes would if K were in order. The activations
// come in the same order.
constexpr int PART = 128, PARTS = CHUNK / PART, STEPS = 8;
// A lane's weights are RUNS runs, in which only the code changes.
constexpr int RUNS = 32 / RUN_LENGTH;

// With stored codes, steps alternate between a lane's two segments, which share their words. Each
// lane takes the words of a vector in another order, so that no two read the same bank. With
// indices, steps go in order, so that two of them can share an index.
DEVICE u32 quad_of(u32 step, u32 t) { return INDEXED ? step : step % 2 * 4 | (step / 2 ^ t); }
DEVICE u32 step_of(u32 quad, u32 t) { return INDEXED ? quad : (quad % 4 ^ t) * 2 + quad / 4; }

// Runs are numbered by their first steps.
DEVICE int run_of(int step) { return INDEXED || RUNS == 1 ? step * RUNS / 8 : step / 2 * RUNS / 8 * 2 + step % 2; }
DEVICE int first_step(int run) { return INDEXED ? run * 8 / RUNS : run / 2 * 16 / RUNS + run % 2; }

// Where in its chunk this lane's quad lies. With `|`, the compiler knows which bits can be set.
DEVICE u32 first_weight(u32 part, u32 step) { return part * PART | threadIdx.x % 4 * 32 | quad_of(step, threadIdx.x % 4) * 4; }

// A row's table of levels, and at least its greatest |level|.
#if ROW_TABLES
struct RowTable {
    const float* levels;
    float greatest;
    DEVICE float peak() const { return greatest; }
};

DEVICE RowTable find_table(const uint4* panel, u32 row, const Parameters& p) {
    RowTable table = { row_table(panel, row, p), PEAK };
    _Pragma("unroll 4") for (u32 code = 0; code < 1 << BITS && p.chunks > 0; code++) table.greatest = fmaxf(table.greatest, fabsf(table.levels[16 * code]));
    return table;
}
#else
struct RowTable { DEVICE float peak() const { return PEAK; } };

DEVICE RowTable find_table(const uint4*, u32, const Parameters&) { return {}; }
#endif

// One part of one row, in a chunk in shared memory that begins at weight `start`.
struct RowPart {
    const uint4* chunk;
    u32 row, start, part;
    RowTable table;
};

// Each way of reading codes defines these:
//
//   Codes       what a lane holds of a row; with a step's `segment_of`, it names a quad
//   load_codes  readies it for a step whose segment is 0, and for the steps until the next such one
#if !INDEXED

typedef Words Codes;

DEVICE int segment_of(int step) { return step % 2; }

// Each byte of the vectors is a string of codes, in which the lane's begin at bit `2 * BITS * t`. They
// are shifted to where the chunk's first two segments would be. The last lane may load a vector past
// its part, and uses none of its bits.
DEVICE void load_codes(Codes& words, const RowPart& at, int step) {
    constexpr int GREATEST_SHIFT = BITS % 4 == 0 ? 0 : BITS % 2 == 0 ? 4 : 6;
    constexpr int LOADED = (GREATEST_SHIFT + 2 * BITS + 7) / 8, KEPT = (2 * BITS + 7) / 8;
    u32 t = threadIdx.x % 4, shift = GREATEST_SHIFT == 0 ? 0 : 2 * BITS * t % 8, low_bits = (0xffu >> shift) * 0x01010101u;
    const u32* first = (const u32*)(at.chunk + FIELD_VECTORS + (at.part * BITS + BITS * t / 4) * 16 + at.row) + quad_of(step, t) % 4;
    UNROLL for (int vector = 0; vector < KEPT; vector++) {
        u32 word = first[vector * 64] >> shift;
        words[vector] = vector + 1 < LOADED ? word & low_bits | first[vector * 64 + 64] << (8 - shift) & ~low_bits : word;
    }
#if ROW_TABLES
    words.table = at.table.levels;
#endif
}

#elif defined(BOOKS)

struct Codes {
    // For each codebook, the lane's indices from bit 0 on: at most eight of 12 bits.
    u32 indices[BITS][3];
    u32 nibbles;
};

DEVICE int segment_of(int step) { return step % 2; }

DEVICE void load_codes(Codes& codes, const RowPart& at, int step) {
    codes.nibbles = look_up_books(4 * step, [&](int number, const Book& book, u32 weight) {
        auto& indices = codes.indices[number];
        if (weight == 0) {
            u32 span = 32 / book.dimension * book.index_bits, bit = book.first_bit + (4 * at.part + threadIdx.x % 4) * span;
            const u32* fields = (const u32*)at.chunk + bit / 32 * 16 + at.row;
            UNROLL for (int word = 0; word < 3; word++) {
                if (32 * word < span) indices[word] = __funnelshift_r(fields[16 * word], fields[16 * word + 16], bit);
            }
        }
        u32 bit = weight / book.dimension * book.index_bits, last_bit = bit + book.index_bits - 1;
        u32 index = bit / 32 == last_bit / 32 ? indices[bit / 32] >> bit % 32 : __funnelshift_r(indices[bit / 32], indices[last_bit / 32], bit);
        return index % (1u << book.index_bits);
    });
}

#else

// Any other codebooks, and computed codes and levels, are read as in every kernel, a quad at a time.
typedef Words Codes;

DEVICE int segment_of(int step) { return 0; }

DEVICE void load_codes(Codes& words, const RowPart& at, int step) {
    words = { (const u32*)at.chunk + at.row, 16, at.start, first_weight(at.part, step), at.row };
}

#endif
