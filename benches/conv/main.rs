//! Int8 convolutions against oneDNN's, on the layers of ResNet-50 and MobileNetV2.
//!
//! `NIBBLESMITH_PYTHON` names an interpreter that has PyTorch. Writes `results/conv.md`, unless it
//! has arguments: `--quick` for a few short rounds, `--threads=N` for one number of threads, or part
//! of the names of layers, such as `depthwise`.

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

/// How often each side is timed, and for how long.
const FULL: (usize, Duration) = (9, Duration::from_millis(15));
const QUICK: (usize, Duration) = (3, Duration::from_millis(5));
/// Long enough for our threads to stop spinning. The peer waits for its own before it answers.
const PAUSE: Duration = Duration::from_millis(2);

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
    let arguments: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let (mut filter, mut rounds, mut counts) = ("", FULL, vec![1, Context::new().threads()]);
    for argument in &arguments {
        match argument.split_once('=') {
            Some(("--threads", count)) => counts = vec![count.parse()?],
            _ if argument == "--quick" => rounds = QUICK,
            _ if argument.starts_with("--") => Err(format!("unknown option {argument}"))?,
            _ => filter = argument,
        }
    }
    counts.dedup();
    let (mut tables, mut peer, mut overhead) = (Vec::new(), String::new(), 0.0);
    for threads in counts {
        let mut peers = Peers::start(&python, "conv/onednn.py", threads)?;
        let mut context = Context::with_threads(threads)?;
        if tables.is_empty() {
            (peer, overhead) = (peers.versions.clone(), peers.ask("1 16 16 1 1 1 0.1")?[0]);
        }
        for (network, mut layers) in layers::networks() {
            layers.retain(|layer| layer.to_string().contains(filter));
            let rows =
                layers.into_iter().map(|layer| compare(layer, rounds, &mut context, &mut peers));
            tables.push(Table { network, threads, rows: rows.collect::<Result<_>>()? });
        }
    }
    tables.retain(|table| !table.rows.is_empty());
    let page = report::page(&tables, &peer, overhead, rounds.0)?;
    print!("{page}");
    if arguments.is_empty() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("results");
        std::fs::write(folder.join("conv.md"), page)?;
        report::plot(&tables, &folder.join("conv.svg"))?;
    }
    Ok(())
}

fn compare(
    layer: Layer,
    (rounds, round): (usize, Duration),
    context: &mut Context,
    peers: &mut Peers,
) -> Result<Row> {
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
    for _ in 0..rounds {
        std::thread::sleep(PAUSE);
        row.theirs.extend(peers.ask(&format!("{question} {}", round.as_secs_f64()))?);
        let (mut times, start) = (Vec::new(), Instant::now());
        while times.len() <= 3 || start.elapsed() < round {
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
