//! Signatures to check kernels on: chosen edge cases, and random ones.

use fastrand::Rng;
use nibblesmith_dsl::ir::formula::Op;
use nibblesmith_dsl::ir::numerics::{
    Codebook, Computed, Decoding, Factor, Float, FloatFormat, Gain, Hash, Map, Numerics, Small,
    States, Sum, Trellis,
};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use crate::weights::GIVEN_FORMATS;

/// The usual numerics, and the edges of every range.
pub fn edges() -> Vec<Signature> {
    let q4_k = "block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32";
    let levels = "bits=4 map=integers:-127,-104,-83,-65,-49,-35,-22,-10,1,13,25,38,53,69,89,113";
    let iq4_nl = &*format!("block=32 {levels} scale=f16/32");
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
        (
            "block=128 bits=2 map=integers:-31,-13,1,17 zero=-5..0:5/16 scale=f16/128*-8..7/16",
            "i8/128",
        ),
        (&format!("block=128 {levels} zero=-4..0:4/16 scale=f16/128*-128..127/16"), "i8/64"),
        // The widest products that an expander folds into bytes, and into pairs of `i16`.
        ("block=64 bits=4 map=linear:-5 zero=-1..1/16 scale=f16/64*-3..15/16", "i8/64"),
        ("block=48 bits=8 map=linear:-128 scale=f16/48*0..255/12", "i8/48"),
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

/// The edges of the modes that multiply pairs of 16 bits.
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

/// Stored codes of this width, with any scales, offsets and zero points, in `i8` or `f32` mode.
pub fn random_signature(code_bits: u32, rng: &mut Rng) -> Signature {
    let block = rng.choice([4, 16, 24, 32, 32, 40, 64, 96, 128, 192, 256, 256, 512]).unwrap();
    let groups: Vec<usize> = (block / 32..=block)
        .filter(|group: &usize| group.is_multiple_of(4) && block.is_multiple_of(*group))
        .collect();
    let group = |rng: &mut Rng| if rng.bool() { block } else { *rng.choice(&groups).unwrap() };
    let small = |rng: &mut Rng| {
        let (min, max) = rng.choice([(0, 15), (0, 255), (-128, 127), (-32, 31), (1, 31)]).unwrap();
        rng.bool().then_some(Small { group: *rng.choice(&groups).unwrap(), min, max, step: 1 })
    };
    let factor = |rng: &mut Rng| {
        let format = rng.choice(GIVEN_FORMATS).unwrap();
        Factor { float: Float { group: group(rng), format }, small: small(rng) }
    };
    let codes = 1 << code_bits;
    let (width, lowest) = (rng.choice([7, 40, 129, 255]).unwrap(), rng.i32(-255..=256 - codes));
    let map = match rng.u8(..8) {
        0..3 => Map::Linear(rng.choice([0, -codes / 2]).unwrap()),
        3 => Map::Linear(lowest),
        4..7 => Map::Integers(
            (0..codes).map(|_| rng.i32(0..=width) + lowest.clamp(-width, 0)).collect(),
        ),
        _ => Map::Floats((0..codes).map(|_| rng.f32() - 0.5).collect()),
    };
    let (zero, offset) = (small(rng).filter(|_| rng.bool()), rng.bool().then(|| factor(rng)));
    let numerics = Numerics { zero, offset, ..Numerics::new(block, code_bits, map, factor(rng)) };
    let group = if rng.u8(..4) == 0 { 2 * block } else { group(rng) };
    let integer = rng.u8(..4) > 0 && numerics.integer_levels().is_some();
    Signature::new(numerics, if integer { Mode::I8 { group } } else { Mode::F32 }).unwrap()
}

/// A [`random_signature`] with some of what it never has: codebooks or repeats, steps, a gain, a
/// float zero, byte scales and given levels.
pub fn random_rich_signature(code_bits: u32, rng: &mut Rng) -> Signature {
    let plain = random_signature(code_bits, rng);
    let (mut numerics, block) = (plain.numerics().clone(), plain.numerics().block);
    numerics.gain = rng.choice([Gain::One, Gain::Fixed(0.3), Gain::Given]).unwrap();
    if plain.mode() == Mode::F32 && rng.bool() {
        numerics.map = Map::Given;
    }
    if rng.u8(..3) == 0 {
        (numerics.zero, numerics.scale.small) = (None, None);
        numerics.float_zero = Some(Float { format: FloatFormat::F16, ..numerics.scale.float });
    }
    numerics.repeats = rng.u8(..3) == 0;
    let Numerics { zero, float_zero, scale, offset, repeats, .. } = &mut numerics;
    let (mut floats, mut smalls): (Vec<_>, Vec<_>) =
        (float_zero.iter_mut().collect(), zero.iter_mut().collect());
    for Factor { float, small } in [scale].into_iter().chain(offset) {
        floats.push(float);
        smalls.extend(small);
    }
    for float in floats {
        let given = if *repeats { FloatFormat::Given } else { float.format };
        float.format = rng.choice([float.format, FloatFormat::E4m3, given, given]).unwrap();
        float.group = if *repeats { block } else { float.group };
    }
    for small in smalls {
        let steps = [(small.min, small.max, 1), (1, 31, 2), (7, 250, 27), (-9, 9, 3)];
        (small.min, small.max, small.step) = rng.choice(steps).unwrap();
        small.group = if *repeats { block } else { small.group };
    }
    if !numerics.repeats && rng.u8(..4) > 0 {
        numerics.decoding = Decoding::Codebooks(random_codebooks(&numerics, rng));
    }
    Signature::new(numerics, plain.mode()).unwrap()
}

fn random_codebooks(numerics: &Numerics, rng: &mut Rng) -> Vec<Codebook> {
    let dimensions = [4, 4, 8, 8, 12, 16, 32].into_iter();
    let dimensions: Vec<usize> =
        dimensions.filter(|len| numerics.block.is_multiple_of(*len)).collect();
    let (mut codebooks, mut left) = (Vec::new(), numerics.code_bits);
    while left > 0 {
        let (width, dimension) = (rng.u32(1..=left), *rng.choice(&dimensions).unwrap());
        let index_bits = rng.choice([1, 1, 2, 3, 7, 8, 9, 10, 12]).unwrap();
        let mut entries: Vec<u8> =
            (0..dimension << index_bits).map(|_| rng.u32(..1 << width) as u8).collect();
        if rng.u8(..3) == 0 {
            entries.chunks_mut(dimension).for_each(|row| row.fill(row[0]));
        }
        codebooks.push(Codebook { dimension, index_bits, width, entries });
        left -= width;
    }
    codebooks
}

/// A [`random_rich_signature`] whose codes or levels are computed. The seed decides from what and how,
/// in a cycle of seven, and `rng` the rest.
pub fn random_computed(seed: u64, rng: &mut Rng) -> Signature {
    let sums = [Sum::Code, Sum::Halves, Sum::Bytes(rng.i32(-600..0)), Sum::SignedCode(126)];
    let (has_indices, sum) = ((seed % 7).is_multiple_of(2), sums[seed as usize % 7 / 2]);
    let has_codes = matches!(sum, Sum::Code | Sum::SignedCode(_));
    let rich = loop {
        let rich = random_rich_signature(8, rng);
        let Numerics { block, map, .. } = rich.numerics();
        if [32, 64, 128, 256].contains(block) && *map != Map::Given {
            break rich;
        }
    };
    let mut numerics = rich.numerics().clone();
    let (state_bits, states, period) = if has_indices {
        let weights = rng.choice([4, 8, 16]).unwrap();
        (rng.choice([7, 13, 16]).unwrap(), States::Indices(weights), weights)
    } else {
        let trellis = random_trellis(numerics.block, rng);
        (rng.choice([9, 12, 16, 20]).unwrap(), States::Trellis(trellis), 1)
    };
    let constant = |value| Hash::Constant(vec![value]);
    let mut hash = Hash::State.then(Op::Add, constant(rng.u32(..)));
    hash = hash.then(Op::Multiply, Hash::Constant((0..period).map(|_| rng.u32(..)).collect()));
    if rng.bool() {
        let shift = rng.choice([Op::ShiftLeft, Op::ShiftRight]).unwrap();
        let op = rng.choice([Op::Xor, Op::Or, Op::Add, Op::Multiply]).unwrap();
        hash = hash.clone().then(op, hash.then(shift, constant(rng.u32(1..32))));
    }
    hash = match sum {
        Sum::Halves => {
            hash.then(Op::And, constant(0x8fff_8fff)).then(Op::Xor, constant(0x3b60_3b60))
        }
        Sum::Bytes(_) => hash,
        _ => hash.then(Op::And, constant(0x3f3f_3f3f)),
    };
    numerics.decoding = Decoding::Computed(Computed { state_bits, states, hash, sum });
    if !has_codes {
        (numerics.code_bits, numerics.map) = (32, Map::Computed);
    }
    Signature::new(numerics, if has_codes { rich.mode() } else { Mode::F32 }).unwrap()
}

/// The bits of a row and of a column take their places in the ring in any order, and either direction.
fn random_trellis(block: usize, rng: &mut Rng) -> Trellis {
    let (row_bits, width) = (rng.choice([0, 1, 3, 4, 4]).unwrap(), rng.i32(1..=8));
    let column_bits = rng.usize((5 - row_bits).max(2)..=block.ilog2().min(6) as usize);
    let stride = |bit| if rng.bool() { width << bit } else { -width << bit };
    let mut column_strides = Vec::from_iter((0..row_bits + column_bits).map(stride));
    rng.shuffle(&mut column_strides);
    let (row_strides, ring_bits) =
        (column_strides.split_off(column_bits), (width as usize) << (row_bits + column_bits));
    Trellis { ring_bits, first: rng.usize(..ring_bits), column_strides, row_strides }
}
