//! Int8 convolutions against oneDNN's, on the layers of ResNet-50 and MobileNetV2.
//!
//! `NIBBLESMITH_ONEDNN` names a folder with the `include` and `lib` of a oneDNN that uses OpenMP, such as
//! an environment with conda-forge's `onednn`; `c++` builds `onednn.cpp` against it. Writes
//! `results/conv.md`, unless it has arguments: `--quick` for a few short rounds, `--threads=N` for one
//! number of threads, or part of the names of layers, such as `depthwise`.

mod layers;
#[allow(dead_code, reason = "this peer needs no Python")]
#[path = "../affine/peers.rs"]
mod peers;
#[cfg(target_os = "linux")]
#[path = "../ggml/pinned.rs"]
mod pinned;
mod report;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use layers::Layer;
use nibblesmith::affine::{Affine, Convention};
use nibblesmith::conv::{Conv, ConvKernel, Nhwc};
use nibblesmith::formats::Int8;
use nibblesmith::{Context, Epilogue, Kernel};
use peers::Peers;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// How often each side is timed, and for how long.
const FULL: (usize, Duration) = (9, Duration::from_millis(8));
const QUICK: (usize, Duration) = (3, Duration::from_millis(3));
/// Long enough for our threads to stop spinning. The peer ends its own before it answers.
const PAUSE: Duration = Duration::from_micros(500);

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
    let (mut tables, mut peer, program) = (Vec::new(), String::new(), build_peer()?);
    for threads in counts {
        #[cfg(target_os = "linux")]
        let _pinned = (threads == 1).then(|| pinned::Pinned::process(std::process::id()));
        let mut command = Command::new(&program);
        // Two of OpenMP's threads that woke on one core would spin for each other all round.
        let mut peers =
            Peers::spawn(command.arg(threads.to_string()).env("OMP_PROC_BIND", "true"))?;
        let mut context = Context::with_threads(threads)?;
        peer.clone_from(&peers.versions);
        for (network, mut layers) in layers::networks() {
            layers.retain(|layer| layer.to_string().contains(filter));
            let rows =
                layers.into_iter().map(|layer| compare(layer, rounds, &mut context, &mut peers));
            tables.push(Table { network, threads, rows: rows.collect::<Result<_>>()? });
        }
    }
    tables.retain(|table| !table.rows.is_empty());
    let page = report::page(&tables, &peer, rounds.0)?;
    print!("{page}");
    if arguments.is_empty() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("results");
        std::fs::write(folder.join("conv.md"), page)?;
        report::plot(&tables, &folder.join("conv.svg"))?;
    }
    Ok(())
}

fn build_peer() -> Result<PathBuf> {
    let onednn = std::env::var("NIBBLESMITH_ONEDNN")
        .map_err(|_| "set NIBBLESMITH_ONEDNN to a folder with oneDNN's `include` and `lib`")?;
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/conv/onednn.cpp");
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("onednn");
    let mut compiler = Command::new("c++");
    compiler.args(["-O1", "-std=c++17", "-fopenmp", "-o"]).args([&program, &source]);
    compiler.args([format!("-I{onednn}/include"), format!("-L{onednn}/lib")]);
    if !compiler.arg(format!("-Wl,-rpath,{onednn}/lib")).arg("-ldnnl").status()?.success() {
        Err(format!("{} does not build against {onednn}", source.display()))?;
    }
    Ok(program)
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
