//! Times experts on CUDA beside ggml's `mul_mat_id`, on the layer of Qwen3-30B-A3B:
//! `cargo bench --features cuda --bench cuda_experts [-- FORMAT...]`.
//!
//! It builds ggml first, which needs cmake and nvcc. Both sides get the same weights, `f32`
//! activations and uneven routings, replay one graph of many calls, and are timed by the host's
//! clock. They alternate in rounds, and their outputs must agree. With `--stand-in`, a tiny layer
//! and ggml's CPU back end show that all this works; those times mean nothing.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use fastrand::Rng;
use nibblesmith::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nibblesmith::cuda::cudarc::driver::{CudaGraph, CudaStream};
use nibblesmith::cuda::{self, Context, PackedExperts};
use nibblesmith::formats::{Mxfp4, Q4_0, Q4K, Q6K, Q8_0};
use nibblesmith::gpu::Fused;
use nibblesmith::{Epilogue, Kernel, Scheme};

#[derive(Kernel)]
#[kernel(weights = [Q4K, Q6K, Q4_0, Q8_0, Mxfp4], activations = i8, backends = cuda)]
struct Linear;

#[derive(Epilogue)]
#[epilogue(silu(acc))]
struct Silu;

/// `ggml_experts.c` samples in the same way.
const WARM_UPS: usize = 4;
const SAMPLES: usize = 5;
const SAMPLE_US: f64 = 20e3;

/// The sides may quantize activations in groups of other lengths. A wrong expert differs by over 100%.
const MOST_DIFFERENCE: f64 = 0.03;

/// A layer, and how it is timed.
struct Layer {
    experts: usize,
    chosen: usize,
    /// The model's width, and an expert's.
    widths: [usize; 2],
    tokens: &'static [usize],
    /// The calls of a graph each have a routing, and take turns among copies of the weights. Even
    /// for one token they read several times what L2 holds.
    calls: usize,
    stacks: usize,
    rounds: usize,
}

const QWEN3: Layer = Layer {
    experts: 128,
    chosen: 8,
    widths: [2048, 768],
    tokens: &[1, 8, 64, 512],
    calls: 48,
    stacks: 4,
    rounds: 3,
};
const TINY: Layer = Layer {
    experts: 4,
    chosen: 2,
    widths: [256, 256],
    tokens: &[1, 5],
    calls: 2,
    stacks: 2,
    rounds: 1,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Projection {
    Up,
    Down,
    /// Gate and up, with SwiGLU.
    Gated,
}

struct Bench {
    layer: Layer,
    stream: Arc<CudaStream>,
    gpu: Context,
    /// ggml's program, its name for the device, and the folder of its inputs.
    program: PathBuf,
    device: &'static str,
    folder: PathBuf,
}

fn main() -> Result<()> {
    let (flags, formats): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word.starts_with('-'));
    if let Some(flag) = flags.iter().find(|flag| !["--bench", "--stand-in"].contains(&&flag[..])) {
        bail!("there is no flag {flag}");
    }
    let mut bench = Bench::new(flags.iter().any(|flag| flag == "--stand-in"))?;
    println!(
        "{}: microseconds a call, as the median of alternating rounds",
        bench.stream.context().name()?
    );
    for format in if formats.is_empty() { vec!["q4_k".into()] } else { formats } {
        println!(
            "\n| format | projection | tokens | ggml | ours | our speed | difference |\n|---|---|--:|--:|--:|--:|--:|"
        );
        let speeds =
            [bench.compare(&format, Projection::Up)?, bench.compare(&format, Projection::Down)?]
                .concat();
        bench.compare(&format, Projection::Gated)?;
        let mean = (speeds.iter().map(|speed| speed.ln()).sum::<f64>() / speeds.len() as f64).exp();
        let least = speeds.into_iter().fold(f64::INFINITY, f64::min);
        println!(
            "\nUp and down: at least {least:.2}x (the aim is 1), and {mean:.2}x as the geometric mean (the aim is 1.5)."
        );
    }
    Ok(())
}

impl Bench {
    fn new(is_stand_in: bool) -> Result<Self> {
        let context = cuda::open(0)?;
        // SAFETY: this program has one stream, which orders every use of its memory.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        let gpu = Context::new(stream.clone())?;
        let capability =
            gpu.target().get_compute_capability().context("the target is not CUDA's")?;
        let (layer, device, build) = match is_stand_in {
            true => (TINY, "CPU", "cpu".into()),
            false => (QWEN3, "CUDA0", capability.to_string()),
        };
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ggml-cuda");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/cuda/build-ggml-cuda");
        let program = output(Command::new(script).arg(&folder).arg(build))?.into();
        Ok(Self { layer, stream, gpu, program, device, folder })
    }

    /// Prints a line for each number of tokens, and returns our speeds as multiples of ggml's.
    fn compare(&mut self, format: &str, projection: Projection) -> Result<Vec<f64>> {
        let Layer { experts, chosen, widths: [model, hidden], calls, stacks, rounds, .. } =
            self.layer;
        let ([n, k], rows) = if projection == Projection::Down {
            ([model, hidden], chosen)
        } else {
            ([hidden, model], 1)
        };
        let rng = &mut Rng::with_seed(0);
        let bytes = weights(format, [experts * n, k], rng)?;
        std::fs::write(self.folder.join("weights"), &bytes)?;
        let pack = |_| self.gpu.pack_experts::<Linear>(format, &bytes, [experts, n, k]);
        let w = (0..stacks).map(pack).collect::<Result<Vec<_>, _>>()?;

        let mut speeds = Vec::new();
        for &tokens in self.layer.tokens {
            let x = Vec::from_iter((0..tokens * rows * k).map(|_| rng.f32() - rng.f32()));
            let choices =
                Vec::from_iter((0..calls).flat_map(|_| routing(&self.layer, tokens, rng)));
            std::fs::write(
                self.folder.join("x"),
                Vec::from_iter(x.iter().flat_map(|x| x.to_le_bytes())),
            )?;
            std::fs::write(
                self.folder.join("choices"),
                Vec::from_iter(choices.iter().flat_map(|it| it.to_le_bytes())),
            )?;
            let sizes = [
                experts,
                n,
                k,
                tokens,
                chosen,
                rows,
                (projection == Projection::Gated).into(),
                stacks,
                calls,
            ];
            let mut ggml = Command::new(&self.program);
            ggml.arg(self.device)
                .arg(&self.folder)
                .arg(format)
                .args(sizes.map(|size| size.to_string()));

            let (mut theirs, mut ours, mut worst) = (Vec::new(), Vec::new(), 0f64);
            for _ in 0..rounds {
                theirs.push(output(&mut ggml)?.parse()?);
                let (time, y) = self.time(&w, projection, &x, &choices)?;
                let difference = difference(&y, &std::fs::read(self.folder.join("y"))?)?;
                ensure!(
                    difference < MOST_DIFFERENCE,
                    "{projection:?} at {tokens} tokens differs from ggml's by {difference}"
                );
                worst = worst.max(difference);
                ours.push(time);
            }
            let (theirs, ours) = (median(theirs), median(ours));
            let (speed, name) = (theirs / ours, format!("{projection:?}").to_lowercase());
            println!(
                "| {format} | {name} | {tokens} | {theirs:.1} | {ours:.1} | {speed:.2}x | {:.2}% |",
                100.0 * worst
            );
            speeds.push(speed);
        }
        Ok(speeds)
    }

    /// The microseconds of one of our calls, and the output of the last.
    fn time(
        &mut self,
        w: &[PackedExperts],
        projection: Projection,
        x: &[f32],
        choices: &[u32],
    ) -> Result<(f64, Vec<f32>)> {
        let Self { layer: Layer { calls, .. }, stream, gpu, .. } = self;
        let (m, [_, n, _]) = (choices.len() / *calls, w[0].as_experts().shape());
        let (x, choices) = (stream.clone_htod(x)?, stream.clone_htod(choices)?);
        // As in ggml's graph, each call has an output of its own.
        let mut ys =
            (0..*calls).map(|_| stream.alloc_zeros::<f32>(m * n)).collect::<Result<Vec<_>, _>>()?;
        let mut queue = || {
            ys.iter_mut().enumerate().try_for_each(|(call, y)| {
                let (choices, [first, next]) = (
                    &choices.slice(call * m..(call + 1) * m),
                    [call, call + 1].map(|at| &w[at % w.len()]),
                );
                match projection {
                    Projection::Gated => gpu.matmul_experts_gated(
                        choices,
                        &x,
                        (first, Silu::on_gpu()),
                        (next, Fused::none()),
                        y,
                    ),
                    _ => gpu.matmul_experts(first, choices, &x, y),
                }
            })
        };
        queue()?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        queue()?;
        let graph =
            stream.end_capture(CUgraphInstantiate_flags(0))?.context("nothing was captured")?;

        time_graph(stream, &graph, WARM_UPS)?;
        let repeats = 1 + (SAMPLE_US / (1.0 + time_graph(stream, &graph, 1)?)) as usize;
        let samples =
            (0..SAMPLES).map(|_| time_graph(stream, &graph, repeats)).collect::<Result<_>>()?;
        let y = stream.clone_dtoh(&ys[*calls - 1])?;
        stream.synchronize()?;
        Ok((median(samples) / *calls as f64, y))
    }
}

fn time_graph(stream: &CudaStream, graph: &CudaGraph, repeats: usize) -> Result<f64> {
    let start = Instant::now();
    (0..repeats).try_for_each(|_| graph.launch())?;
    stream.synchronize()?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / repeats as f64)
}

/// Rows that are drawn from a few, since quantizing all would take longer than timing them.
fn weights(format: &str, [n, k]: [usize; 2], rng: &mut Rng) -> Result<Vec<u8>> {
    const DISTINCT: usize = 61;
    let quantize = match format {
        "q4_k" => Q4K::quantize,
        "q6_k" => Q6K::quantize,
        "q4_0" => Q4_0::quantize,
        "q8_0" => Q8_0::quantize,
        "mxfp4" => Mxfp4::quantize,
        _ => bail!("the formats are q4_k, q6_k, q4_0, q8_0 and mxfp4, not {format}"),
    };
    let values = Vec::from_iter((0..DISTINCT * k).map(|_| (rng.f32() - rng.f32()) / 8.0));
    let distinct = quantize(&values, [DISTINCT, k])?;
    let rows = Vec::from_iter(distinct.chunks(distinct.len() / DISTINCT));
    Ok(Vec::from_iter((0..n).map(|_| rows[rng.usize(..DISTINCT)])).concat())
}

/// Each token chooses distinct experts, as ggml requires. As with a trained router, some are
/// popular: here the first is seven times as likely as the last.
fn routing(layer: &Layer, tokens: usize, rng: &mut Rng) -> Vec<u32> {
    let mut order = Vec::from_iter(0..layer.experts as u32);
    rng.shuffle(&mut order);
    let mut choices = Vec::new();
    while choices.len() < tokens * layer.chosen {
        let rank = rng.usize(..layer.experts);
        let is_new =
            !choices[choices.len() - choices.len() % layer.chosen..].contains(&order[rank]);
        if is_new && rng.f32() * (1.0 + 6.0 * rank as f32 / layer.experts as f32) < 1.0 {
            choices.push(order[rank]);
        }
    }
    choices
}

/// The root mean square of the difference, as a share of that of ggml's output.
fn difference(ours: &[f32], theirs: &[u8]) -> Result<f64> {
    ensure!(
        theirs.len() == 4 * ours.len(),
        "ggml wrote {} bytes for {} outputs",
        theirs.len(),
        ours.len()
    );
    let theirs = theirs.as_chunks().0.iter().map(|bytes| f64::from(f32::from_le_bytes(*bytes)));
    let apart: f64 =
        theirs.clone().zip(ours).map(|(theirs, ours)| (theirs - f64::from(*ours)).powi(2)).sum();
    Ok((apart / theirs.map(|value| value * value).sum::<f64>()).sqrt())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// What `command` prints, without the end of the line.
fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("starting {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}
