//! Scales on the weights, which `wgmma` and both kinds of scaled `mma.sync` tile apply alike.

use std::collections::BTreeMap;

use fastrand::Rng;
use nibblesmith::gpu::Element;
use nibblesmith_check::gpu::cuda::Cuda;
use nibblesmith_check::gpu::{Device, Host};
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::seeds;
use nibblesmith_check::signatures::{random_computed, random_rich_signature, random_signature};
use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::ir::record::RecordLayout;

use crate::formats::FORMATS;
use crate::suite::{Q4_0_NUMERICS, check_numerics, multiply, signature};

const HALVES: [Element; 2] = [Element::F16, Element::Bf16];

/// The kinds of tile that the device has take turns, each in the size that is quickest to emulate.
fn variant(device: &Cuda, input: Element, turn: usize) -> Variant {
    let tiles =
        ["mma_scaled_m16_p2_w4_s2_k2", "mma_scaled_direct_m8_p2_w4_s2", "wgmma_m8_p1_g1_s2_c1_k1"];
    let kinds = if device.target().get_compute_capability() == Some(90) { 3 } else { 2 };
    format!("cuda-{input}_{}", tiles[turn % kinds]).parse().unwrap()
}

#[test]
fn each_way_of_decoding_and_scaling() {
    let Some(mut device) = crate::cuda::open() else { return };
    let format = |name| FORMATS.iter().find(|it| it.name == name).unwrap().numerics;
    let cases = [
        (format("q4_k"), "i8/256"),
        (format("q6_k"), "f32"),
        (format("q8_0"), "i16/32"),
        (format("mxfp4"), "f32"),
        (format("iq2_xs"), "f32"),
        (format("bf16"), "f32"),
        (
            "block=12 bits=2 map=floats:-1,0,0.3,1 scale=f16/12 book=12:1:2:012301230123321032100000",
            "f32",
        ),
        (format("iq3_s"), "f32"),
        ("block=32 bits=3 map=linear:0 zero=0..8/32 scale=given/32 repeats", "f32"),
        ("block=8 bits=2 map=given zero=0..3/4 scale=e4m3/8 gain=given", "f32"),
    ];
    for (seed, (numerics, mode)) in (0..).zip(cases) {
        let variant = variant(&device, HALVES[(seed as usize + 1) % 2], seed as usize + 2);
        check_numerics(&mut device, &signature(numerics, mode), variant, &mut Rng::with_seed(seed));
    }
}

#[test]
#[ignore = "long"]
fn every_built_in_format_and_random_numerics() {
    let Some(mut device) = crate::cuda::open() else { return };
    let distinct: BTreeMap<_, _> = FORMATS.iter().map(|it| (it.numerics, it.name)).collect();
    let built_in = distinct.into_keys().map(|numerics| signature(numerics, "f32"));
    let random = seeds(0..8).flat_map(|seed| {
        let (bits, rng) = (seed as u32 % 8 + 1, &mut Rng::with_seed(seed));
        [random_signature(bits, rng), random_rich_signature(bits, rng)]
    });
    let mut rng = Rng::with_seed(1);
    let signatures = built_in.chain(random).filter(|it| it.mode().name() != "quantized");
    for (index, signature) in signatures.enumerate() {
        for (turn, input) in (index..).zip(HALVES) {
            let variant = variant(&device, input, turn);
            check_numerics(&mut device, &signature, variant, &mut rng);
        }
    }
}

/// Rows of the identity give the weights as the tensor cores had them.
#[test]
fn each_weight_is_rounded_once() {
    let Some(mut device) = crate::cuda::open() else { return };
    let (n, k) = (32, 64);
    for (turn, (numerics, input)) in (0..).zip([
        (Q4_0_NUMERICS, Element::Bf16),
        (Q4_0_NUMERICS, Element::F16),
        ("block=32 bits=4 map=linear:0 scale=f16/32 offset=f16/32", Element::Bf16),
    ]) {
        let (numerics, mut rng) = (signature(numerics, "f32"), Rng::with_seed(4));
        let mut inputs = Inputs::new(&numerics, [k, n, k], Fill::Random, &mut rng);
        inputs.x = (0..k * k).map(|at| f32::from(at / k == at % k)).collect();
        let rounded = Host::new(&inputs.weights.decoded(), input).values();
        let variant = variant(&device, input, turn);
        let y = multiply(&mut device, inputs, variant).values();
        assert_eq!(Vec::from_iter((0..n * k).map(|at| y[at % k * n + at / k])), rounded);
    }
}

/// Scales far beyond `f16`'s exponents, which rise, fall or jump about along a row.
#[test]
fn f16_follows_the_scales_of_each_row() {
    let Some(mut device) = crate::cuda::open() else { return };
    for (turn, offset) in ["", " offset=bf16/32", ""].into_iter().enumerate() {
        let numerics =
            signature(&format!("block=32 bits=4 map=linear:-8 scale=f32/32{offset}"), "f32");
        let mut inputs =
            Inputs::new(&numerics, [3, 18, 1024], Fill::Random, &mut Rng::with_seed(5));
        let (layout, records) = (RecordLayout::new(numerics.numerics()), inputs.weights.records);
        inputs.weights.records = Box::new(move |row, block, lane, words| {
            records(row, block, lane, words);
            let along = [block, 31 - block, block * 11 % 32][row % 3];
            let exponent = 9 * row as i32 - 90 + along as i32 / 2;
            let scale = (1.37 * 2f32.powi(exponent)).to_bits();
            words[layout.scale.float.first][lane] = scale;
            layout.offset.iter().for_each(|offset| words[offset.float.first][lane] = scale >> 16);
        });
        let variant = variant(&device, Element::F16, turn);
        multiply(&mut device, inputs, variant);
    }
}

#[test]
fn computed_codes_and_levels_and_a_table_for_each_row() {
    let Some(mut device) = crate::cuda::open() else { return };
    for seed in seeds(0..7) {
        let (rng, turn) = (&mut Rng::with_seed(seed), seed as usize);
        let variant = variant(&device, HALVES[turn / 2 % 2], turn);
        check_numerics(&mut device, &random_computed(seed, rng), variant, rng);
    }
    for (turn, bits) in [3, 2, 4].into_iter().enumerate() {
        let numerics =
            format!("block=32 bits={bits} map=rows scale=given/32 offset=given/32 repeats");
        let variant = variant(&device, HALVES[turn % 2], turn);
        check_numerics(&mut device, &signature(&numerics, "f32"), variant, &mut Rng::with_seed(0));
    }
}

#[test]
fn the_largest_mma_tiles() {
    let Some(mut device) = crate::cuda::open() else { return };
    for (input, tile, shape) in [
        (Element::F16, "m128_p2_w4_s2_k2", [131, 133, 416]),
        (Element::Bf16, "m64_p4_w4_s2_k1", [67, 261, 416]),
    ] {
        let inputs = Inputs::new(
            &signature(Q4_0_NUMERICS, "i8/32"),
            shape,
            Fill::Random,
            &mut Rng::with_seed(6),
        );
        multiply(&mut device, inputs, format!("cuda-{input}_mma_scaled_{tile}").parse().unwrap());
    }
}
