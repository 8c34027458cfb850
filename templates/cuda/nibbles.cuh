#ifdef LEVEL_BYTES
// For four nibbles of a word, their bytes in the table of levels: signed, or else plus 128.
template <bool IS_SIGNED = false> DEVICE u32 look_up_nibbles(u32 word, int half) {
    constexpr u32 LIFTED[4] = { LEVEL_BYTES }, FLIP = IS_SIGNED ? 0x80808080u : 0;
    constexpr u32 LEVELS[4] = { LIFTED[0] ^ FLIP, LIFTED[1] ^ FLIP, LIFTED[2] ^ FLIP, LIFTED[3] ^ FLIP };
    if (BITS < 4) return pick_bytes(LEVELS[0], LEVELS[1], word >> 16 * half);
    u32 indices = (word & 0x77777777u) >> 16 * half, uppers = mask_and_flip(word >> 1, 0x44444444u, 0x32103210u) >> 16 * half;
    return pick_bytes(pick_bytes(LEVELS[0], LEVELS[1], indices), pick_bytes(LEVELS[2], LEVELS[3], indices), uppers);
}
#endif

#ifdef BOOKS
// Small codebooks are in shared memory, with the codes of eight weights as the nibbles of a word. One
// load for each codebook then gives two quads their codes, in the form that selects bytes of a table.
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

// The codes of eight weights from `first` on. `index_of` gives a book's index for each weight in turn.
template <class Index> DEVICE u32 look_up_books(u32 first, Index index_of) {
    constexpr Book books[] = { BOOKS };
    u32 nibbles = 0;
    UNROLL for (int number = 0; number < sizeof books / sizeof(Book); number++) {
        Book book = books[number];
        auto look_up = [&](u32 weight) {
            return nibble_words[book.first_nibbles + index_of(number, book, weight) * ((book.dimension + 7) / 8) + weight % book.dimension / 8];
        };
        u32 found = look_up(first);
        nibbles |= book.dimension == 4 ? found + (look_up(first + 4) << 16) : found;
    }
    return nibbles;
}
#endif
