type Ints = __m512i;

type Floats = __m512;

fn splat(x: i32) -> Ints {
    _mm512_set1_epi32(x)
}

fn splat_float(x: f32) -> Floats {
    _mm512_set1_ps(x)
}

fn load(from: &[u32; 16]) -> Ints {
    // SAFETY: the array is as long as a vector.
    unsafe { _mm512_loadu_si512(from.as_ptr().cast()) }
}

fn load_halves(from: &[u16; 16]) -> __m256i {
    // SAFETY: the array is as long as the vector.
    unsafe { _mm256_loadu_si256(from.as_ptr().cast()) }
}

fn load_f32(from: &[u32; 16]) -> Floats {
    _mm512_castsi512_ps(load(from))
}

fn load_f16(from: &[u16; 16]) -> Floats {
    _mm512_cvtph_ps(load_halves(from))
}

fn load_bf16(from: &[u16; 16]) -> Floats {
    _mm512_castsi512_ps(left::<16>(_mm512_cvtepu16_epi32(load_halves(from))))
}

fn load_e4m3(from: &[u8; 16]) -> Floats {
    let bytes = load_16_bytes(from);
    let halves = _mm256_set_m128i(e4m3_as_f16(_mm_srli_si128::<8>(bytes)), e4m3_as_f16(bytes));
    mul_floats(_mm512_cvtph_ps(halves), splat_float(256.0))
}

fn load_u8(from: &[u8; 16]) -> Ints {
    _mm512_cvtepu8_epi32(load_16_bytes(from))
}

fn load_i8(from: &[u8; 16]) -> Ints {
    _mm512_cvtepi8_epi32(load_16_bytes(from))
}

fn load_u8_pairs(from: &[u16; 16]) -> Ints {
    _mm512_cvtepu8_epi16(load_halves(from))
}

fn load_i8_pairs(from: &[u16; 16]) -> Ints {
    _mm512_cvtepi8_epi16(load_halves(from))
}

/// Factors of narrow partial sums: each stands in both halves of its lane.
fn load_u8_factors(from: &[u8; 16]) -> Ints {
    let rows = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    let order = or(mul(rows, splat(0x0001_0001)), splat(!0x00ff_00ff));
    _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16_bytes(from)), order)
}

/// Factors of narrow partial sums: each stands in both halves of its lane.
fn load_i8_factors(from: &[u8; 16]) -> Ints {
    _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(load_u8_factors(from)))
}

fn factor_values(factors: Ints) -> Ints {
    _mm512_srai_epi32::<16>(factors)
}

fn unit_factors() -> Ints {
    splat(0x0001_0001)
}

fn left<const BITS: u32>(v: Ints) -> Ints {
    _mm512_slli_epi32::<BITS>(v)
}

fn right<const BITS: u32>(v: Ints) -> Ints {
    _mm512_srli_epi32::<BITS>(v)
}

fn right_by(v: Ints, bits: usize) -> Ints {
    _mm512_srlv_epi32(v, splat(bits as i32))
}

/// Keeps the same bits of every byte.
fn mask(v: Ints, bits: u8) -> Ints {
    _mm512_and_si512(v, _mm512_set1_epi8(bits as i8))
}

fn and(a: Ints, b: Ints) -> Ints {
    _mm512_and_si512(a, b)
}

fn or(a: Ints, b: Ints) -> Ints {
    _mm512_or_si512(a, b)
}

/// The `f16` in the low or the high half of each lane.
fn half_as_f16(v: Ints, index: usize) -> Floats {
    _mm512_cvtph_ps(_mm512_cvtepi32_epi16(right_by(v, 16 * index)))
}

/// One byte of each lane.
fn byte(v: Ints, index: usize) -> Ints {
    _mm512_shuffle_epi8(v, or(_mm512_setr4_epi32(0, 4, 8, 12), splat(index as i32 - 256)))
}

/// Replaces each byte with the entry that it indexes.
fn look_up<const ROWS: usize>(table: &[[u8; 16]; ROWS], codes: Ints) -> Ints {
    let entries = |row: usize| _mm512_broadcast_i32x4(load_16_bytes(&table[row]));
    let mut found = splat(0);
    for row in 0..ROWS {
        // A shuffle gives zero for an index whose top bit is set. Up to eight rows, that hides the codes
        // of earlier rows, and each row corrects the one before. Otherwise it hides all other rows.
        let (entries, indices) = match (ROWS, row) {
            (..=8, 0) => (entries(0), codes),
            (..=8, _) => (_mm512_xor_si512(entries(row - 1), entries(row)), sub_bytes(codes, 16 * row as i32)),
            _ => (entries(row), _mm512_adds_epu8(_mm512_xor_si512(codes, _mm512_set1_epi8((16 * row) as i8)), _mm512_set1_epi8(0x70))),
        };
        found = _mm512_xor_si512(found, _mm512_shuffle_epi8(entries, indices));
    }
    found
}

/// The float whose bits one byte of each lane indexes.
fn pick<const N: usize>(table: &[u32; N], quad: Ints, index: usize) -> Floats {
    let codes = right_by(quad, 8 * index);
    let sixteen = |first: usize| load_f32(&core::array::from_fn(|i| table[(first + i) % N]));
    match N {
        ..=32 => _mm512_permutex2var_ps(sixteen(0), codes, sixteen(16)),
        // SAFETY: the mask keeps every index below `N`.
        _ => unsafe { _mm512_i32gather_ps::<4>(and(codes, splat(N as i32 - 1)), table.as_ptr().cast()) },
    }
}

/// Adds the products of four unsigned and four signed bytes to each lane's partial sum. It is two
/// `i16`: one for the first two bytes, one for the last two.
fn dot(partial: Ints, codes: Ints, x: Ints) -> Ints {
    computed_here(_mm512_add_epi16(partial, _mm512_maddubs_epi16(codes, x)))
}

/// The same value, of which LLVM knows nothing. It would otherwise reorder a chain of additions, and
/// spill the tile.
fn computed_here(mut v: Ints) -> Ints {
    // SAFETY: the assembly is only a comment.
    unsafe { core::arch::asm!("/* {0} */", inout(zmm_reg) v, options(nomem, nostack, preserves_flags)) };
    v
}

/// Adds the products of two pairs of `i16` to each lane.
fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    add(sum, _mm512_madd_epi16(a, b))
}

/// `dot_pairs`, as one of many in a row.
fn chain_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    computed_here(dot_pairs(sum, a, b))
}

/// Bytes 0 and 2 of each lane, as a pair of `i16`.
fn even_bytes(v: Ints) -> Ints {
    _mm512_and_si512(v, splat(0x00ff_00ff))
}

/// Bytes 1 and 3 of each lane, as a pair of `i16`.
fn odd_bytes(v: Ints) -> Ints {
    _mm512_srli_epi16::<8>(v)
}

/// The low half of each lane, twice.
fn in_both_halves(v: Ints) -> Ints {
    or(_mm512_and_si512(v, splat(0xffff)), left::<16>(v))
}

fn mul_pairs(a: Ints, b: Ints) -> Ints {
    _mm512_mullo_epi16(a, b)
}

fn add_pairs(a: Ints, b: Ints) -> Ints {
    _mm512_add_epi16(a, b)
}

fn sub_pairs(a: Ints, b: Ints) -> Ints {
    _mm512_sub_epi16(a, b)
}

/// Subtracts the same from every byte, and wraps.
fn sub_bytes(v: Ints, each: i32) -> Ints {
    _mm512_sub_epi8(v, _mm512_set1_epi8(each as i8))
}

fn add(a: Ints, b: Ints) -> Ints {
    _mm512_add_epi32(a, b)
}

fn mul(a: Ints, b: Ints) -> Ints {
    _mm512_mullo_epi32(a, b)
}

fn float(v: Ints) -> Floats {
    _mm512_cvtepi32_ps(v)
}

fn add_floats(a: Floats, b: Floats) -> Floats {
    _mm512_add_ps(a, b)
}

fn sub_floats(a: Floats, b: Floats) -> Floats {
    _mm512_sub_ps(a, b)
}

fn mul_floats(a: Floats, b: Floats) -> Floats {
    _mm512_mul_ps(a, b)
}

fn fma(a: Floats, b: Floats, c: Floats) -> Floats {
    _mm512_fmadd_ps(a, b, c)
}

fn xor(a: Ints, b: Ints) -> Ints {
    _mm512_xor_si512(a, b)
}

/// The sum of each two bytes, as an `i16`.
fn byte_pairs(v: Ints) -> Ints {
    _mm512_maddubs_epi16(v, _mm512_set1_epi8(1))
}

/// The sum of the four bytes of each lane.
fn byte_sum(v: Ints) -> Ints {
    _mm512_madd_epi16(byte_pairs(v), splat(0x0001_0001))
}

/// The `byte_sum` of each of four words, in one byte each. None is over 255.
fn byte_sums([a, b, c, d]: [Ints; 4]) -> Ints {
    let first = byte_pairs(_mm512_packus_epi16(byte_pairs(a), byte_pairs(b)));
    let last = byte_pairs(_mm512_packus_epi16(byte_pairs(c), byte_pairs(d)));
    // Packing leaves every 16 bytes word by word, and they are wanted lane by lane.
    let order = _mm512_setr4_epi32(0x0c08_0400, 0x0d09_0501, 0x0e0a_0602, 0x0f0b_0703);
    _mm512_shuffle_epi8(_mm512_packus_epi16(first, last), order)
}

/// Each byte as far from `middle` as it is: below it where the top bit of that byte of `signs` is set,
/// and else above.
fn with_signs(codes: Ints, middle: i8, signs: Ints) -> Ints {
    let middles = _mm512_set1_epi8(middle);
    let distances = _mm512_abs_epi8(_mm512_sub_epi8(codes, middles));
    _mm512_mask_sub_epi8(_mm512_add_epi8(middles, distances), _mm512_movepi8_mask(signs), middles, distances)
}
