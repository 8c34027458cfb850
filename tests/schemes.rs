//! Schemes as a user declares them, in a crate that tolerates no warning.
#![forbid(unsafe_code)]
#![deny(warnings)]

use nibblesmith::formats::{self, Iq4Nl, Q4_0, Q4_1, Q4K, Q6K, Q8_0};
use nibblesmith::{Scheme, bf16, f16};
use nibblesmith_dsl::front::block::Scheme as Declaration;
use nibblesmith_dsl::ir::record::RecordLayout;

/// Makes a test of each declaration: it has the given numerics, and decodes as it is written.
macro_rules! lowers {
    ($($test:ident: $numerics:literal $(#[$($attribute:tt)*])* { $($fields:tt)* })*) => {$(
        #[test]
        fn $test() {
            #[derive(Scheme)]
            $(#[$($attribute)*])*
            #[repr(C)]
            struct Block { $($fields)* }

            assert_eq!(Block::NUMERICS, $numerics);
            check::<Block>(stringify!($(#[$($attribute)*])* #[repr(C)] struct Block { $($fields)* }));
        }
    )*};
}

/// Compares the derived decoder with the formulas on random and extreme blocks. The declarations
/// here are chosen so that rearranging them rounds no differently.
fn check<S: Scheme>(source: &str) {
    let declaration = Declaration::parse(&syn::parse_str(source).unwrap()).unwrap();
    let layout = RecordLayout::new(declaration.numerics());
    let mut rng = fastrand::Rng::with_seed(7);
    let (mut compared, mut total) = (0, 0);
    for round in 0..(8192 / S::BLOCK).max(8) {
        let mut block = vec![[0x00, 0x80, 0x7b][round % 3]; S::BLOCK_BYTES + S::HEADER_BYTES];
        if round >= 3 {
            rng.fill(&mut block);
        }
        let (own, header) = block.split_at(S::BLOCK_BYTES);
        let decoded = S::dequantize(&[header, own].concat(), [1, S::BLOCK]).unwrap();
        for (i, (lowered, written)) in decoded.iter().zip(declaration.interpret(&block)).enumerate()
        {
            total += 1;
            // Near the ends of the range of `f32`, the order of the factors does matter.
            if written == 0.0 || (1e-30..1e30).contains(&written.abs()) {
                assert_eq!(*lowered, written, "weight {i} of {block:?}");
                compared += 1;
            }
        }

        let lane = round % 16;
        let (mut clean, mut dirty) = (layout.storage(), vec![[u32::MAX; 16]; layout.words]);
        S::reader().read(own, header, 0, &mut clean);
        S::reader().read(own, header, lane, &mut dirty);
        let mut looked_up = clean.clone();
        layout.look_up_codes(&mut looked_up, 0);
        assert!(looked_up == clean, "the indices stand for other codes");
        for (clean, dirty) in clean.iter().zip(dirty) {
            assert_eq!(dirty, std::array::from_fn(|l| if l == lane { clean[0] } else { u32::MAX }));
        }
    }
    assert!(2 * compared > total, "only {compared} of {total} weights were in range");
}

lowers! {
    three_bits_in_a_stream: "block=32 bits=3 map=integers:-31,-18,-10,-3,3,10,18,31 scale=f16/32"
    #[scheme(block = 32, value = d * LEVELS[q[i]])]
    #[table(LEVELS: [i8; 8] = [-31, -18, -10, -3, 3, 10, 18, 31])]
    #[unpack(q: [u3; 32] = |i| bits(qs, 3 * i))]
    { d: f16, qs: [u8; 12] }

    gray_codes: "block=8 bits=4 map=linear:-8 scale=f16/8"
    #[scheme(block = 8, value = d * q[i])]
    #[unpack(q: [i4; 8] = |i| (qs ^ !qs >> 1) >> 4 * i)]
    { qs: u32, d: f16, unused: u16 }

    a_codebook_of_pairs: "block=8 bits=2 map=integers:-3,1,2,2 scale=f16/8 book=4:2:2:0101120101121212"
    #[scheme(block = 8, value = d * PAIRS[ix[i / 2]][i % 2])]
    #[table(PAIRS: [[i8; 2]; 2] = [[-3, 1], [1, 2]])]
    #[unpack(ix: [u1; 4] = |p| qs >> 3 - p)]
    { d: f16, qs: u16 }

    a_hash_of_two_fields_under_a_table: "block=32 bits=2 map=floats:-1,0.1,0.7,2 scale=f16/16 states=7/4 hash=and,xor,times,plus,s,fffffffd,9e3779b1/3/5/7,right,s,2,1000101 sum=code"
    #[scheme(block = 32, value = d[i / 16] * LEVELS[byte_sum(
        (((page[i / 16] + 2 * low[i / 4]) - 3) * FACTORS[i % 4] ^ (page[i / 16] + 2 * low[i / 4]) >> 2) & 0x01000101
    )])]
    #[table(LEVELS: [f32; 4] = [-1, 0.1, 0.7, 2], FACTORS: [u32; 4] = [0x9e3779b1, 3, 5, 7])]
    #[unpack(low: [u6; 8] = |v| qs[v], page: [u1; 2] = |g| !qs[g] >> 7)]
    { d: [f16; 2], qs: [u8; 8] }

    a_hash_with_signs: "block=32 bits=6 map=linear:-30 scale=f16/32 states=16/16 hash=and,times,s,cbac1fed,f0f0f0f sum=signed:30"
    #[scheme(block = 32, value = (2 * plus[i] - 1) * d * abs(30 - byte_sum(0xcbac1fed * ix[i / 16] & 0x0f0f0f0f)))]
    #[unpack(plus: [u1; 32] = |i| bits(signs, i))]
    { d: f16, ix: [u16; 2], signs: [u8; 4] }

    sub_scales_cut_in_value: "block=64 bits=2 map=linear:0 scale=f16/64*0..15/16 offset=f16/64*0..15/16"
    #[scheme(block = 64, value = -((s[i / 16] >> 4) * dmin) + q[i] * (s[i / 16] & 15) * d)]
    #[unpack(q: [u2; 64] = |i| qs[i / 4] / pow(4, i % 4) % 4)]
    { s: [u8; 4], qs: [u8; 16], d: f16, dmin: f16 }

    power_of_two_moves_to_the_scale: "block=16 bits=4 map=integers:0,1,2,3,4,6,8,12,0,-1,-2,-3,-4,-6,-8,-12 scale=f32/8"
    #[scheme(block = 16, value = q[i] * s[i / 8] * e)]
    #[unpack(q: [e2m1; 16] = |i| bits(qs, 4 * i), s: [e4m3; 2] = |g| ss[g], e: e8m0 = exponent & 31 | 96)]
    { exponent: u8, ss: [u8; 2], qs: [u8; 8] }

    float_levels: "block=8 bits=2 map=floats:-1,-0.3,0.2,0.9 scale=f32/8"
    #[scheme(block = 8, value = LEVELS[q[i]] * d)]
    #[table(LEVELS: [f32; 4] = [-1, -0.3, 0.2, 0.9])]
    #[unpack(q: [u2; 8] = |i| qs[i / 4] >> 2 * (i % 4))]
    { d: f32, qs: [u8; 2], unused: u16 }

    signed_codes_are_linear: "block=16 bits=4 map=linear:-8 scale=bf16/4"
    #[scheme(block = 16, value = -q[i] * d[i / 4])]
    #[unpack(q: [i4; 16] = |i| qs >> 4 * i)]
    { d: [bf16; 4], qs: u64 }

    sign_and_magnitude: "block=8 bits=3 map=integers:1,-1,3,-3,5,-5,7,-7 scale=f16/8"
    #[scheme(block = 8, value = (1 - 2 * sign[i]) * d * (2 * size[i] + 1))]
    #[unpack(sign: [u1; 8] = |i| !signs >> i, size: [u2; 8] = |i| sizes >> 2 * i)]
    { d: f16, sizes: u16, signs: u8, unused: u8 }

    fields_that_add_up_to_a_code: "block=8 bits=5 map=linear:-16 scale=f16/8"
    #[scheme(block = 8, value = d * (16 * high[i] + low[i] - 16))]
    #[unpack(low: [u4; 8] = |i| bits(qs, 4 * i), high: [u1; 8] = |i| bits(qs, 32 + i))]
    { d: f16, qs: [u8; 6] }

    two_dimensional_table: "block=8 bits=3 map=integers:0,1,1,2,0,-1,-1,-2 scale=f16/8"
    #[scheme(block = 8, value = d * ONES[q[i] % 4][q[i] / 4])]
    #[table(SIGN: [i8; 2] = [1, -1], ONES: [[i8; 2]; 4] = |x, s| SIGN[s] * count_ones(x))]
    #[unpack(q: [u3; 8] = |i| bits(qs, 3 * i))]
    { d: f16, qs: [u8; 4] }

    zero_point: "block=32 bits=4 map=linear:-1 zero=0..15/8 scale=f16/16"
    #[scheme(block = 32, value = (q[i] - (z[i / 8] + 1)) * d[i / 16])]
    #[unpack(q: [u4; 32] = |i| bits(qs, 4 * i), z: [u4; 4] = |g| zs >> 4 * g)]
    { d: [f16; 2], zs: u16, qs: [u16; 8] }

    code_subtracted_from_the_zero: "block=8 bits=8 map=linear:0 zero=0..255/4 scale=f16/8"
    #[scheme(block = 8, value = d * (z[i / 4] - qs[i]))]
    { d: f16, z: [u8; 2], qs: [u8; 8] }

    zero_scales_with_the_levels: "block=4 bits=8 map=linear:-128 zero=-16..14:2/4 scale=f16/4 gain=0.5"
    #[scheme(block = 4, value = d * (qs[i] / 2 - z))]
    #[unpack(z: i4 = zs)]
    { d: f16, zs: i16, qs: [i8; 4] }

    zero_that_fits_no_byte_is_an_offset: "block=4 bits=8 map=linear:0 scale=f16/4 offset=f16/4*0..255/4"
    #[scheme(block = 4, value = d * (qs[i] + z[0]))]
    { d: f16, z: [u8; 2], qs: [u8; 4] }

    outer_factor_is_distributed: "block=8 bits=8 map=linear:-128 scale=f16/8*1..31:2/4 gain=0.125 offset=f32/8*0..15/4"
    #[scheme(block = 8, value = d * ((2 * s[i / 4] + 1) * qs[i] - m[i / 4]) / 8)]
    #[unpack(s: [u4; 2] = |g| sm[g], m: [u4; 2] = |g| sm[g] >> 4)]
    { d: f16, sm: [u8; 2], qs: [i8; 8] }

    wide_integers_join_the_float: "block=8 bits=2 map=linear:0 scale=f32/8*-7..9/4"
    #[scheme(block = 8, value = wide * STEPS[s[i / 4]] * q[i])]
    #[table(STEPS: [i8; 4] = [-7, 1, 4, 9])]
    #[unpack(q: [u2; 8] = |i| qs >> 2 * i, s: [u2; 2] = |g| ss >> 2 * g)]
    { wide: i16, ss: u16, qs: u16 }

    small_range_is_the_true_one: "block=4 bits=8 map=linear:-128 scale=f16/4*0..64/4"
    #[scheme(block = 4, value = d * (s * s + 0) * qs[i])]
    #[unpack(s: i4 = ss)]
    { d: f16, ss: u16, qs: [i8; 4] }

    several_offsets: "block=8 bits=8 map=linear:0 scale=f16/8 offset=f32/4"
    #[scheme(block = 8, value = d * qs[i] + (m[i / 4] * 3 + 1.5))]
    { d: f16, m: [f16; 2], qs: [u8; 8] }

    scale_gathered_from_nibbles: "block=4 bits=4 map=linear:0 scale=f16/4"
    #[scheme(block = 4, value = d * q[i])]
    #[unpack(
        d: f16 = w[0] >> 4 | w[1] >> 4 << 4 | w[2] >> 4 << 8 | w[3] >> 4 << 12,
        q: [u4; 4] = |i| w[i],
    )]
    { w: [u8; 4] }

    pieces_by_position: "block=24 bits=8 map=linear:-128 scale=f32/4*1..2/12"
    #[scheme(block = 24, value = (if i < 4 || !(i < 20) { a } else { b }) * (1 + (i >= 12)) * if i < 8 { x[i] } else { y[i - 8] })]
    { a: f16, b: bf16, x: [i8; 8], y: [i8; 16] }

    scale_chosen_by_a_flag: "block=8 bits=8 map=linear:0 scale=f32/4"
    #[scheme(block = 8, value = (if flag[i / 4] == 1 { -d } else { 2 }) * qs[i])]
    #[unpack(flag: [u1; 2] = |g| flags >> g)]
    { d: f16, flags: u16, qs: [u8; 8] }

    block_shorter_than_a_load: "block=4 bits=2 map=linear:-2 scale=bf16/4"
    #[scheme(block = 4, value = q[i] - 2)]
    #[unpack(q: [u2; 4] = |i| qs >> 2 * i)]
    { qs: u8 }

    base_three_digits: "block=20 bits=2 map=linear:-1 scale=f16/20"
    #[scheme(block = 20, value = d * TRIT[qs[i / 5]][i % 5])]
    #[table(TRIT: [[i8; 5]; 256] = |b, t| b / pow(3, t) % 3 - 1)]
    { d: f16, qs: [u8; 4] }

    digits_of_an_unpacked_field_with_signs: "block=12 bits=4 map=floats:0.1,0.4,0.9,1.6,2.5,2.5,2.5,2.5,-0.1,-0.4,-0.9,-1.6,-2.5,-2.5,-2.5,-2.5 scale=f16/12"
    #[scheme(block = 12, value = d * SIZE[three[i % 4]][i / 4] * (1 - 2 * sign[i]))]
    #[table(SIZES: [f32; 5] = [0.1, 0.4, 0.9, 1.6, 2.5], SIZE: [[f32; 3]; 128] = |x, t| SIZES[x / pow(5, t) % 5])]
    #[unpack(three: [u7; 4] = |j| bits(qs, 7 * j), sign: [u1; 12] = |i| bits(qs, 28 + i))]
    { d: f16, qs: [u8; 6] }

    digits_in_a_block_shorter_than_a_load: "block=4 bits=2 map=linear:0 scale=bf16/4"
    #[scheme(block = 4, value = TRIT[qs][i])]
    #[table(TRIT: [[u8; 4]; 256] = |b, t| b / pow(3, t) % 3)]
    { qs: u8 }

    float_zero: "block=8 bits=4 map=linear:-8 float_zero=f16/4 scale=f32/8"
    #[scheme(block = 8, value = d * s * (q[i] - z[i / 4]))]
    #[unpack(q: [i4; 8] = |i| qs >> 4 * i, s: u2 = ss)]
    { d: f16, z: [f16; 2], ss: u16, qs: u32 }

    scale_of_one_byte: "block=8 bits=8 map=linear:0 scale=e4m3/4 gain=48"
    #[scheme(block = 8, value = 3 * pow(2, e[i / 4] + 5) * qs[i])]
    #[unpack(e: [u3; 2] = |g| es >> 3 * g)]
    { es: u8, qs: [u8; 8] }

    included_codebook: "block=8 bits=2 map=integers:-3,-1,1,3 scale=f16/8 book=4:2:2:0123321022221302"
    #[scheme(block = 8, value = d * GRID[ix[i / 4]][i % 4])]
    #[table(GRID: [[i8; 4]; 4] = include("tests/tables/grid.txt"))]
    #[unpack(ix: [u2; 2] = |v| qs >> 2 * v)]
    { d: f16, qs: u16 }

    codebook_with_signs_and_a_zero: "block=8 bits=2 map=integers:2,5,-2,-5 zero=0..3/4 scale=f16/8 book=4:1:1:11001010 book=4:4:1:0000100001001100001010100110111000011001010111010011101101111111"
    #[scheme(block = 8, value = d * (GRID[ix[i / 4]][3 - i % 4] * (1 - 2 * sign[i]) - z[i / 4]))]
    #[table(GRID: [[i8; 4]; 2] = [[2, 2, 5, 5], [2, 5, 2, 5]])]
    #[unpack(ix: [u1; 2] = |v| qs >> v, z: [u2; 2] = |g| qs >> 2 + 2 * g, sign: [u1; 8] = |i| !signs >> i)]
    { d: f16, qs: u8, signs: u8 }

    shift_joins_a_codebooks_code: "block=8 bits=2 map=integers:0,1,4,5 scale=f16/8 gain=0.25 book=8:1:1:0000000011111111 book=4:1:1:01101000"
    #[scheme(block = 8, value = d * (GRID[ix[i / 4]][i % 4] + up / 4))]
    #[table(GRID: [[u8; 4]; 2] = [[0, 1, 1, 0], [1, 0, 0, 0]])]
    #[unpack(ix: [u1; 2] = |v| qs >> v, up: u1 = qs >> 9)]
    { d: f16, qs: u16 }

    header_before_each_row: "block=256 bits=4 map=integers:-127,-104,-83,-65,-49,-35,-22,-10,1,13,25,38,53,69,89,113 zero=-4..0:4/32 scale=f32/256*-127..127:2/32"
    #[scheme(block = 256, value = d * (2 * sc[i / 32] - 127) * (NL[q[i]] + 4 * up[i / 32]))]
    #[row(d: f32)]
    #[table(NL: [i8; 16] = include("iq4_nl"))]
    #[unpack(
        q: [u4; 256] = |i| qs[i / 32 * 16 + i % 16] >> 4 * (i / 16 % 2),
        sc: [u7; 8] = |g| s[g] >> 1,
        up: [u1; 8] = |g| s[g],
    )]
    { s: [u8; 8], qs: [u8; 128] }

    longest_block: "block=4096 bits=3 map=linear:-4 scale=f16/4096*1..63:2/4"
    #[scheme(block = 4096, value = d * (2 * s[i / 4] + 1) * q[i])]
    #[unpack(q: [i3; 4096] = |i| bits(qs, 3 * i), s: [u5; 1024] = |g| bits(ss, 5 * g))]
    { d: f16, ss: [u8; 640], qs: [u8; 1536] }
}

#[test]
fn built_in_formats_keep_their_scales_small() {
    assert_eq!(Q4_0::NUMERICS, "block=32 bits=4 map=linear:-8 scale=f16/32");
    assert_eq!(Q8_0::NUMERICS, "block=32 bits=8 map=linear:-128 scale=f16/32");
    assert_eq!(
        Q4K::NUMERICS,
        "block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32"
    );
    assert_eq!(Q6K::NUMERICS, "block=256 bits=6 map=linear:-32 scale=f16/256*-128..127/16");
    assert_eq!(formats::Q1_0::NUMERICS, "block=128 bits=1 map=integers:-1,1 scale=f16/128");
    assert_eq!(formats::Q5_1::NUMERICS, "block=32 bits=5 map=linear:0 scale=f16/32 offset=f16/32");
    assert_eq!(formats::Q3K::NUMERICS, "block=256 bits=3 map=linear:-4 scale=f16/256*-32..31/16");
    assert_eq!(formats::Tq1_0::NUMERICS, formats::Tq2_0::NUMERICS);
    assert_eq!(
        formats::Mxfp4::NUMERICS,
        "block=32 bits=4 map=integers:0,1,2,3,4,6,8,12,0,-1,-2,-3,-4,-6,-8,-12 scale=bf16/32"
    );
    assert!(formats::Nvfp4::NUMERICS.ends_with("scale=e4m3/16 gain=0.5"));
    assert!(formats::Iq1M::NUMERICS.starts_with(
        "block=256 bits=3 map=integers:-7,1,9,9,-9,-1,7,7 scale=f16/256*1..15:2/16 gain=0.125 book=8:11:2:"
    ));
    assert!(Iq4Nl::NUMERICS.starts_with("block=32 bits=4 map=integers:-127,-104,"));
}

mod user {
    use nibblesmith::Scheme;

    #[derive(Scheme)]
    #[scheme(block = 4, value = d * qs[i])]
    #[repr(C, packed)]
    pub(super) struct Unaligned {
        qs: [u8; 5],
        d: f32,
    }

    #[derive(Scheme)]
    #[scheme(block = 4, value = qs[i])]
    #[repr(C)]
    pub struct Public {
        qs: [i8; 4],
    }

    #[derive(Scheme)]
    #[scheme(block = 4, value = qs[i])]
    #[repr(C)]
    struct NeverUsed {
        qs: [u8; 4],
        spare: u8,
    }
}

fn q4_1(d: f32, m: f32, qs: [u8; 16]) -> Vec<f32> {
    let block = [&f16::from_f32(d).to_le_bytes()[..], &f16::from_f32(m).to_le_bytes(), &qs];
    Q4_1::dequantize(&block.concat(), [1, 32]).unwrap()
}

#[test]
fn codes_start_after_the_whole_header() {
    let twice: Vec<f32> = (0..32).map(|i| (i % 16) as f32).collect();
    assert_eq!(q4_1(1.0, 0.0, std::array::from_fn(|j| 17 * j as u8)), twice);
}

#[test]
fn the_offset_survives_zero_codes_and_a_zero_scale() {
    assert_eq!(q4_1(1.0, 2.0, [0; 16]), [2.0; 32]);
    assert_eq!(q4_1(0.0, -9.0, [0xff; 16]), [-9.0; 32]);
}

#[test]
fn a_zero_block_decodes_to_zeros() {
    assert_eq!(Q4K::dequantize(&[0; 144], [1, 256]).unwrap(), [0.0; 256]);
}

#[test]
fn the_most_negative_code_and_scale_do_not_wrap() {
    let mut block = [0x80; 34];
    block[..2].copy_from_slice(&f16::NEG_ONE.to_le_bytes());
    assert_eq!(Q8_0::dequantize(&block, [1, 32]).unwrap(), [128.0; 32]);
    let block = [&[0; 192][..], &[0x80; 16], &f16::ONE.to_le_bytes()].concat();
    assert_eq!(Q6K::dequantize(&block, [1, 256]).unwrap(), [4096.0; 256]);
}

#[test]
fn bytes_and_fields_may_lie_at_any_address() {
    let block = [&[1, 2, 3, 4, 99][..], &0.5f32.to_le_bytes()].concat();
    for offset in 0..4 {
        let buffer = [&vec![0xff; offset][..], &block, &block].concat();
        let decoded = user::Unaligned::dequantize(&buffer[offset..], [2, 4]).unwrap();
        assert_eq!(decoded, [0.5, 1.0, 1.5, 2.0].repeat(2));
    }
}

#[test]
fn empty_matrices_decode_to_nothing() {
    for shape in [[0, 0], [0, 32], [3, 0], [usize::MAX, 0]] {
        assert_eq!(Q4_0::dequantize(&[], shape), Ok(Vec::new()));
    }
}

#[test]
fn wrong_sizes_are_errors_with_the_numbers() {
    let error = |bytes, shape| Q4_0::dequantize(&vec![0; bytes], shape).unwrap_err().to_string();
    assert_eq!(error(35, [2, 32]), "a 2 x 32 matrix of Q4_0 takes 36 bytes, but 35 were given");
    assert_eq!(error(37, [2, 32]), "a 2 x 32 matrix of Q4_0 takes 36 bytes, but 37 were given");
    assert_eq!(error(18, [2, 16]), "k = 16 is not a multiple of Q4_0's block length 32");
    assert_eq!(error(36, [1, 33]), "k = 33 is not a multiple of Q4_0's block length 32");
    let n = usize::MAX / 32 + 2;
    assert_eq!(error(18, [n, 32]), format!("a {n} x 32 matrix of Q4_0 is too large to address"));
}

#[test]
fn a_header_serves_every_block_of_its_row() {
    #[derive(Scheme)]
    #[scheme(block = 4, value = d * qs[i] + m)]
    #[row(m: i8, d: f16)]
    #[repr(C)]
    struct Headed {
        qs: [u8; 4],
    }

    let bytes = [1, 0x00, 0x40, 0, 1, 2, 3, 4, 5, 6, 7, 0xff, 0x00, 0x3c, 7, 6, 5, 4, 3, 2, 1, 0];
    let expected = [1, 3, 5, 7, 9, 11, 13, 15, 6, 5, 4, 3, 2, 1, 0, -1].map(|weight| weight as f32);
    assert_eq!(Headed::dequantize(&bytes, [2, 8]).unwrap(), expected);
    assert_eq!(Headed::dequantize(&[0; 6], [2, 0]), Ok(Vec::new()));
    let error = Headed::dequantize(&bytes, [4, 4]).unwrap_err().to_string();
    assert_eq!(error, "a 4 x 4 matrix of Headed takes 28 bytes, but 22 were given");
}

#[test]
fn plain_floats_have_rows_of_any_length() {
    for k in [1, 31, 32, 70] {
        let values: Vec<f32> = (0..3 * k).map(|i| i as f32 - 100.0).collect();
        let bytes =
            |encode: fn(f32) -> Vec<u8>| Vec::from_iter(values.iter().copied().flat_map(encode));
        let decoded = [
            formats::F16::dequantize(&bytes(|w| f16::from_f32(w).to_le_bytes().into()), [3, k]),
            formats::Bf16::dequantize(&bytes(|w| bf16::from_f32(w).to_le_bytes().into()), [3, k]),
            formats::F32::dequantize(&bytes(|w| w.to_le_bytes().into()), [3, k]),
        ];
        assert_eq!(decoded.map(Result::unwrap), [&values[..]; 3]);
    }
}

#[test]
fn an_included_file_may_have_any_line_ending_and_names_its_faults() {
    let folder = tempfile::tempdir().unwrap();
    let parse = |text: &[u8]| {
        std::fs::write(folder.path().join("t.txt"), text).unwrap();
        let source = r#"#[scheme(block = 4, value = T[qs[i] & 3])] #[table(T: [i8; 4] = include("t.txt"))]
            #[repr(C)] struct S { qs: [u8; 4] }"#;
        let parsed = Declaration::parse_in(&syn::parse_str(source).unwrap(), Some(folder.path()));
        parsed.map_err(|error| error.to_string())
    };
    for text in ["1 -2 +3 4", "\u{feff}# é\r\n1,\t-2 # 9\r\n[3, 4],\r\n", "# old\r1 -2\r3\u{a0}4"]
    {
        let scheme = parse(text.as_bytes()).unwrap();
        assert_eq!(scheme.interpret(&[0, 1, 2, 3]), [1.0, -2.0, 3.0, 4.0]);
        assert_eq!(scheme.files(), [folder.path().join("t.txt")]);
    }
    for (text, message) in [
        (&b""[..], "`t.txt` has 0 numbers, but the type says 4"),
        (b"1 2\r\n3 128", "`t.txt` has \"128\" in line 2, which is no decimal `i8`"),
        (b"1 2 3 0.5", "`t.txt` has \"0.5\" in line 1, which is no decimal `i8`"),
        (b"\xff\xfe1\0", "`t.txt` is not UTF-8 text"),
    ] {
        assert_eq!(parse(text).err().unwrap(), message);
    }
}

macro_rules! collect {
    ($rest:literal $name:literal $numerics:literal) => {
        ($name, $numerics, $rest)
    };
}

#[test]
fn the_callback_follows_the_struct_through_paths_and_renames() {
    use nibblesmith::formats::Q6K as Renamed;
    assert_eq!(Renamed! { [collect] 1 }, ("Q6K", Renamed::NUMERICS, 1));
    assert_eq!(crate::user::Public! { [collect] 2 }, ("Public", user::Public::NUMERICS, 2));
    assert_eq!(user::Unaligned! { [collect] 3 }, ("Unaligned", user::Unaligned::NUMERICS, 3));
}

#[test]
fn public_schemes_may_share_a_name_and_lie_in_a_function() {
    macro_rules! block_of {
        ($length:expr, $ty:ty) => {{
            #[derive(Scheme)]
            #[scheme(block = $length, value = qs[i])]
            #[repr(C)]
            pub struct Twin {
                qs: [$ty; $length],
            }
            Twin! { [collect] 0 }.1
        }};
    }
    assert_eq!(block_of!(4, u8), "block=4 bits=8 map=linear:0 scale=bf16/4");
    assert_eq!(block_of!(4 + 4, i8), "block=8 bits=8 map=linear:-128 scale=bf16/8");
}

/// Whatever the front end accepts must be safe to evaluate, and it must never panic itself.
#[test]
fn arbitrary_formulas_are_accepted_or_refused_without_a_panic() {
    fn formula(rng: &mut fastrand::Rng, leaves: &[&str], depth: u32) -> String {
        const OPERATORS: &str = "* * * * + + - - / % << >> & | ^ == < &&";
        let shape = if depth == 0 { 0 } else { rng.u32(..16) };
        let operator = rng.choice(OPERATORS.split(' ').collect::<Vec<_>>()).unwrap();
        let leaf = rng.choice(leaves).unwrap().to_string();
        let mut part = || formula(rng, leaves, depth - 1);
        match shape {
            ..4 => leaf,
            4 => format!("-{}", part()),
            5 => format!("T[{}]", part()),
            6 => format!("pow({}, {})", part(), part()),
            7 => format!("(if ({}) {{ {} }} else {{ {} }})", part(), part(), part()),
            _ => format!("({} {operator} {})", part(), part()),
        }
    }
    let numbers = ["0", "1", "2", "63", "i", "170141183460469231731687303715884105727"];
    let values = [&numbers[..], &["d", "0.5", "w", "s[i / 4]", "q[i]", "q[i]", "q[i]"]].concat();
    let stored = [&numbers[..], &["qs[i]", "qs[i]", "bits(qs, 8 * i)"]].concat();
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..4000 {
        let (value, unpack) = match round % 2 {
            0 => (formula(&mut rng, &values, 3), "qs[i]".to_owned()),
            _ => ("q[i]".to_owned(), formula(&mut rng, &stored, 3)),
        };
        let source = format!(
            "#[scheme(block = 8, value = {value})] #[unpack(q: [i3; 8] = |i| {unpack})]
             #[table(T: [i8; 4] = [1, -2, 3, 0])]
             #[repr(C)] struct S {{ w: u32, d: f16, s: [i8; 2], qs: [i8; 8] }}"
        );
        if let Ok(scheme) = Declaration::parse(&syn::parse_str(&source).unwrap()) {
            let block: [u8; 16] = std::array::from_fn(|_| rng.u8(..));
            assert_eq!(scheme.interpret(&block).len(), 8, "{source}");
            accepted += 1;
        }
    }
    assert!(accepted > 200, "only {accepted} declarations were valid");
}

#[test]
fn oversized_formulas_are_refused() {
    let nested = format!("{}qs[i]{}", "(".repeat(100), ")".repeat(100));
    for value in [nested, "1 + ".repeat(10_000) + "qs[i]", "-".repeat(10_000) + "qs[i]"] {
        let source =
            format!("#[scheme(block = 4, value = {value})] #[repr(C)] struct S {{ qs: [u8; 4] }}");
        let error = Declaration::parse(&syn::parse_str(&source).unwrap()).err().unwrap();
        assert!(error.to_string().contains("more than 512 tokens"), "{error}");
    }
}

/// Checks the error for a struct with these attributes.
#[track_caller]
fn assert_refused(attributes: &str, advice: &str) {
    let source = format!("{attributes} #[repr(C)] struct S {{ d: f16, s: u16, qs: [u8; 16] }}");
    let error = Declaration::parse(&syn::parse_str(&source).unwrap()).err().expect(attributes);
    assert!(error.to_string().contains(advice), "{attributes}: {error}");
}

const FIELDS: &str = "#[unpack(q: [u4; 32] = |i| bits(qs, 4 * i), sc: [u4; 4] = |j| s >> 4 * j)]";

#[test]
fn a_wrong_block_or_group_length_does_not_drop_values_silently() {
    for (settings, message) in [
        ("block = 16, value = d * q[i]", "16 of the 32 values of `q`, and never `q[16]`"),
        ("block = 32, value = d * sc[i / 16] * q[i]", "2 of the 4 values of `sc`"),
        ("block = 32, value = d * (q[i] - sc[0])", "1 of the 4 values of `sc`"),
    ] {
        assert_refused(&format!("#[scheme({settings})] {FIELDS}"), message);
    }
}

#[test]
fn habits_from_c_and_rust_get_advice() {
    for (value, advice) in [
        ("d * (qs[i / 2] >> 4 * (i % 2) & 15)", "move the shift and mask into `#[unpack"),
        ("if q[i] > 7 { -d } else { d }", "cannot share an `if` with a code; move it out"),
        ("d.to_f32() * q[i]", "remove the `.to_f32()`"),
        ("self.d * q[i]", "remove the `self.`"),
        ("|i| d * q[i]", "remove the `|...|`"),
        (r#""d * q[i]""#, "remove the quotes"),
    ] {
        assert_refused(&format!("#[scheme(block = 32, value = {value})] {FIELDS}"), advice);
    }
    assert_refused(
        "#[scheme(block = 32, value = d * (qs[i % 16] >> 4 * (i / 16) & 15))]",
        "move the shift and mask into `#[unpack",
    );
}

#[test]
fn a_family_that_no_scheme_can_be_is_named() {
    let tables = "#[table(SIGNS: [i8; 32] = |i| 1 - 2 * (i % 3 % 2))]
        #[table(A: [[f32; 8]; 256] = |r, c| 0.3 * r + c, B: [[f32; 8]; 256] = |r, c| 0.7 * c * r)]";
    for (value, advice) in [
        ("d * SIGNS[i] * q[i]", "pack them with a `Transform`"),
        ("d * (q[i / 2 * 2] + SIGNS[i] * q[i / 2 * 2 + 1])", "mixes the codes of several weights"),
        ("d * (A[qs[i / 8]][i % 8] + B[qs[4 + i / 8]][i % 8])", "additive codebooks, as in AQLM"),
        ("if i == s { 100 * d } else { d * q[i] }", "sparse outliers, as in SpQR, and 2:4"),
    ] {
        assert_refused(
            &format!("#[scheme(block = 32, value = {value})] {FIELDS} {tables}"),
            advice,
        );
    }
    let fields = "struct S<'a> { #[shape(N, K)] q: &'a [u8], #[shape(K)] u: &'a [f32], \
                  #[shape(2, 256, 8)] books: &'a [f32], #[shape(N)] at: &'a [u16] }";
    for (value, advice) in [
        ("u[k] * q[n][k]", "pack them with a `Transform`"),
        ("q[n][k] * u[k]", "pack them with a `Transform`"),
        ("q[n][k / 2 * 2] - q[n][k / 2 * 2 + 1]", "pack them with a `Transform`"),
        ("books[0][q[n][k / 8]][k % 8] + books[1][q[n][k / 8 + 1]][k % 8]", "additive codebooks"),
        ("books[0][q[n][k / 8]][k % 8]", "as in AQLM and VPTQ"),
        ("if at[n] == k { 100 } else { q[n][k] }", "sparse outliers"),
    ] {
        let input = syn::parse_str(&format!("#[scheme(value = {value})] {fields}")).unwrap();
        let error = nibblesmith_dsl::front::tensor::parse_tensors(&input).expect_err(value);
        assert!(error.to_string().contains(advice), "{value}: {error}");
    }
}

#[test]
fn digits_are_read_once_and_in_every_combination() {
    let tables = "#[table(T: [[i8; 2]; 256] = |b, t| b / pow(3, t) % 3)]
        #[table(SAME: [[i8; 2]; 256] = |b, t| b % 3, SHORT: [[i8; 2]; 9] = |b, t| b / pow(3, t) % 3)]";
    for (level, message) in [
        ("SAME[qs[i / 2]][i % 2]", "the index of a pair has at most 6 bits, not 8"),
        ("SHORT[qs[i / 2]][i % 2]", "`SHORT` needs a row for each of its values"),
        ("T[s][i % 2]", "`u1` to `u12`"),
        ("T[qs[i / 4]][i % 2]", "digit 0 of `qs[0]` is read twice, by weights 0 and 2"),
        ("T[qs[i / 2]][i % 3]", "at i = 2, index 2 is out of range"),
        ("T[qs[i / 2]][i % 2] * qs[0]", "bit 0 of `qs[0]` is read twice"),
        ("T[qs[i / 2]][i % 2] * T[qs[8 + i / 2]][i % 2]", "weight 0 reads two digits"),
        ("if i < 8 { T[qs[i / 2]][i % 2] } else { qs[i] }", "weight 8 reads no digit"),
    ] {
        assert_refused(&format!("#[scheme(block = 16, value = d * {level})] {tables}"), message);
    }
}

#[test]
fn a_hash_reads_one_index_and_a_trellis_is_told_so_by_name() {
    let masked = |index: &str| format!("byte_sum({index} * 77777777 & 0x3f3f3f3f)");
    let (hash, signs) = (masked("ix[i / 8]"), ", sign: [u1; 32] = |i| bits(qs, 64 + i)");
    for (level, more, message) in [
        ("w[i]".into(), ", w: [u16; 32] = |i| bits(qs, 64 + i)", "as the states of a trellis do"),
        (
            "w[i]".into(),
            ", w: [u16; 32] = |i| window(qs, 2 * i)",
            "A trellis is declared as a tensor",
        ),
        (
            masked("w[i]"),
            ", w: [u2; 32] = |i| bits(qs, 64 + 2 * i)",
            "A trellis is declared as a tensor",
        ),
        ("byte_sum(ix[i / 8] * 77777777)".into(), "", "mask the bytes"),
        (masked("ix[i / 8] % 3"), "", "a hash is made of"),
        (masked("(ix[i / 8] * 99999 >> 3)"), "", "mask this with `& 0xffffffff`"),
        (masked("(ix[i / 8] + s)"), "", "several side by side"),
        (masked("(ix[i / 8] + i)"), "", "the same for every index"),
        (masked("ix[i / 8 % 2]"), "", "never `ix[2]`"),
        (format!("({hash} + {})", masked("s")), "", "a second hash"),
        (format!("({hash} - 126) * (1 - 2 * sign[i])"), signs, "is then the magnitude"),
    ] {
        let fields = format!("#[unpack(ix: [u16; 4] = |v| bits(qs, 16 * v){more})]");
        assert_refused(&format!("#[scheme(block = 32, value = d * {level})] {fields}"), message);
    }

    let tensors = "struct T<'a> { b: usize, #[shape(N, K / 32, 2)] r: &'a [u32], #[shape(512)] t: &'a [f32] }";
    for (value, state, message) in [
        ("byte_sum(s * 3)", "bits(r[n][k / 32], k % 32)", "if it is the state of a trellis"),
        ("t[s * (s + 1) >> 6 & 511]", "window(r[n][k / 32], 2 * k)", "QTIP's hybrid code"),
        ("byte_sum(s * 3)", "window(r[n][k / 32], 3 * k / 2)", "half widths"),
        ("byte_sum(s * 3)", "window(r[n][k / 32], k)", "a window of its own"),
        ("byte_sum(s * 3)", "window(r[n][k / 32], b * k)", "`#[one_of]`"),
        ("byte_sum(s * 3)", "window(r[n][0], 2 * k)", "at most 16 rows of 256"),
        ("byte_sum(s * 3)", "window(r[n][k / 32], 2 * k) >> 1", "one `window`"),
        ("half_sum(s * 3)", "window(r[n][k / 32], 2 * k)", "infinite or NaN"),
    ] {
        let text = format!("#[scheme(value = {value})] #[unpack(s: u16 = {state})] {tensors}");
        let error = nibblesmith_dsl::front::tensor::parse_tensors(&syn::parse_str(&text).unwrap());
        let error = error.expect_err(&text).to_string();
        assert!(error.contains(message), "{text}: {error}");
    }
}

#[test]
fn an_exclusive_or_is_for_codes_and_of_their_own_bits() {
    let codes = "q: [u4; 32] = |i| bits(qs, 4 * i)";
    for (fields, message) in [
        (
            format!("{codes}, z: u4 = s ^ s >> 4"),
            "`z` has an exclusive or of stored bits, which only",
        ),
        (
            format!("z: u4 = s, {codes} ^ if i == 0 {{ s }} else {{ 0 }}"),
            "bit 0 of `s` is read twice, by `z`",
        ),
        (format!("z: u4 = s, {codes} ^ bits(qs, 124 - 4 * i)"), "that lie within 32 of each other"),
    ] {
        let scheme = "#[scheme(block = 32, value = d * (q[i] - z))]";
        assert_refused(&format!("{scheme} #[unpack({fields})]"), message);
    }
}

#[test]
fn a_derived_field_is_only_written_and_holds_every_result() {
    for (derived, message) in [
        ("t = 1", "`t` is not a field of the struct"),
        ("s = 1, s = 2", "`s` is derived twice"),
        ("d = 1", "`value` reads `d`"),
        ("qs = |j| j", "`value` reads `qs`"),
        ("s = s + 1", "this is derived too"),
        ("s = d", "this is a float"),
        ("s = 200 * sum(q, 0, 32)", "ranges from 0 to 96000, beyond `u16`"),
        ("s = sum(q, 1, 32)", "index 32 is out of range"),
        ("s = sum(q, q[0], 2)", "cannot depend on a field"),
        ("s = sum(q, 0, 0)", "use 1 to 256"),
        ("s = sum(d, 0, 1)", "which `d` is not"),
        ("s = sum(q)", "write `sum(array, first, count)`"),
    ] {
        let scheme = "#[scheme(block = 32, value = d * q[i])]";
        assert_refused(&format!("{scheme} {FIELDS} #[derived({derived})]"), message);
    }
    assert_refused("#[scheme(block = 16, value = sum(qs, 0, 4))]", "belongs in a `#[derived]`");
}
