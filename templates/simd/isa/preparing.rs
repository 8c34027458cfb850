/// A word whose low bits are `x / divisor`, rounded to an integer within `peak`.
fn code_of(x: f32, divisor: f32, peak: f32) -> u32 {
    // Adding 1.5 * 2^23 rounds ties to even, and leaves the integer in the low bits.
    ((x / divisor).clamp(-peak, peak) + 12_582_912.0).to_bits()
}

/// The `code_of` each value, up to 127.
fn byte_codes<const N: usize>(x: &[f32; N], divisor: f32, codes: &mut [u8; N]) {
    for i in 0..N {
        codes[i] = code_of(x[i], divisor, 127.0) as u8;
    }
}

/// The sums of the first two and of the last two codes of every quad.
fn half_sums(codes: &[u8]) -> [i32; 2] {
    // With 128 added to each code, both sums can grow side by side in one word.
    let mut sums = 0;
    for quad in codes.as_chunks().0 {
        let quad = u32::from_le_bytes(*quad) ^ 0x8080_8080;
        sums += (quad & 0x00ff_00ff) + (quad >> 8 & 0x00ff_00ff);
    }
    let added = 64 * codes.len() as i32;
    [(sums & 0xffff) as i32 - added, (sums >> 16) as i32 - added]
}
