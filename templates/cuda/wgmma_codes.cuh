// A *part* is 128 weights of a row, and takes eight *steps* of one wgmma. Lane t of each four has
// weights 32t to 32t + 31, of rows g and g + 8, and gives each step one quad of both. So it decodes
// a group's scale once, where four lanes would if K were in order. `prepare` puts the activations
// in the same order.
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

// One part of one row, in a chunk in shared memory that begins at weight `start`.
struct RowPart {
    const uint4* chunk;
    u32 row, start, part;
};

#ifdef LEVEL_BYTES
// For four nibbles of a word, their bytes in the table of levels, plus 128.
DEVICE u32 look_up_nibbles(u32 word, int half) {
    constexpr u32 LEVELS[4] = { LEVEL_BYTES };
    if (BITS < 4) return pick_bytes(LEVELS[0], LEVELS[1], word >> 16 * half);
    u32 indices = (word & 0x77777777u) >> 16 * half, uppers = mask_and_flip(word >> 1, 0x44444444u, 0x32103210u) >> 16 * half;
    return pick_bytes(pick_bytes(LEVELS[0], LEVELS[1], indices), pick_bytes(LEVELS[2], LEVELS[3], indices), uppers);
}
#endif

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
}

#elif defined(BOOKS)

// Small codebooks are in shared memory, with the codes of eight weights as the nibbles of a word. One
// load for each codebook then gives two steps their codes, in the form that selects bytes of a table.
struct Book {
    // In a row's fields.
    u32 first_bit, index_bits, dimension;
    // In CODEBOOK_WORDS, and in a code.
    u32 first_word, pitch, width, code_bit;
    // In `nibble_words`, where a row of four weights has a whole word too.
    u32 first_nibbles, end_nibbles;
};

__shared__ u32 nibble_words[NIBBLE_WORDS];

DEVICE void load_books(u32 threads) {
    constexpr Book books[] = { BOOKS };
    UNROLL for (Book book : books) {
        u32 quads = book.dimension == 4 ? 1 : 2, per_word = 8 / book.pitch;
        for (u32 word = threadIdx.x; word < book.end_nibbles - book.first_nibbles; word += threads) {
            u32 nibbles = 0;
            UNROLL for (u32 half = 0; half < quads; half++) {
                u32 quad = word * quads + half;
                u32 entries = CODEBOOK_WORDS[book.first_word + quad / per_word] >> quad % per_word * book.pitch & ((1u << book.width) - 1) * 0x01010101u;
                nibbles |= (pick_bytes(entries | entries >> 4, 0, 0x20) & 0xffff) << 16 * half;
            }
            nibble_words[book.first_nibbles + word] = nibbles << book.code_bit;
        }
    }
}

struct Codes {
    // For each codebook, the lane's indices from bit 0 on: at most eight of 12 bits.
    u32 indices[BITS][3];
    u32 nibbles;
};

DEVICE int segment_of(int step) { return step % 2; }

DEVICE void load_codes(Codes& codes, const RowPart& at, int step) {
    constexpr Book books[] = { BOOKS };
    codes.nibbles = 0;
    UNROLL for (int number = 0; number < sizeof books / sizeof(Book); number++) {
        Book book = books[number];
        auto& indices = codes.indices[number];
        if (step == 0) {
            u32 span = 32 / book.dimension * book.index_bits, bit = book.first_bit + (4 * at.part + threadIdx.x % 4) * span;
            const u32* fields = (const u32*)at.chunk + bit / 32 * 16 + at.row;
            UNROLL for (int word = 0; word < 3; word++) {
                if (32 * word < span) indices[word] = __funnelshift_r(fields[16 * word], fields[16 * word + 16], bit);
            }
        }
        auto look_up = [&](u32 weight) {
            u32 bit = weight / book.dimension * book.index_bits, last_bit = bit + book.index_bits - 1;
            u32 index = bit / 32 == last_bit / 32 ? indices[bit / 32] >> bit % 32 : __funnelshift_r(indices[bit / 32], indices[last_bit / 32], bit);
            return nibble_words[book.first_nibbles + index % (1u << book.index_bits) * ((book.dimension + 7) / 8) + weight % book.dimension / 8];
        };
        codes.nibbles |= book.dimension == 4 ? look_up(4 * step) + (look_up(4 * step + 4) << 16) : look_up(4 * step);
    }
}

#else

// Any other codebooks are read as in every kernel, a quad at a time.
typedef Words Codes;

DEVICE int segment_of(int step) { return 0; }

DEVICE void load_codes(Codes& words, const RowPart& at, int step) {
    words = { (const u32*)at.chunk + at.row, 16, at.start, first_weight(at.part, step) };
}

#endif
