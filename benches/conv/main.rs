//! Int8 convolutions against oneDNN's, on the layers of ResNet-50 and MobileNetV2.
//!
//! `NIBBLESMITH_PYTHON` names an interpreter that has PyTorch. Writes `results/conv.md`. With an
//! argument, it only prints the layers whose names contain that, such as `depthwise`.

mod layers;
#[path = "../affine/peers.rs"]
mod peers;
mod report;

use std::path::Path;
use std::time::{Duration, Instant};

use layers::Layer;
use nibblesmith::affine::{Affine, Convention};
use nibblesmith::conv::{Conv, ConvKernel, Nhwc};
use nibblesmith::formats::Int8;
use nibblesmith::{Context, Epilogue, Kernel};
use peers::Peers;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(15);
/// Long enough for the other side's threads to stop spinning.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized)]
struct Int8Conv;

#[derive(Epilogue)]
#[epilogue(relu(acc + bias[n]))]
struct BiasRelu<'a> {
    bias: &'a [f32],
}

/// The times of one network on some number of threads.
struct Table {
    network: &'static str,
    threads: usize,
    rows: Vec<Row>,
}

/// Each side's median call in each round, in microseconds.
struct Row {
    layer: Layer,
    method: String,
    ours: Vec<f64>,
    theirs: Vec<f64>,
}

fn main() -> Result<()> {
    let python = std::env::var_os("NIBBLESMITH_PYTHON")
        .ok_or("set NIBBLESMITH_PYTHON to an interpreter that has PyTorch")?;
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let mut counts = vec![1, Context::new().threads()];
    counts.dedup();
    let (mut tables, mut peer, mut overhead) = (Vec::new(), String::new(), 0.0);
    for threads in counts {
        let mut peers = Peers::start(&python, "conv/onednn.py", threads)?;
        let mut context = Context::with_threads(threads)?;
        if threads == 1 {
            (peer, overhead) = (peers.versions.clone(), peers.ask("1 16 16 1 1 1 0.1")?[0]);
        }
        for (network, mut layers) in layers::networks() {
            layers.retain(|layer| layer.to_string().contains(filter.as_deref().unwrap_or("")));
            let rows = layers.into_iter().map(|layer| compare(layer, &mut context, &mut peers));
            tables.push(Table { network, threads, rows: rows.collect::<Result<_>>()? });
        }
    }
    tables.retain(|table| !table.rows.is_empty());
    let page = report::page(&tables, &peer, overhead)?;
    print!("{page}");
    if filter.is_none() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("results");
        std::fs::write(folder.join("conv.md"), page)?;
        report::plot(&tables, &folder.join("conv.svg"))?;
    }
    Ok(())
}

fn compare(layer: Layer, context: &mut Context, peers: &mut Peers) -> Result<Row> {
    let Layer { size, inputs, outputs, kernel, stride, groups } = layer;
    let mut rng = fastrand::Rng::with_seed(0);
    let codes: Vec<i8> = (0..outputs * layer.depth()).map(|_| rng.i8(-127..)).collect();
    let x: Vec<u8> = (0..size * size * inputs).map(|_| rng.u8(..)).collect();
    let bias: Vec<f32> = (0..outputs).map(|_| rng.f32() - 0.5).collect();
    let conv = Conv::new([outputs, inputs / groups, kernel, kernel]).groups(groups);
    let conv = conv.stride([stride; 2]).padding([kernel / 2; 2]);
    let w = Int8Conv::pack(Int8 { codes: &codes, scales: &vec![0.001; outputs] }, conv)?;
    let [input, output] =
        [0.02, 0.05].map(|scale| Affine::<u8>::per_tensor(scale, 0).convention(Convention::TORCH));
    let (shape, mut y) = (Nhwc([1, size, size, inputs]), vec![0; layer.output_len()]);

    let question = format!("{size} {inputs} {outputs} {kernel} {stride} {groups}");
    let variant = w.variant(shape)?.map(|variant| variant.to_string());
    let method = variant.or(w.fixed_method().map(String::from)).unwrap_or_default();
    let mut row = Row { layer, method, ours: Vec::new(), theirs: Vec::new() };
    for _ in 0..ROUNDS {
        std::thread::sleep(PAUSE);
        row.theirs.extend(peers.ask(&format!("{question} {}", ROUND.as_secs_f64()))?);
        std::thread::sleep(PAUSE);
        let (mut times, start) = (Vec::new(), Instant::now());
        while times.len() <= 3 || start.elapsed() < ROUND {
            let (x, y, start) = (input.view(&x, shape), output.view_mut(&mut y), Instant::now());
            context.conv_with(&w, x, BiasRelu { bias: &bias }, y)?;
            times.push(1e6 * start.elapsed().as_secs_f64());
        }
        row.ours.push(median(&times[1..]));
    }
    Ok(row)
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}
