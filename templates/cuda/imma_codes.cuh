// How the codes of x get into shared memory. A convolution's patches are gathered on the way, so they
// never lie in device memory. Whatever x lacks, be it outside the image or beyond K, is the zero point.
constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS, SEGMENTS = CHUNK / 16;

// A chunk of a tile's rows. Each row has its segments in another order, so that one segment of
// eight rows fills all banks.
struct Codes {
    uint4 rows[ROWS][SEGMENTS];
    DEVICE uint4* at(u32 row, u32 segment) { return &rows[row][segment ^ row % 8]; }
};

// The column, or the channel and the tap, that a place of K holds. Places past the end repeat the last.
DEVICE u32 entry_at(u32 place, const u32* columns, const Parameters& p) {
#if GATHER
    return columns[min(place, p.k - 1)];
#else
    return place;
#endif
}

// A code's address has a part that its `Origin`, or row, gives, and a part that its `Place` gives.
// `locate` joins them, and says whether x has that code.
#if CONVOLVES
struct alignas(16) Origin { u32 image, corner[3]; };
struct Place { u32 channel, reach[3]; };

DEVICE Origin origin_of(u32 row, const Parameters& p) {
    Patch patch(row, p.window);
    return { row / p.window.pixels, { patch.corner[0], patch.corner[1], patch.corner[2] } };
}

DEVICE Place place_of(u32 entry, const Parameters& p) {
    const Window& w = p.window;
    Place place;
    bool is_padding = entry == PADDING;
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        place.reach[axis] = (entry & (1u << w.tap_bits[axis]) - 1) * w.reach[axis];
        entry >>= w.tap_bits[axis];
    }
    place.channel = ((p.groups.first + blockIdx.z) * w.group_inputs + entry) * w.x_channel;
    // No axis is longer than 2^30, so this leads outside from any corner.
    if (is_padding) place.reach[0] = 1u << 31;
    return place;
}

// Only a transposed convolution with a stride DIVIDES.
DEVICE bool locate(u64& at, const Origin& origin, const Place& place, const Parameters& p) {
    const Window& w = p.window;
    u32 offset = place.channel;
    bool exists = true;
    UNROLL for (int axis = 0; axis < 3; axis++) {
        u32 input = origin.corner[axis] + place.reach[axis];
        exists &= input < w.limit[axis] && (!DIVIDES || input % w.divisor[axis] == 0);
        offset += (DIVIDES ? input / w.divisor[axis] : input) * w.x_strides[axis];
    }
    at = (u64)origin.image * w.x_image + offset;
    return exists;
}
#else
typedef u64 Origin;
typedef u32 Place;

DEVICE Origin origin_of(u32 row, const Parameters& p) { return (u64)row * p.x_stride; }
DEVICE Place place_of(u32 entry, const Parameters&) { return entry; }

DEVICE bool locate(u64& at, Origin origin, Place place, const Parameters&) {
    at = origin + place;
    return place != PADDING;
}
#endif

// Brings one chunk after another.
struct Gatherer {
    const u8* x;
    const u32* columns;
    const Origin* origins;
    // The zero point, in each byte.
    u32 zeros;
    // The first place of the next chunk, and the entry of this thread's segment there, which is read a chunk early.
    u32 start, entry;

    DEVICE Gatherer(const void* x, const u32* columns, const Origin* origins, const Parameters& p)
        : x((const u8*)x), columns(columns), origins(origins), zeros((u8)__float2int_rn(p.x_zero) * 0x01010101u), start(0) {
        entry = p.k == 0 ? PADDING : entry_at(threadIdx.x % SEGMENTS * 16, columns, p);
    }

    // Each segment is 16 aligned bytes of x. Neighbouring threads take the segments of a row.
    DEVICE void copy_segments(Codes& codes, const Parameters& p) const {
        constexpr int STEP = THREADS / SEGMENTS;
        u32 segment = threadIdx.x % SEGMENTS, row = threadIdx.x / SEGMENTS;
        Place place = place_of(start + segment * 16 < p.k ? entry : PADDING, p);
        // No load of an origin can pass a copy, so a batch of them comes first.
        constexpr int BATCH = ROWS / STEP < 4 ? ROWS / STEP : 4;
        UNROLL for (int first = 0; first < ROWS; first += BATCH * STEP) {
            u64 at[BATCH];
            bool exists[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) exists[i] = locate(at[i], origins[first + i * STEP + row], place, p);
            UNROLL for (int i = 0; i < BATCH; i++) {
                uint4* to = codes.at(first + i * STEP + row, segment);
                if (exists[i]) copy_async(to, x + at[i], true);
                else *to = make_uint4(zeros, zeros, zeros, zeros);
            }
        }
    }

    // For any order and alignment. A warp takes one segment of eight rows at a time, and a lane four bytes of it.
    DEVICE void copy_bytes(Codes& codes, const Parameters& p) const {
        _Pragma("unroll 1") for (u32 segment = threadIdx.x / 32; segment < SEGMENTS; segment += THREADS / 32) {
            u32 first = start + segment * 16, t = threadIdx.x % 4;
            if (first >= p.k) {
                for (u32 row = threadIdx.x % 32; row < ROWS; row += 32) *codes.at(row, segment) = make_uint4(zeros, zeros, zeros, zeros);
                continue;
            }
            Place places[4];
            UNROLL for (int i = 0; i < 4; i++) places[i] = place_of(first + 4 * t < p.k ? entry_at(first + 4 * t + i, columns, p) : PADDING, p);
            _Pragma("unroll 2") for (u32 row = threadIdx.x % 32 / 4; row < ROWS; row += 8) {
                u32 quad[4] = { zeros, zeros, zeros, zeros };
                UNROLL for (int i = 0; i < 4; i++) {
                    u64 at;
                    if (locate(at, origins[row], places[i], p)) quad[i] = x[at];
                }
                ((u32*)codes.at(row, segment))[t] = pick_bytes(pick_bytes(quad[0], quad[1], 0x40), pick_bytes(quad[2], quad[3], 0x40), 0x5410);
            }
        }
    }

    DEVICE void next(Codes& codes, const Parameters& p) {
        if (p.whole_segments && (u64)x % 16 == 0) copy_segments(codes, p);
        else copy_bytes(codes, p);
        start += CHUNK;
        entry = entry_at(start + threadIdx.x % SEGMENTS * 16, columns, p);
    }
};
