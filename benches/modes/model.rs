//! Each mode's error and speed on the layers that `layers.py` writes.

use std::ffi::OsStr;
use std::process::Command;

use nibblesmith::affine::{Affine, Granularity, Method, U4x2};
use nibblesmith::formats::{Grouped, Int8};
use nibblesmith::{Context, Kernel, Packed};
use safetensors::SafeTensors;

use crate::{Int8F32, Int8I8, Int8I16, Int8Quantized, Result, U4F32, U4I8, U4I16, median, seconds};

pub const TOKENS: usize = 128;
pub const BATCHES: [usize; 2] = [1, TOKENS];
const GROUP: usize = 64;

/// The weights and the mode of each kernel that [`Layer::new`] packs.
const KERNELS: [(&str, &str); 7] = [
    ("int8", "f32"),
    ("int8", "i16"),
    ("int8", "i8"),
    ("int8", "quantized"),
    ("u4", "f32"),
    ("u4", "i16"),
    ("u4", "i8"),
];

pub struct Point {
    pub weights: &'static str,
    pub mode: &'static str,
    /// Relative RMS errors, against the quantized weights and against the model's own: the median
    /// and the greatest over the layers.
    pub errors: [[f64; 2]; 2],
    /// For each of [`BATCHES`].
    pub gflops: [f64; 2],
}

struct Layer {
    x: Vec<f32>,
    w: Vec<f32>,
    /// The activations as `u8`.
    affine: Affine<u8>,
    codes: Vec<u8>,
    packed: [Packed; KERNELS.len()],
}

impl Layer {
    fn new(x: Vec<f32>, w: Vec<f32>) -> Result<Self> {
        let k = x.len() / TOKENS;
        let (shape, narrow) = ([w.len() / k, k], |value: &f64| *value as f32);
        let rows = Affine::<i8>::new(Granularity::Token).choose(Method::AbsMax, &w, &shape)?;
        let (mut bytes, scales) =
            (vec![0; w.len()], Vec::from_iter(rows.scales().iter().map(narrow)));
        rows.quantize(&w, &shape, &mut bytes)?;
        let int8 = Int8 { codes: &bytes, scales: &scales };

        let groups = Affine::<U4x2>::new(Granularity::Group { axis: 1, size: GROUP });
        let (groups, mut nibbles) =
            (groups.choose(Method::MinMax, &w, &shape)?, vec![0; w.len() / 2]);
        groups.quantize(&w, &shape, &mut nibbles)?;
        let scales = Vec::from_iter(groups.scales().iter().map(narrow));
        let zeros = Vec::from_iter(groups.zero_points().into_iter().flatten().map(|z| *z as f32));
        let (scales, zero_points) = (scales[..].into(), zeros[..].into());
        let u4 = Grouped { width: 4, group: GROUP, codes: &nibbles, scales, zero_points };

        let affine = Affine::new(Granularity::Tensor).choose(Method::MinMax, &x, &[x.len()])?;
        let mut codes = vec![0; x.len()];
        affine.quantize(&x, &[x.len()], &mut codes)?;
        let packed = [
            Int8F32::pack(int8, shape)?,
            Int8I16::pack(int8, shape)?,
            Int8I8::pack(int8, shape)?,
            Int8Quantized::pack(int8, shape)?,
            U4F32::pack(u4, shape)?,
            U4I16::pack(u4, shape)?,
            U4I8::pack(u4, shape)?,
        ];
        Ok(Self { x, w, affine, codes, packed })
    }

    /// Writes the product of the first `m` rows to the start of `y`.
    fn run(&self, context: &mut Context, kernel: usize, m: usize, y: &mut [f32]) -> Result<()> {
        let w = &self.packed[kernel];
        let [n, k] = w.shape();
        Ok(match KERNELS[kernel].1 {
            "quantized" => {
                context.matmul(w, self.affine.view(&self.codes[..m * k], [m, k]), &mut y[..m * n])
            }
            _ => context.matmul(w, &self.x[..m * k], &mut y[..m * n]),
        }?)
    }

    fn errors(&self, context: &mut Context, kernel: usize, y: &mut [f32]) -> Result<[f64; 2]> {
        self.run(context, kernel, TOKENS, y)?;
        let ([n, k], mut rounded) = (self.packed[kernel].shape(), self.w.clone());
        for (row, out) in rounded.chunks_mut(k).enumerate() {
            self.packed[kernel].dequantize_row(row, out)?;
        }
        Ok([&rounded, &self.w].map(|w| {
            let (mut error, mut norm) = (0.0, 0.0);
            // The first token's activations are so large that they would hide all others' errors.
            for (at, y) in y[..TOKENS * n].iter().enumerate().skip(n) {
                let pairs = self.x[at / n * k..].iter().zip(&w[at % n * k..][..k]);
                let exact: f64 = pairs.map(|(x, w)| f64::from(*x) * f64::from(*w)).sum();
                error += (f64::from(*y) - exact).powi(2);
                norm += exact.powi(2);
            }
            f64::sqrt(error / norm)
        }))
    }
}

fn layers(python: &OsStr) -> Result<Vec<Layer>> {
    let file = tempfile::NamedTempFile::new()?.into_temp_path();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/modes/layers.py");
    if !Command::new(python).arg(script).arg(&file).status()?.success() {
        return Err("layers.py failed".into());
    }
    let bytes = std::fs::read(&file)?;
    let tensors = SafeTensors::deserialize(&bytes)?;
    let floats = |name: &str| -> Result<Vec<f32>> {
        Ok(tensors
            .tensor(name)?
            .data()
            .as_chunks()
            .0
            .iter()
            .map(|x| f32::from_le_bytes(*x))
            .collect())
    };
    let mut names =
        Vec::from_iter(tensors.names().into_iter().filter_map(|name| name.strip_suffix(".x")));
    names.sort();
    let layer =
        |name: &str| Layer::new(floats(&format!("{name}.x"))?, floats(&format!("{name}.w"))?);
    names.into_iter().map(layer).collect()
}

pub fn measure(python: &OsStr, rounds: usize) -> Result<Vec<Point>> {
    let (layers, mut context) = (layers(python)?, Context::with_threads(1)?);
    let widest = layers.iter().map(|layer| layer.packed[0].shape()[0]).max().ok_or("no layers")?;
    let weights: usize = layers.iter().map(|layer| layer.w.len()).sum();
    let mut y = vec![0.0; TOKENS * widest];
    let mut times = [(); KERNELS.len()].map(|()| BATCHES.map(|_| Vec::new()));
    for _ in 0..rounds {
        for (kernel, times) in times.iter_mut().enumerate() {
            for (m, times) in BATCHES.into_iter().zip(times) {
                let mut run = |layer: &Layer| layer.run(&mut context, kernel, m, &mut y);
                times.push(seconds(|| layers.iter().try_for_each(&mut run))?);
            }
        }
    }
    let point = |(kernel, times): (usize, [Vec<f64>; 2])| {
        let errors = layers.iter().map(|layer| layer.errors(&mut context, kernel, &mut y));
        let errors = errors.collect::<Result<Vec<_>>>()?;
        let summary = |against: usize| {
            let errors = errors.iter().map(|errors| errors[against]);
            [median(errors.clone()), errors.fold(0.0, f64::max)]
        };
        let gflops = |batch: usize| {
            (2 * BATCHES[batch] * weights) as f64 / median(times[batch].iter().copied()) / 1e9
        };
        let (weights, mode) = KERNELS[kernel];
        Ok(Point { weights, mode, errors: [0, 1].map(summary), gflops: [0, 1].map(gflops) })
    };
    times.into_iter().enumerate().map(point).collect()
}
