//! Times our kernels against ggml's, ik_llama.cpp's, candle's and ONNX Runtime's, and against the machine's
//! limits, and rewrites this processor's page and plots in `results/matmul`. It builds ggml and candle, which
//! needs bash, pip, cmake, a C++ compiler and objdump, and wants a machine that is otherwise idle.
//!
//! `cargo bench --bench ggml`, with any of these in the environment:
//! - `NIBBLESMITH_PYTHON`: an interpreter that has `onnx`, `onnxruntime` and `ik-llama-cpp-python`
//!   0.1.5, or those peers are left out.
//! - `FORMATS=q4_k,nbits_32_i8,defaults`: measures only these again, and keeps the other
//!   measurements. `missing` resumes a run, and `none` only draws. Until every part is measured,
//!   the page goes to a temporary folder.
//! - `NIBBLESMITH_ISA=avx2`: compares with AVX2 builds of ggml and ik_llama.cpp. The latter has no other.
//! - `ROUNDS`, the least for a case (3), and `WEIGHT_MIB` (four times the last-level cache).

mod compiled;
mod defaults;
mod figures;
#[path = "../../tests/common/formats.rs"]
mod formats;
mod layer;
#[cfg(target_os = "linux")]
mod pinned;
mod plot;
mod records;
mod report;
mod rounds;
mod side;
mod subject;
mod targets;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod tile_loop;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod trace;

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;
use std::{env, fs};

use figures::Figures;
use layer::{BATCHES, MODELS, PROMPT};
use nibblesmith::internal::{active_isa, default_threads, device, missing_features};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_tuner::roofline::bandwidth::{Memory, Way};
use records::Side;
use rounds::{Job, Programs};
use serde_json::Value;
use subject::Subject;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/ggml");
const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
/// The part of the comparison that is no format.
const DEFAULTS: &str = "defaults";

struct Settings {
    isa: Isa,
    rounds: usize,
    weight_bytes: usize,
    /// One, and all.
    thread_counts: Vec<usize>,
    /// For each of those.
    fastest_reads: BTreeMap<usize, Way>,
    x: Vec<f32>,
}

fn main() -> ExitCode {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if env::args().any(|argument| argument == "--bench")
        && let Err(error) = compare()
    {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn compare() -> Result<()> {
    let (isa, mut subjects) = (active_isa()?, subject::all());
    let is_native = Isa::native().all(|set| set <= isa || !missing_features(set).is_empty());
    let stem = format!("{}-{isa}", device().microarchitecture);
    subjects.retain(|subject| isa == Isa::Avx2 || !subject.is_iks_own());
    if !is_native {
        if isa != Isa::Avx2 {
            return Err(
                format!("ggml is built for this processor or for avx2, not for {isa}").into()
            );
        }
        // The other peers cannot be held to a lesser instruction set.
        subjects.retain(|subject| subject.is_in_ggml() || subject.is_iks_own());
    }
    let kept = Path::new(SCRATCH).join("ggml-times").join(&stem);
    fs::create_dir_all(&kept)?;
    let file = |part: &str| kept.join(part).with_extension("jsonl");
    let parts = Vec::from_iter(subjects.iter().map(|subject| &*subject.name).chain([DEFAULTS]));

    let wanted = wanted(&parts, |part| file(part).is_file())?;
    if !wanted.is_empty() {
        let chosen =
            Vec::from_iter(subjects.iter().filter(|subject| wanted.contains(&&*subject.name)));
        let (rounds, mib) = (number("ROUNDS", 3)?, number("WEIGHT_MIB", uncached_mib())?);
        let programs = build(&chosen, wanted.contains(&DEFAULTS), isa, is_native)?;
        // So that a resumed run does not take these for its own.
        for part in wanted.iter().filter(|part| file(part).is_file()) {
            fs::rename(file(part), file(part).with_extension("old"))?;
        }
        let (start, memory) = (Instant::now(), Memory::new(2 * (mib << 20))?);
        let settings = Settings::new(isa, rounds, mib << 20, &memory)?;
        let inputs = ["blocks.bin", "x.bin"].map(|name| kept.join(name));
        fs::write(&inputs[1], Vec::from_iter(settings.x.iter().flat_map(|x| x.to_ne_bytes())))?;
        for (done, &part) in (1..).zip(&wanted) {
            let series = match chosen.iter().find(|subject| subject.name == part) {
                Some(subject) => measure(subject, &settings, &programs, &inputs, &memory)?,
                None => defaults::measure(&settings)?,
            };
            records::write(&file(part), &series)?;
            eprintln!("{done} of {} after {} s: {part}", wanted.len(), start.elapsed().as_secs());
        }
    }

    let (present, absent): (Vec<&str>, _) = parts.iter().partition(|part| file(part).is_file());
    if present.iter().all(|part| *part == DEFAULTS) {
        return Err(format!("{} has no format's times to draw", kept.display()).into());
    }
    let series: Result<Vec<_>> = present.iter().map(|part| records::read(&file(part))).collect();
    let root = if absent.is_empty() { ROOT } else { SCRATCH };
    publish(
        &Figures { isa, subjects: &subjects, series: series?.concat() },
        &Path::new(root).join("results/matmul"),
        &stem,
    )?;
    if !absent.is_empty() {
        println!("FORMATS=missing measures the rest: {}.", absent.join(", "));
    }
    Ok(())
}

/// The parts that `FORMATS` asks to measure.
fn wanted<'a>(parts: &[&'a str], is_measured: impl Fn(&str) -> bool) -> Result<Vec<&'a str>> {
    let Ok(list) = env::var("FORMATS") else { return Ok(parts.to_vec()) };
    let names = Vec::from_iter(list.split(',').map(str::trim));
    let known = [parts, &["missing", "none"]].concat();
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        return Err(format!("FORMATS has `{name}`, which is none of {}", known.join(", ")).into());
    }
    let is_wanted =
        |part: &&str| names.contains(part) || names.contains(&"missing") && !is_measured(part);
    Ok(parts.iter().copied().filter(is_wanted).collect())
}

impl Settings {
    fn new(isa: Isa, rounds: usize, weight_bytes: usize, memory: &Memory) -> Result<Self> {
        let mut thread_counts = vec![1, default_threads()?];
        thread_counts.dedup();
        let fastest_reads =
            thread_counts.iter().map(|&threads| (threads, memory.fastest(threads, 5).0)).collect();
        Ok(Self {
            isa,
            rounds,
            weight_bytes,
            thread_counts,
            fastest_reads,
            x: subject::activations(),
        })
    }
}

fn measure(
    subject: &Subject,
    settings: &Settings,
    programs: &Programs,
    inputs: &[PathBuf; 2],
    memory: &Memory,
) -> Result<Vec<records::Series>> {
    let (weights, mut series) = (&subject.weights()?, Vec::new());
    fs::write(&inputs[0], &weights.blocks)?;
    for model in &MODELS {
        let shapes = |m: &usize| model.shapes_for(subject.block, *m);
        for batches in BATCHES.chunk_by(|a, b| shapes(a) == shapes(b)) {
            let job = Job { settings, subject, weights, model, shapes: shapes(&batches[0]) };
            series.extend(job.measure(batches, programs, inputs, memory)?);
        }
    }
    Ok(series)
}

fn publish(figures: &Figures, folder: &Path, stem: &str) -> Result<()> {
    fs::create_dir_all(folder)?;
    let (page, lines) =
        (folder.join(format!("{stem}.md")), Path::new(SCRATCH).join(format!("{stem}.jsonl")));
    fs::write(&page, report::page(figures, stem)?)?;
    plot::ratios(figures, &folder.join(format!("{stem}.svg")))?;
    plot::limits(figures, &folder.join(format!("{stem}-limits.svg")))?;
    fs::write(&lines, report::json_lines(figures))?;
    println!("{}\nWritten to {}.", targets::section(figures)?, page.display());
    println!("For reports: nibblesmith db import {}", lines.display());
    Ok(())
}

fn number(name: &str, default: usize) -> Result<usize> {
    let Ok(text) = env::var(name) else { return Ok(default) };
    let number = text.parse::<NonZero<u16>>();
    Ok(number
        .map_err(|_| format!("{name} is a number from 1 to 65535, not `{text}`"))?
        .get()
        .into())
}

/// Four times the last-level cache, or more than any has where the system does not tell.
fn uncached_mib() -> usize {
    let sizes = (0..8).filter_map(|index| {
        let size =
            fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size"));
        size.ok()?.trim().strip_suffix('K')?.parse::<usize>().ok()
    });
    sizes.max().map_or(1024, |kib| (kib / 256).max(64))
}

/// Builds all that `subjects` need, and the search among variants if there is one.
fn build(subjects: &[&Subject], searches: bool, isa: Isa, is_native: bool) -> Result<Programs> {
    let peers = Path::new(SCRATCH).join("ggml");
    let mut ggml = Command::new("bash");
    ggml.arg(Path::new(FOLDER).join("build-ggml")).arg(&peers).arg(if is_native {
        "native"
    } else {
        "avx2"
    });
    let ggml = subjects.iter().any(|subject| subject.is_in_ggml()).then(|| output(&mut ggml));
    let ggml = ggml.transpose()?.map(|path| path.trim().into());

    let mut candle = cargo_build();
    candle.current_dir(Path::new(FOLDER).join("candle")).env("RUSTFLAGS", "-C target-cpu=native");
    candle.arg("--target-dir").arg(peers.join("candle"));
    let needs_candle = is_native && subjects.iter().any(|subject| subject.is_in_candle());
    let candle = needs_candle.then(|| built(&mut candle)).transpose()?;

    let needs_ik = isa == Isa::Avx2 && subjects.iter().any(|subject| subject.may_be_in_ik());
    let ik = python_with(Side::Ik, "import numpy, ik_llama_cpp", needs_ik)?;
    let needs_onnx = subjects.iter().any(|subject| subject.format.is_none());
    let onnx_runtime = python_with(Side::OnnxRuntime, "import onnx, onnxruntime", needs_onnx)?;
    let ours = built(cargo_build().current_dir(ROOT).args(["--bench", "ggml_ours"]))?;

    let mut lists = Vec::new();
    for subject in
        subjects.iter().filter(|subject| subject.format.is_some() && subject.activations == "i8")
    {
        for signature in [subject.signature("i8")?, subject.signature("f32")?] {
            let tile = compiled::space(&signature, isa).default_for(PROMPT).tile;
            lists.push((signature, vec![tile]));
        }
    }
    for subject in defaults::sample().iter().filter(|_| searches) {
        let signature = subject.signature(subject.activations)?;
        let tiles = compiled::space(&signature, isa).tiles().to_vec();
        lists.push((signature, tiles));
    }
    eprintln!("Compiling tiles");
    compiled::compile_ahead(&lists, default_threads()?)?;
    Ok(Programs { ours, ggml, candle, ik, onnx_runtime })
}

/// The interpreter for `peer`, if that is needed and one is named. It must be able to run `imports`.
fn python_with(peer: Side, imports: &str, is_needed: bool) -> Result<Option<OsString>> {
    let python = env::var_os("NIBBLESMITH_PYTHON").filter(|_| is_needed);
    if let Some(python) = &python {
        output(Command::new(python).args(["-c", imports]))?;
    } else if is_needed {
        eprintln!("{} is left out, since NIBBLESMITH_PYTHON is not set", peer.name());
    }
    Ok(python)
}

fn cargo_build() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(["build", "--release", "--message-format", "json-render-diagnostics"]);
    command
}

/// The path of the program that a [`cargo_build`] makes.
fn built(command: &mut Command) -> Result<PathBuf> {
    let program = output(command)?
        .lines()
        .rev()
        .find_map(|line| Some(line.parse::<Value>().ok()?["executable"].as_str()?.into()));
    Ok(program.ok_or("cargo built no program")?)
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output =
        output.map_err(|error| format!("cannot run {:?}: {error}", command.get_program()))?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}
