use core::arch::aarch64::*;

type Ints = int32x4_t;

type Floats = float32x4_t;

fn splat(x: i32) -> Ints {
    vdupq_n_s32(x)
}

fn splat_float(x: f32) -> Floats {
    vdupq_n_f32(x)
}

fn load(from: &[u32; 4]) -> Ints {
    // SAFETY: the array is as long as a vector.
    unsafe { vld1q_s32(from.as_ptr().cast()) }
}

fn load_halves(from: &[u16; 4]) -> uint16x4_t {
    // SAFETY: the array is as long as the vector.
    unsafe { vld1_u16(from.as_ptr()) }
}

/// The four bytes, in the low half of the result.
fn load_4_bytes(from: &[u8; 4]) -> uint8x8_t {
    vreinterpret_u8_u32(vdup_n_u32(u32::from_le_bytes(*from)))
}

fn as_bytes(v: Ints) -> uint8x16_t {
    vreinterpretq_u8_s32(v)
}

/// The bytes of `v` that those of `order` index, and zero where they are too large.
fn shuffle(v: Ints, order: Ints) -> Ints {
    vreinterpretq_s32_u8(vqtbl1q_u8(as_bytes(v), as_bytes(order)))
}

fn load_f32(from: &[u32; 4]) -> Floats {
    vreinterpretq_f32_s32(load(from))
}

fn f16_as_f32(halves: uint16x4_t) -> Floats {
    let floats;
    // SAFETY: this only converts a register.
    unsafe { core::arch::asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

fn load_f16(from: &[u16; 4]) -> Floats {
    f16_as_f32(load_halves(from))
}

fn load_bf16(from: &[u16; 4]) -> Floats {
    vreinterpretq_f32_u32(vshll_n_u16::<16>(load_halves(from)))
}

fn load_e4m3(from: &[u8; 4]) -> Floats {
    // As `f16`, the same bits are a 256th of the value.
    let shifted = vget_low_s16(vshll_n_s8::<7>(vreinterpret_s8_u8(load_4_bytes(from))));
    mul_floats(f16_as_f32(vand_u16(vreinterpret_u16_s16(shifted), vdup_n_u16(!0x4000))), splat_float(256.0))
}

fn load_u8(from: &[u8; 4]) -> Ints {
    vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(load_4_bytes(from)))))
}

fn load_i8(from: &[u8; 4]) -> Ints {
    vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_4_bytes(from)))))
}

fn load_u8_pairs(from: &[u16; 4]) -> Ints {
    vreinterpretq_s32_u16(vmovl_u8(vreinterpret_u8_u16(load_halves(from))))
}

fn load_i8_pairs(from: &[u16; 4]) -> Ints {
    vreinterpretq_s32_s16(vmovl_s8(vreinterpret_s8_u16(load_halves(from))))
}

fn prefetch(at: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe { core::arch::asm!("prfm pldl1keep, [{0}]", in(reg) at, options(readonly, nostack, preserves_flags)) };
}

fn left<const BITS: i32>(v: Ints) -> Ints {
    vshlq_n_s32::<BITS>(v)
}

fn right<const BITS: i32>(v: Ints) -> Ints {
    right_by(v, BITS as usize)
}

fn right_by(v: Ints, bits: usize) -> Ints {
    vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(v), splat(-(bits as i32))))
}

/// Keeps the same bits of every byte.
fn mask(v: Ints, bits: u8) -> Ints {
    and(v, splat(i32::from_le_bytes([bits; 4])))
}

fn and(a: Ints, b: Ints) -> Ints {
    vandq_s32(a, b)
}

fn or(a: Ints, b: Ints) -> Ints {
    vorrq_s32(a, b)
}

/// The `f16` in the low or the high half of each lane.
fn half_as_f16(v: Ints, index: usize) -> Floats {
    f16_as_f32(vreinterpret_u16_s16(if index == 0 { vmovn_s32(v) } else { vshrn_n_s32::<16>(v) }))
}

/// One byte of each lane.
fn byte(v: Ints, index: usize) -> Ints {
    shuffle(v, or(load(&[0, 4, 8, 12]), splat(index as i32 - 256)))
}

/// Replaces each byte with the entry that it indexes.
fn look_up<const ROWS: usize>(table: &[[u8; 16]; ROWS], codes: Ints) -> Ints {
    // SAFETY: a row is as long as a vector.
    let entries = |row: usize| unsafe { vld1q_u8(table[row].as_ptr()) };
    let mut found = vqtbl1q_u8(entries(0), as_bytes(codes));
    for row in 1..ROWS {
        // The codes of other rows are out of range, which keeps what was found.
        found = vqtbx1q_u8(found, entries(row), as_bytes(sub_bytes(codes, 16 * row as i32)));
    }
    vreinterpretq_s32_u8(found)
}

/// The float whose bits one byte of each lane indexes.
fn pick<const N: usize>(table: &[u32; N], quad: Ints, index: usize) -> Floats {
    if N > 16 {
        let codes = byte(quad, index);
        let entry = |code: i32| table[code as usize % N];
        return load_f32(&[entry(vgetq_lane_s32::<0>(codes)), entry(vgetq_lane_s32::<1>(codes)), entry(vgetq_lane_s32::<2>(codes)), entry(vgetq_lane_s32::<3>(codes))]);
    }
    let entries = |at: usize| as_bytes(load(&[table[at % N], table[(at + 1) % N], table[(at + 2) % N], table[(at + 3) % N]]));
    let in_every_byte = or(load(&[0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c]), splat(index as i32 * 0x0101_0101));
    let offsets = or(shuffle(left::<2>(quad), in_every_byte), splat(0x0302_0100));
    vreinterpretq_f32_u8(vqtbl4q_u8(uint8x16x4_t(entries(0), entries(4), entries(8), entries(12)), as_bytes(offsets)))
}

/// The products of signed bytes: those of the first two lanes, and those of the last two.
fn products(codes: Ints, x: Ints) -> [int16x8_t; 2] {
    let (codes, x) = (vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(x));
    [vmull_s8(vget_low_s8(codes), vget_low_s8(x)), vmull_high_s8(codes, x)]
}

fn add_products(sums: [int16x8_t; 2], codes: Ints, x: Ints) -> [int16x8_t; 2] {
    let ([mut low, mut high], [more_low, more_high]) = (sums, products(codes, x));
    (low, high) = (vaddq_s16(low, more_low), vaddq_s16(high, more_high));
    // Stops LLVM from reordering the chain of additions, which spills the tile.
    // SAFETY: the assembly is only a comment.
    unsafe { core::arch::asm!("/* {0:v} {1:v} */", inout(vreg) low, inout(vreg) high, options(pure, nomem, nostack, preserves_flags)) };
    [low, high]
}

/// The sum of each lane's products.
fn total([low, high]: [int16x8_t; 2]) -> Ints {
    vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))
}

/// Adds the products of two pairs of `i16` to each lane. `b` is the same in every lane.
fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    // The low halves, then the high ones. Rows of activations share this.
    let a = vreinterpretq_s16_s32(shuffle(a, load(&[0x0504_0100, 0x0d0c_0908, 0x0706_0302, 0x0f0e_0b0a])));
    let b = vreinterpretq_s16_s32(b);
    vmlal_high_laneq_s16::<1>(vmlal_laneq_s16::<0>(sum, vget_low_s16(a), b), a, b)
}

/// `dot_pairs`, as one of many in a row.
fn chain_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    let mut sum = dot_pairs(sum, a, b);
    // Stops LLVM from reordering the chain of additions, which spills the tile.
    // SAFETY: the assembly is only a comment.
    unsafe { core::arch::asm!("/* {0:v} */", inout(vreg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}

/// Bytes 0 and 2 of each lane, as a pair of `i16`.
fn even_bytes(v: Ints) -> Ints {
    and(v, splat(0x00ff_00ff))
}

/// Bytes 1 and 3 of each lane, as a pair of `i16`.
fn odd_bytes(v: Ints) -> Ints {
    vreinterpretq_s32_u16(vshrq_n_u16::<8>(vreinterpretq_u16_s32(v)))
}

/// The low half of each lane, twice.
fn in_both_halves(v: Ints) -> Ints {
    or(and(v, splat(0xffff)), left::<16>(v))
}

fn sub_pairs(a: Ints, b: Ints) -> Ints {
    vreinterpretq_s32_s16(vsubq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)))
}

/// Subtracts the same from every byte, and wraps.
fn sub_bytes(v: Ints, each: i32) -> Ints {
    vreinterpretq_s32_u8(vsubq_u8(as_bytes(v), vdupq_n_u8(each as u8)))
}

fn add(a: Ints, b: Ints) -> Ints {
    vaddq_s32(a, b)
}

fn mul(a: Ints, b: Ints) -> Ints {
    vmulq_s32(a, b)
}

fn float(v: Ints) -> Floats {
    vcvtq_f32_s32(v)
}

fn add_floats(a: Floats, b: Floats) -> Floats {
    vaddq_f32(a, b)
}

fn sub_floats(a: Floats, b: Floats) -> Floats {
    vsubq_f32(a, b)
}

fn mul_floats(a: Floats, b: Floats) -> Floats {
    vmulq_f32(a, b)
}

fn fma(a: Floats, b: Floats, c: Floats) -> Floats {
    vfmaq_f32(c, a, b)
}

fn xor(a: Ints, b: Ints) -> Ints {
    veorq_s32(a, b)
}

/// The sum of the four bytes of each lane.
fn byte_sum(v: Ints) -> Ints {
    vreinterpretq_s32_u32(vpaddlq_u16(vpaddlq_u8(as_bytes(v))))
}

/// The `byte_sum` of each of four words, in one byte each. None is over 255.
fn byte_sums([a, b, c, d]: [Ints; 4]) -> Ints {
    let sums = vpaddq_u8(vpaddq_u8(as_bytes(a), as_bytes(b)), vpaddq_u8(as_bytes(c), as_bytes(d)));
    // That leaves them word by word, and they are wanted lane by lane.
    shuffle(vreinterpretq_s32_u8(sums), load(&[0x0c08_0400, 0x0d09_0501, 0x0e0a_0602, 0x0f0b_0703]))
}

/// Each byte as far from `middle` as it is: below it where the top bit of that byte of `signs` is set,
/// and else above.
fn with_signs(codes: Ints, middle: i8, signs: Ints) -> Ints {
    let middles = vdupq_n_u8(middle as u8);
    let (distances, is_below) = (vabdq_u8(as_bytes(codes), middles), vcltzq_s8(vreinterpretq_s8_s32(signs)));
    vreinterpretq_s32_u8(vbslq_u8(is_below, vsubq_u8(middles, distances), vaddq_u8(middles, distances)))
}
