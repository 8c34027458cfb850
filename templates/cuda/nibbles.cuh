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
//
// They follow the kernel's own SHARED_BYTES. The copies of a word lie side by side, so with 32 each
// lane reads a bank of its own, whatever its index.
struct Book {
    // In a row's fields.
    u32 first_bit, index_bits, dimension;
    // In CODEBOOK_WORDS, and in a code.
    u32 first_word, pitch, width, code_bit;
    // In shared memory, where a row of four weights has a whole word too. `copies` is 1, 8, 16 or 32.
    u32 first_byte, words, copies;

    DEVICE u32* find(u32 word, u32 byte) const { return (u32*)(dynamic_shared() + SHARED_BYTES + first_byte + (word * 4 * copies | byte)); }
    // With a mask that the compiler cannot see, it keeps the lane's share in a register, and does not mask it for each load.
    DEVICE const u32* find_own(u32 word) const { return find(word, copies == 1 ? 0 : mask_and_flip(threadIdx.x * 4, 4 * copies - 1, 0)); }

    DEVICE void fill(u32 word, u32 nibbles) const {
        if (copies == 1) *find(word, 0) = nibbles;
        // Eight lanes store their vectors in one pass, if each starts in other banks.
        u32 vectors = copies / 4, first = threadIdx.x % 8 * vectors / 8;
        UNROLL for (u32 i = 0; i < 8; i++) {
            if (i < vectors) *(uint4*)find(word, (first ^ i) * 16) = make_uint4(nibbles, nibbles, nibbles, nibbles);
        }
    }
};

DEVICE void load_books(u32 threads) {
    constexpr Book books[] = { BOOKS };
    UNROLL for (Book book : books) {
        u32 quads = book.dimension == 4 ? 1 : 2, per_word = 8 / book.pitch;
        for (u32 word = threadIdx.x; word < book.words; word += threads) {
            u32 nibbles = 0;
            UNROLL for (u32 half = 0; half < quads; half++) {
                u32 quad = word * quads + half;
                u32 entries = CODEBOOK_WORDS[book.first_word + quad / per_word] >> quad % per_word * book.pitch & ((1u << book.width) - 1) * 0x01010101u;
                nibbles |= (pick_bytes(entries | entries >> 4, 0, 0x20) & 0xffff) << 16 * half;
            }
            book.fill(word, nibbles << book.code_bit);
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
            return *book.find_own(index_of(number, book, weight) * ((book.dimension + 7) / 8) + weight % book.dimension / 8);
        };
        u32 found = look_up(first);
        nibbles |= book.dimension == 4 ? found + (look_up(first + 4) << 16) : found;
    }
    return nibbles;
}
#endif
