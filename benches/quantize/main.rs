//! Compares our quantizer with ggml's on a model's weights, checks that ggml decodes our bytes to
//! our values, and rewrites `results/quantize.md`. Needs Linux, bash, cmake and a C++ compiler.
//!
//! `MODEL=model.safetensors cargo bench --bench quantize`, with the weights of
//! HuggingFaceTB/SmolLM2-135M-Instruct. `ROUNDS` sets the number of rounds (5). With `FORMATS`, as
//! in `FORMATS=q4_0,q4_k`, it only prints those.
//!
//! With `PEER=ik` it compares ik_llama.cpp's types with its quantizers instead, builds nothing, and
//! rewrites `results/quantize-ik.md`. `NIBBLESMITH_PYTHON` must then have ik-llama-cpp-python 0.1.5.

#[path = "../ggml/clock.rs"]
mod clock;
#[path = "../../tests/common/formats.rs"]
mod formats;
mod ggml;
mod report;

use std::error::Error;
use std::hint::black_box;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use clock::thread_seconds;
use formats::{FORMATS, Format, IK};
use ggml::{Codec, Ggml};
use nibblesmith::bf16;
use nibblesmith::internal::{active_isa, default_threads};
use safetensors::{Dtype, SafeTensors};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Every matrix is cut into rows of this length, since most of the model's are no multiple of 256.
const K: usize = 1536;
const LAYERS: [usize; 3] = [0, 15, 29];
const MATRICES: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];
/// The weights in a timed call.
const TIMED: usize = 512 * K;
/// Codebooks, and ik_llama.cpp's quantizers, take so long that they get only these weights of each matrix, and this many in a
/// timed call.
const SAMPLED: usize = 32 * K;
const TIMED_WITH_CODEBOOKS: usize = 128 * K;

struct Row {
    format: &'static str,
    /// Whether ggml gives other bytes with an importance than without.
    ggml_weighs: bool,
    /// Our RMSE over ggml's, for each matrix.
    errors: Vec<f64>,
    /// Nanoseconds a weight in each round, ggml's and ours: on one thread, and on all.
    times: [Vec<[f64; 2]>; 2],
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let Some(model) = env::var_os("MODEL") else {
        eprintln!("skipped: set MODEL to the model.safetensors of SmolLM2-135M-Instruct");
        return Ok(());
    };
    let rounds =
        env::var("ROUNDS").map_or(Ok(5), |text| text.parse().map(NonZero::<usize>::get))?;
    let only = env::var("FORMATS").ok();
    let is_ik = env::var_os("PEER").is_some_and(|peer| peer == "ik");
    let library = if is_ik { find_ik()? } else { build_ggml()? };
    let (matrices, ggml) = (matrices(model.as_ref())?, Ggml::load(&library, is_ik)?);
    let mut rng = fastrand::Rng::with_seed(1);
    let importance: Vec<f32> = (0..K).map(|_| 100f32.powf(rng.f32())).collect();

    let mut tables = [Vec::new(), Vec::new()];
    for format in if is_ik { IK } else { FORMATS } {
        if only.as_ref().is_none_or(|only| only.split(',').any(|name| name == format.name)) {
            for (table, importance) in tables.iter_mut().zip([None, Some(&importance[..])]) {
                table.push(compare(format, &ggml.codec(format)?, &matrices, importance, rounds)?);
            }
        }
    }
    let page = if is_ik { report::page_of_ik } else { report::page };
    let page = page(&tables, rounds, active_isa()?, default_threads()?)?;
    print!("{page}");
    if only.is_none() {
        let name = if is_ik { "results/quantize-ik.md" } else { "results/quantize.md" };
        fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join(name), page)?;
    }
    Ok(())
}

fn build_ggml() -> Result<PathBuf> {
    let mut command = Command::new("bash");
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/ggml/build-ggml"));
    command.arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("ggml")).args(["native", "quantizers"]);
    printed_path(command)
}

fn find_ik() -> Result<PathBuf> {
    let python = env::var_os("NIBBLESMITH_PYTHON").ok_or("PEER=ik needs NIBBLESMITH_PYTHON")?;
    let mut command = Command::new(python);
    command.arg("-c").arg(
        "from importlib.metadata import distribution\n\
         print(distribution('ik-llama-cpp-python').locate_file('ik_llama_cpp/lib/libggml.so'))",
    );
    printed_path(command)
}

fn printed_path(mut command: Command) -> Result<PathBuf> {
    let output = command.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

fn matrices(model: &Path) -> Result<Vec<Vec<f32>>> {
    let file = fs::read(model).map_err(|error| format!("{}: {error}", model.display()))?;
    let tensors = SafeTensors::deserialize(&file)?;
    let matrix = |name: String| {
        let tensor = tensors.tensor(&name)?;
        if tensor.dtype() != Dtype::BF16 || !tensor.data().len().is_multiple_of(2 * K) {
            return Err(format!("{name} is not a multiple of {K} values of bf16").into());
        }
        let values = tensor.data().as_chunks().0.iter();
        Ok(values.map(|bytes| bf16::from_le_bytes(*bytes).to_f32()).collect())
    };
    let names = |layer| MATRICES.map(|name| format!("model.layers.{layer}.{name}.weight"));
    LAYERS.into_iter().flat_map(names).map(matrix).collect()
}

fn compare(
    format: &Format,
    codec: &Codec,
    matrices: &[Vec<f32>],
    importance: Option<&[f32]>,
    rounds: usize,
) -> Result<Row> {
    let (isa, threads) = (active_isa()?, default_threads()?);
    let [alone, together] = [1, threads].map(|count| (format.quantizer)().on(isa, count));

    let (is_slow, ones) = (format.has_codebooks() || codec.is_ik, vec![1.0; K]);
    let fallback = codec.needs_importance.then_some(&ones[..]);
    let importance = importance.or(fallback);

    let mut errors = Vec::new();
    for values in matrices {
        let values = if is_slow { &values[..SAMPLED] } else { values };
        let shape = [values.len() / K, K];
        let bytes = together.quantize(values, shape, importance)?;
        let decoded = (format.dequantize)(&bytes, shape)?;
        if codec.dequantize(&bytes, K).is_some_and(|theirs| theirs != decoded) {
            return Err(format!("ggml decodes our {} to other values", format.name).into());
        }
        let theirs =
            (format.dequantize)(&codec.quantize(values, shape, importance, threads), shape)?;
        let [ours, theirs] = [decoded, theirs].map(|decoded| error(values, &decoded, importance));
        // Plain floats may both be exact.
        errors.push(if ours == theirs { 1.0 } else { ours / theirs });
    }

    let timed = if is_slow { TIMED_WITH_CODEBOOKS } else { TIMED };
    let (values, shape) = (&matrices[matrices.len() / 2 + 3][..timed], [timed / K, K]);
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        for (times, (ours, threads)) in times.iter_mut().zip([(&alone, 1), (&together, threads)]) {
            times.push([
                time(threads, timed, || {
                    drop(black_box(codec.quantize(values, shape, importance, threads)))
                }),
                time(threads, timed, || drop(black_box(ours.quantize(values, shape, importance)))),
            ]);
        }
    }
    let first_row = |importance| codec.quantize(&values[..K], [1, K], importance, 1);
    Ok(Row {
        format: format.name,
        ggml_weighs: first_row(importance) != first_row(fallback),
        errors,
        times,
    })
}

/// The root of the squared errors, each times its column's importance.
fn error(values: &[f32], decoded: &[f32], importance: Option<&[f32]>) -> f64 {
    let squares = values.iter().zip(decoded).enumerate().map(|(at, (value, decoded))| {
        f64::from(importance.map_or(1.0, |all| all[at % K])) * f64::from(value - decoded).powi(2)
    });
    squares.sum::<f64>().sqrt()
}

/// Nanoseconds a weight. One thread is timed by its processor time, which leaves out the time that
/// other programs take.
fn time(threads: usize, weights: usize, mut call: impl FnMut()) -> f64 {
    let start = Instant::now();
    let now = || if threads == 1 { thread_seconds() } else { start.elapsed().as_secs_f64() };
    let (before, mut calls) = (now(), 0);
    while calls == 0 || now() - before < 0.01 {
        call();
        calls += 1;
    }
    (now() - before) * 1e9 / (calls * weights) as f64
}
