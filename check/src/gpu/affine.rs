//! The harness of affine quantization, and its seeded cases. A GPU must give the CPU's bits.

use anyhow::Result;
use fastrand::Rng;
use nibblesmith::affine::*;
use nibblesmith::gpu::{Backend, Element, Scales, Tensor};
use nibblesmith::{bf16, f16};

use super::{Device, Host, wrong};
use crate::inputs::around_tie;
use crate::within;

/// What an output holds beforehand. Poison would pass for a NaN, or for a saturated code.
const UNWRITTEN: u8 = 0xa5;

const PRECISIONS: [Precision; 4] =
    [Precision::F32, Precision::F16, Precision::Bf16, Precision::F64];

/// Shapes, and their blocks.
const TILINGS: [[&[usize]; 2]; 11] = [
    [&[20_011], &[20_011]],
    [&[33, 515], &[1, 515]],
    [&[5001, 3], &[5001, 1]],
    [&[40, 384], &[1, 32]],
    [&[61, 203], &[1, 16]],
    [&[7, 45, 49], &[7, 1, 49]],
    [&[131, 77], &[32, 1]],
    [&[130, 150], &[64, 64]],
    [&[5, 9, 11, 23], &[2, 4, 3, 5]],
    [&[9001], &[1]],
    [&[], &[]],
];

pub enum Conversion<'a, Q> {
    Quantize(Layout<'a, Q>),
    Dequantize(Layout<'a, Q>),
}

pub enum Layout<'a, Q> {
    /// An `Affine`, and the shape of the tensor.
    Affine(&'a Affine<Q>, &'a [usize]),
    Burn(Burn),
}

impl<Q: Storage> Conversion<'_, Q> {
    /// From the host to the host, into `bytes` bytes of `element`s. Packed codes count as `U8`.
    pub fn run(
        &self,
        device: &mut impl Device,
        x: Host,
        parameters: &[Host],
        (element, bytes): (Element, usize),
    ) -> Result<Vec<u8>> {
        let y = Host::from_bytes(vec![UNWRITTEN; bytes], element, None);
        let y = device.with_copies(&[&[x], parameters].concat(), y, |device, inputs, y| {
            device.convert(self, &inputs[0], &inputs[1..], y)
        });
        Ok(y?.buffer)
    }
}

/// `parameters` is empty, or the scales, or the scales and the zero points.
pub fn scales<B>(parameters: Vec<Tensor<B>>) -> Option<Scales<B>> {
    let mut tensors = parameters.into_iter();
    let scales = Scales::new(tensors.next()?);
    Some(tensors.fold(scales, Scales::with_zero_points))
}

/// The parameters that quantizing to `burn` takes.
pub fn burn_parameters(burn: Burn, (scale, zero): (f32, i8)) -> Vec<Host> {
    let zero = (burn == Burn::Affine).then(|| host(&[zero], Element::I8));
    [host(&[scale], Element::F32)].into_iter().chain(zero).collect()
}

/// Runs the case with this seed. Any 13 in a row have every storage, and Burn's layouts.
pub fn check(device: &mut impl Device, case: usize) -> Result<()> {
    let (rng, tiling) = (&mut Rng::with_seed(case as u64), TILINGS[case % TILINGS.len()]);
    let outcome = match case % 13 {
        0 => check_tiling::<u8>(device, [0, 255], tiling, rng),
        1 => check_tiling::<i8>(device, [-128, 127], tiling, rng),
        2 => check_tiling::<u16>(device, [0, 65535], tiling, rng),
        3 => check_tiling::<i16>(device, [-32768, 32767], tiling, rng),
        4 => check_tiling::<u32>(device, [0, u32::MAX.into()], tiling, rng),
        5 => check_tiling::<i32>(device, [i32::MIN.into(), i32::MAX.into()], tiling, rng),
        6 => check_tiling::<U2x4>(device, [0, 3], tiling, rng),
        7 => check_tiling::<I2x4>(device, [-2, 1], tiling, rng),
        8 => check_tiling::<U4x2>(device, [0, 15], tiling, rng),
        9 => check_tiling::<I4x2>(device, [-8, 7], tiling, rng),
        10 => check_tiling::<E4M3>(device, [-448, 448], tiling, rng),
        11 => check_tiling::<E5M2>(device, [-57344, 57344], tiling, rng),
        _ => [0, 1, 2, 3, 4, 1024, 5003].iter().try_for_each(|len| check_burn(device, *len, rng)),
    };
    outcome.map_err(within(format!("in affine case {case}")))
}

/// `limits` are the least and the greatest code.
fn check_tiling<Q: Storage<Element: Bytes>>(
    device: &mut impl Device,
    limits: [i64; 2],
    tiling: [&[usize]; 2],
    rng: &mut Rng,
) -> Result<()> {
    let case = Case::<Q>::new(limits, tiling, precisions(device), rng)?;
    match rng.choice(precisions(device)) {
        Some(Precision::F64) => case.check::<f64>(device, rng),
        Some(Precision::F16) => case.check::<f16>(device, rng),
        Some(Precision::Bf16) => case.check::<bf16>(device, rng),
        _ => case.check::<f32>(device, rng),
    }
}

fn precisions(device: &impl Device) -> &'static [Precision] {
    &PRECISIONS[..3 + usize::from(device.target().backend() == Backend::Cuda)]
}

struct Case<'a, Q> {
    affine: Affine<Q>,
    limits: [i64; 2],
    shape: &'a [usize],
    block: &'a [usize],
    parameters: Vec<Host>,
}

impl<'a, Q: Storage<Element: Bytes>> Case<'a, Q> {
    fn new(
        limits @ [least, greatest]: [i64; 2],
        [shape, block]: [&'a [usize]; 2],
        precisions: &[Precision],
        rng: &mut Rng,
    ) -> Result<Self> {
        let mut convention = Convention::default();
        convention.scaling = pick(rng, &[Scaling::Divide, Scaling::Reciprocal]);
        convention.zero_point = pick(rng, &[ZeroPoint::AfterRounding, ZeroPoint::BeforeRounding]);
        convention.rounding = pick(rng, &[Rounding::TiesToEven, Rounding::TiesAway]);
        convention.arithmetic = pick(rng, &[precisions, &[Precision::F32; 3]].concat());
        convention.integers_in_fp8 = rng.u8(..3) == 0;
        let granularity = Granularity::Block(block.into());
        let count: usize = granularity.parameter_shape(shape)?.iter().product();
        let low = rng.i64(least..greatest);
        let range =
            if rng.u8(..3) == 0 { low..=rng.i64(low + 1..=greatest) } else { least..=greatest };

        // Scales are mostly ordinary, but reach to the ends of their types.
        let precision = pick(rng, precisions);
        let narrow = [precision, convention.arithmetic].contains(&Precision::F16);
        let tiniest = if convention.scaling == Scaling::Divide { -132 } else { -127 };
        let scales = Vec::from_iter((0..count).map(|_| {
            let rare = if narrow { rng.i32(-23..14) } else { rng.i32(tiniest..126) };
            let exponents = [rare, rng.i32(-12..4), rng.i32(-12..4)];
            let digits = [1.0, 1.0 + rng.f64(), -1.0 - rng.f64()];
            pick(rng, &digits) * 2f64.powi(pick(rng, &exponents))
        }));
        let (scales, scale_bytes) = match precision {
            Precision::F64 => stored::<f64>(&scales),
            Precision::F32 => stored::<f32>(&scales),
            Precision::F16 => stored::<f16>(&scales),
            Precision::Bf16 => stored::<bf16>(&scales),
            other => unreachable!("no case is in {other}"),
        };
        let affine = Affine::new(granularity).convention(convention).range(range);
        let mut affine = affine.allow_negative_scales().with_scales(&scales);
        let mut parameters = vec![Host::from_bytes(scale_bytes, number(precision), None)];

        if rng.u8(..5) > 0 {
            use Element::*;
            let (at, signed) = (rng.usize(..4), rng.bool());
            let (number, size) =
                (if signed { [I8, I16, I32, I64] } else { [U8, U16, U32, U64] }[at], 1 << at);
            let most = i64::MAX >> (63 - (8 * size - usize::from(signed)).min(63));
            let possible = least.max(if signed { !most } else { 0 })..=greatest.min(most);
            let zeros = Vec::from_iter(
                (0..count).map(|_| rng.i64(possible.clone()) >> pick(rng, &[0, 0, 8, 63])),
            );
            let bytes = zeros.iter().flat_map(|zero| zero.to_le_bytes().into_iter().take(size));
            parameters.push(Host::from_bytes(bytes.collect(), number, None));
            affine = affine.with_zero_points(&zeros);
        }
        if count == 1 && rng.bool() {
            parameters.clear();
        }
        Ok(Self { affine, limits, shape, block, parameters })
    }

    fn check<R: Real + Bytes>(&self, device: &mut impl Device, rng: &mut Rng) -> Result<()> {
        let Self { affine, limits: [least, greatest], shape, block, parameters } = self;
        let len: usize = shape.iter().product();
        let packed = (greatest - least).ilog2() + 1;
        let codes = len.div_ceil(if packed < 8 { 8 / packed as usize } else { 1 });

        // Each element's scale, as the value of the code 1.
        let mut scales = vec![0.0; len];
        let units = Affine::<u8>::new(Granularity::Block(block.to_vec())).allow_negative_scales();
        units.with_scales(affine.scales()).dequantize(&vec![1; len], shape, &mut scales)?;
        let x = Vec::from_iter(
            scales.into_iter().map(|scale| R::nearest(value(scale, greatest - least, rng))),
        );
        let mut q = vec![Default::default(); codes];
        affine.quantize(&x, shape, &mut q)?;

        let noise: Vec<Q::Element> =
            Vec::from_iter((0..codes).map(|_| Bytes::from_bits(rng.u64(..))));
        let mut y = x.clone();
        affine.dequantize(&noise, shape, &mut y)?;

        let (real, layout) = (number(R::PRECISION), || Layout::Affine(affine, shape));
        let (x, noise) = (host(&x, real), host(&noise, Element::U8));
        let types = Vec::from_iter(parameters.iter().map(|host| host.form.element));
        compare(device, Conversion::Quantize(layout()), x, parameters, (&q, Element::U8))
            .and_then(|()| {
                compare(device, Conversion::Dequantize(layout()), noise, parameters, (&y, real))
            })
            .map_err(within(format!("for {affine:?}, {real}, {shape:?} and parameters {types:?}")))
    }
}

fn check_burn(device: &mut impl Device, len: usize, rng: &mut Rng) -> Result<()> {
    for burn in [Burn::Affine, Burn::Symmetric] {
        let (scale, zero) = (rng.f32() + 0.01, if burn == Burn::Affine { rng.i8(..) } else { 0 });
        let x = Vec::from_iter((0..len).map(|_| value(scale.into(), 255, rng) as f32));
        let (mut packed, mut y) = (vec![0; burn.packed_len(len)], x.clone());
        burn.quantize(&x, (scale, zero), &mut packed)?;
        burn.dequantize(&packed, &mut y)?;

        let (parameters, layout) =
            (burn_parameters(burn, (scale, zero)), || Layout::<i8>::Burn(burn));
        let (x, q) = (host(&x, Element::F32), host(&packed, Element::U8));
        compare(device, Conversion::Quantize(layout()), x, &parameters, (&packed, Element::U8))
            .and_then(|()| {
                compare(device, Conversion::Dequantize(layout()), q, &[], (&y, Element::F32))
            })
            .map_err(within(format!("for Burn::{burn:?} and {len} elements")))?;
    }
    Ok(())
}

/// Mostly on or beside a tie, at any magnitude that so many codes reach.
fn value(scale: f64, codes: i64, rng: &mut Rng) -> f64 {
    let reach = codes >> rng.u32(..=codes.ilog2()) | 1;
    let tie = rng.i64(-2 * reach..=2 * reach) as f64 / 2.0 * scale;
    around_tie(tie, rng)
}

fn compare<Q: Storage, T: Bytes>(
    device: &mut impl Device,
    conversion: Conversion<Q>,
    x: Host,
    parameters: &[Host],
    (expected, element): (&[T], Element),
) -> Result<()> {
    let results = conversion.run(device, x, parameters, (element, size_of_val(expected)))?;
    let verb =
        if matches!(conversion, Conversion::Quantize(_)) { "quantize" } else { "dequantize" };
    for (at, (got, expected)) in results.chunks(size_of::<T>()).zip(expected).enumerate() {
        let got = T::from_bits(got.iter().rfold(0, |bits, byte| bits << 8 | u64::from(*byte)));
        let (got, expected): (f64, f64) = (got.into(), (*expected).into());
        if got.to_bits() != expected.to_bits() && !(got.is_nan() && expected.is_nan()) {
            return Err(wrong(format!("{verb} gives {got:?} at {at}, and the CPU {expected:?}")));
        }
    }
    Ok(())
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn number(precision: Precision) -> Element {
    match precision {
        Precision::F64 => Element::F64,
        Precision::F32 => Element::F32,
        Precision::F16 => Element::F16,
        Precision::Bf16 => Element::Bf16,
        other => unreachable!("no case is in {other}"),
    }
}

/// The values as `T` holds them, and their bytes.
fn stored<T: Bytes>(values: &[f64]) -> (Vec<f64>, Vec<u8>) {
    let stored = Vec::from_iter(values.iter().copied().map(T::nearest));
    (stored.iter().copied().map(T::into).collect(), bytes(&stored))
}

fn host<T: Bytes>(values: &[T], element: Element) -> Host {
    Host::from_bytes(bytes(values), element, None)
}

fn bytes<T: Bytes>(values: &[T]) -> Vec<u8> {
    values.iter().flat_map(|value| value.bytes()).collect()
}

/// A number as it is stored.
trait Bytes: Copy + Into<f64> {
    fn nearest(value: f64) -> Self;
    /// From the lowest bits.
    fn from_bits(bits: u64) -> Self;
    fn bytes(self) -> impl IntoIterator<Item = u8>;
}

macro_rules! bytes {
    ($($type:ty),*: $nearest:expr) => {$(
        impl Bytes for $type {
            fn nearest(value: f64) -> Self {
                $nearest(value)
            }

            fn from_bits(bits: u64) -> Self {
                Self::from_le_bytes(bits.to_le_bytes().as_chunks().0[0])
            }

            fn bytes(self) -> impl IntoIterator<Item = u8> {
                self.to_le_bytes()
            }
        }
    )*};
}

bytes!(u8, i8, u16, i16, u32, i32, f32, f64: |value| value as Self);
bytes!(f16, bf16: Self::from_f64);
