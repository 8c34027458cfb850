//! The signatures that every instruction set is tested on.

use fastrand::Rng;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Map, Numerics};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use crate::common::inputs::{random_rich_signature, random_signature};

/// The usual numerics, and the edges of every range.
pub fn edges() -> Vec<Signature> {
    let q4_k = "block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32";
    let iq4_nl = "block=32 bits=4 map=integers:-127,-104,-83,-65,-49,-35,-22,-10,1,13,25,38,53,69,89,113 scale=f16/32";
    let cases = [
        ("block=32 bits=4 map=linear:-8 scale=f16/32", "i8/32"),
        ("block=32 bits=8 map=linear:-128 scale=f16/32", "i8/96"),
        ("block=256 bits=6 map=linear:-32 scale=f16/256*-128..127/16", "i8/256"),
        (q4_k, "i8/256"),
        (q4_k, "f32"),
        ("block=256 bits=2 map=linear:0 scale=f16/256*0..15/16 offset=f16/256*0..15/16", "i8/256"),
        ("block=64 bits=4 map=linear:0 zero=0..15/32 scale=f16/64 offset=f16/32*0..15/32", "i8/64"),
        (iq4_nl, "i8/32"),
        (iq4_nl, "f32"),
        ("block=32 bits=5 map=linear:-16 scale=f16/32 offset=f16/32", "i8/32"),
        ("block=64 bits=7 map=linear:0 scale=f32/64*0..255/16", "i8/64"),
        (
            "block=512 bits=8 map=linear:0 zero=-128..127/64 scale=f32/512*0..255/256 offset=bf16/512*-128..127/256",
            "i8/512",
        ),
        ("block=8 bits=2 map=floats:-1,-0,0.3,1 zero=0..3/4 scale=bf16/8 offset=f32/4", "f32"),
        ("block=32 bits=4 map=linear:0 zero=0..16/32 scale=given/32 repeats", "i8/32"),
        ("block=32 bits=4 map=linear:-8 float_zero=given/32 scale=given/32 repeats", "i8/64"),
        ("block=32 bits=4 map=given scale=e4m3/16 gain=given", "f32"),
        ("block=24 bits=8 map=linear:0 scale=f16/24", "i8/24"),
        ("block=32 bits=1 map=integers:-255,0 scale=f16/4", "i8/32"),
        ("block=32 bits=16 map=plain:f16 scale=f32/32", "f32"),
    ];
    cases.map(parse).into()
}

/// Those of the modes that multiply pairs of 16 bits.
pub fn edges_of_pairs() -> Vec<Signature> {
    let cases = [
        ("block=32 bits=8 map=linear:-128 scale=given/32 repeats", "quantized"),
        ("block=64 bits=2 map=integers:-128,127,3,-1 scale=f16/16 gain=0.3", "quantized"),
        ("block=20 bits=5 map=linear:3 scale=f32/20", "quantized"),
        ("block=32 bits=4 map=linear:0 float_zero=given/32 scale=given/32 repeats", "i16/32"),
        ("block=256 bits=8 map=linear:-255 scale=f32/256", "i16/256"),
        ("block=256 bits=8 map=linear:0 zero=-128..127/256 scale=f32/256", "i16/512"),
        (
            "block=64 bits=6 map=linear:-32 scale=f16/64*-128..127/16 offset=f16/64*0..63/32",
            "i16/64",
        ),
    ];
    cases.map(parse).into()
}

/// Levels that are small floats, of every kind.
pub fn small_floats() -> Vec<Signature> {
    let (e4m3, e5m2) = (FloatFormat::E4m3, FloatFormat::F16);
    let finite = |code| if code & 0x7f == 0x7f { f32::NAN } else { e4m3.value(code) };
    let six_bits = |code: u32| 4096.0 * e5m2.value((code & 0x20) << 10 | (code & 0x1f) << 8);
    let kinds: [(u32, &dyn Fn(u32) -> f32); 3] =
        [(8, &finite), (8, &|code| e5m2.value(code << 8)), (6, &six_bits)];
    let signature = |(bits, level): (u32, &dyn Fn(u32) -> f32)| {
        // Short rows, so that most have no NaN.
        let mut numerics: Numerics = "block=8 bits=1 map=given scale=f16/8".parse().unwrap();
        (numerics.code_bits, numerics.map) =
            (bits, Map::Floats((0..1 << bits).map(level).collect()));
        Signature::new(numerics, Mode::F32).unwrap()
    };
    kinds.map(signature).into()
}

/// The seed decides the width and the kind, and `rng` the rest.
pub fn random(seed: u64, rng: &mut Rng) -> Signature {
    let random = if seed % 16 < 6 { random_signature } else { random_rich_signature };
    let signature = random(seed as u32 % 8 + 1, rng);
    let (Mode::I8 { group }, 0) = (signature.mode(), seed % 3) else { return signature };
    Signature::new(signature.numerics().clone(), Mode::I16 { group }).unwrap()
}

fn parse((numerics, mode): (&str, &str)) -> Signature {
    format!("{numerics} activations={mode}").parse().unwrap()
}
