//! Affine quantization against a plain copy and, if `NIBBLESMITH_PYTHON` names an interpreter that
//! has them, against PyTorch and ONNX Runtime.
//!
//! With those peers and no argument it writes `results/affine.md`. An argument picks rows by name.

mod peers;
mod report;

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use nibblesmith::affine::{Affine, Convention, E4M3, Granularity, I4x2, Real, Storage};
use nibblesmith::{Context, bf16, f16};
use peers::Peers;
use report::{Row, Table};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 21;
/// The peers are slow, and take part in one round of so many.
const PEERS_EVERY: usize = 3;
const SCALE: f32 = 0.125;
const MATRIX: [usize; 2] = [8192, 4096];

fn main() -> Result<()> {
    let python = std::env::var_os("NIBBLESMITH_PYTHON");
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let (mut counts, mut tables, mut versions) =
        (vec![1, Context::new().threads()], Vec::new(), None);
    counts.dedup();
    for threads in counts {
        let start = |python| Peers::start(python, "affine/peers.py", threads);
        let peers = python.as_deref().map(start).transpose()?;
        versions = peers.as_ref().map(|peers| peers.versions.clone());
        let (context, filter) =
            (Context::with_threads(threads)?, filter.clone().unwrap_or_default());
        let mut bench = Bench { context, peers, filter, rows: Vec::new() };
        cases(&mut bench)?;
        tables.push(Table { threads, rows: bench.rows });
    }
    let page = report::page(&tables, versions.as_deref())?;
    print!("{page}");
    if python.is_some() && filter.is_none() {
        std::fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("results/affine.md"), page)?;
    }
    Ok(())
}

fn cases(bench: &mut Bench) -> Result<()> {
    let (channel, group) =
        (|axis| Granularity::Channel { axis }, |size| Granularity::Group { axis: 1, size });
    bench.case::<u8, _>("tensor", Granularity::Tensor, &MATRIX, Convention::TORCH, f32::from)?;
    bench.case::<i16, _>("tensor", Granularity::Tensor, &MATRIX, Convention::ONNX, f32::from)?;
    bench.case::<E4M3, _>("tensor", Granularity::Tensor, &MATRIX, Convention::ONNX, f32::from)?;
    bench.case::<i8, _>("row of 3000", channel(0), &[11264, 3000], Convention::ONNX, f32::from)?;
    bench.case::<i8, _>("column", channel(1), &MATRIX, Convention::ONNX, f32::from)?;
    bench.case::<u8, _>(
        "plane of 7x7",
        channel(1),
        &[320, 2048, 7, 7],
        Convention::TORCH,
        f32::from,
    )?;
    bench.case::<I4x2, _>("group of 32", group(32), &MATRIX, Convention::ONNX, f32::from)?;
    bench.case::<i8, _>("tensor", Granularity::Tensor, &MATRIX, Convention::ONNX, f16::from_f32)?;
    bench.case::<I4x2, _>(
        "group of 128",
        group(128),
        &MATRIX,
        Convention::TORCH_GROUPED,
        f16::from_f32,
    )?;
    bench.case::<i8, _>("row", channel(0), &MATRIX, Convention::TORCH, bf16::from_f32)
}

struct Bench {
    context: Context,
    peers: Option<Peers>,
    filter: String,
    rows: Vec<Row>,
}

impl Bench {
    fn case<Q: Storage, R: Real>(
        &mut self,
        per: &str,
        granularity: Granularity,
        shape: &[usize],
        convention: Convention,
        real: fn(f32) -> R,
    ) -> Result<()> {
        let storage = std::any::type_name::<Q>().rsplit(':').next().unwrap_or_default();
        let name = format!("{}, {storage}, per {per}", R::PRECISION);
        if !name.contains(&self.filter) {
            return Ok(());
        }
        if let Some(peers) = &mut self.peers {
            let (axis, group) = match granularity {
                Granularity::Channel { axis } => (Some(axis), None),
                Granularity::Group { axis, size } => (Some(axis), Some(size)),
                _ => (None, None),
            };
            let case = serde_json::json!({
                "real": R::PRECISION.to_string(), "storage": storage, "shape": shape,
                "axis": axis, "group": group, "scale": SCALE,
            });
            peers.ask(&case.to_string())?;
        }

        let (len, blocks) =
            (shape.iter().product::<usize>(), granularity.parameter_shape(shape)?.iter().product());
        let affine = Affine::<Q>::new(granularity).convention(convention);
        let affine = affine.with_scales(&vec![SCALE; blocks]).with_zero_points(&vec![0; blocks]);
        let mut x = [(); 4096].map(|()| real(fastrand::f32() * 2.0 - 1.0)).repeat(len / 4096);
        let mut q = vec![Default::default(); if storage == "I4x2" { len / 2 } else { len }];
        let bytes = size_of_val(&x[..]) + size_of_val(&q[..]);
        self.row(&name, "quantize", bytes, &mut |context| {
            context.quantize_affine(&affine, &x, shape, &mut q)
        })?;
        self.row(&name, "dequantize", bytes, &mut |context| {
            context.dequantize_affine(&affine, &q, shape, &mut x)
        })
    }

    /// `bytes` are those read and those written.
    fn row(
        &mut self,
        name: &str,
        operation: &'static str,
        bytes: usize,
        ours: &mut dyn FnMut(&mut Context) -> nibblesmith::Result<()>,
    ) -> Result<()> {
        let (from, mut to) = (vec![1u8; bytes / 2], vec![2u8; bytes / 2]);
        let share = from.len().div_ceil(self.context.threads());
        ours(&mut self.context)?;
        let mut rounds = Vec::new();
        for round in 0..ROUNDS {
            let start = Instant::now();
            std::thread::scope(|scope| {
                let mut pairs = from.chunks(share).zip(to.chunks_mut(share));
                let copy = |(from, to): (&[u8], &mut [u8])| black_box(to).copy_from_slice(from);
                let own = pairs.next();
                pairs.for_each(|pair| drop(scope.spawn(move || copy(pair))));
                own.map(copy)
            });
            let (copy, start) = (start.elapsed().as_secs_f64(), Instant::now());
            ours(&mut self.context)?;
            let time = start.elapsed().as_secs_f64();
            let peers = self.peers.as_mut().filter(|_| round % PEERS_EVERY == 0);
            let peers = peers.map_or(Ok(vec![f64::NAN; 2]), |peers| peers.ask(operation))?;
            rounds.push([time, copy / time, peers[0] / time, peers[1] / time]);
        }
        let [seconds, copy, torch, onnx] = [0, 1, 2, 3].map(|column| {
            let mut known =
                Vec::from_iter(rounds.iter().map(|round| round[column]).filter(|x| !x.is_nan()));
            known.sort_by(f64::total_cmp);
            known.get(known.len() / 2).copied().unwrap_or(f64::NAN)
        });
        let (name, peers) = (name.into(), [torch, onnx]);
        self.rows.push(Row { name, operation, bytes, seconds, copy, peers });
        Ok(())
    }
}
