/// `WIDTH` bits of every byte, moved from bit `FROM` to bit `TO`. The other bits are zero.
fn cut<const FROM: usize, const WIDTH: usize, const TO: usize>(v: Ints) -> Ints {
    // Each byte of the matrix, from the last, selects the bit that one bit of the result takes.
    let matrix = const { (0x0102_0408_1020_4080_u64 >> (64 - 8 * WIDTH) << (64 - 8 * WIDTH)) << FROM >> (8 * TO) };
    _mm512_gf2p8affine_epi64_epi8::<0>(v, _mm512_set1_epi64(matrix as i64))
}
