//! Times our kernels against ggml's and ONNX Runtime's in alternating rounds, and rewrites
//! `results/ggml.md` and `results/ggml.svg`. It builds ggml, which needs bash, cmake and a C++
//! compiler, and wants a machine that is otherwise idle.
//!
//! `cargo bench --bench ggml`, with any of these in the environment:
//! - `NIBBLESMITH_PYTHON`: an interpreter that has `onnx` and `onnxruntime`, or that peer is left out.
//! - `FORMATS=q4_k,nbits_32_i8`: only these. The results then go to a temporary folder.
//! - `TUNE=1`: tunes ggml's formats first, which takes far longer, and adds the times to the
//!   tuner's database for `nibblesmith report`.
//! - `ROUNDS` (5) and `WEIGHT_MIB` (1024, far more than any last-level cache holds).

#[path = "../../tuner/src/ceilings/bandwidth.rs"]
mod bandwidth;
#[path = "../../tests/common/formats.rs"]
mod formats;
mod plot;
mod report;
mod side;
mod subject;
#[path = "../../tuner/src/ceilings/together.rs"]
mod together;

use std::error::Error;
use std::fs::File;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use nibblesmith::internal::{active_isa, default_threads, missing_features};
use nibblesmith_dsl::variant::Isa;
use serde_json::Value;
use side::Side;
use subject::{Peer, Subject};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// N and K.
const SIZE: usize = 4096;
const BATCHES: [usize; 3] = [1, 16, 512];
/// No round of a case starts later than this. Some of ggml's products take seconds.
const CASE_TIME: Duration = Duration::from_secs(6);
/// Subjects between two measurements of the read bandwidth.
const BANDWIDTH_INTERVAL: usize = 12;

struct Settings {
    rounds: usize,
    weight_mib: usize,
    thread_counts: Vec<usize>,
}

/// One instruction set on one number of threads.
struct Table {
    isa: Isa,
    threads: usize,
    /// GB/s, measured now and then between the subjects.
    bandwidths: Vec<f64>,
    /// Each subject at each of the batches.
    rows: Vec<Row>,
}

/// The median time of each round, in microseconds.
struct Row {
    subject: Subject,
    /// With its version.
    peer: String,
    is_tuned: bool,
    m: usize,
    ours: Vec<f64>,
    theirs: Vec<f64>,
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let mut thread_counts = vec![1, default_threads()?];
    thread_counts.dedup();
    let (rounds, weight_mib) = (number("ROUNDS", 5)?, number("WEIGHT_MIB", 1024)?);
    let settings = Settings { rounds, weight_mib, thread_counts };
    let (subjects, is_everything) = subject::selected()?;
    let tunes = std::env::var_os("TUNE").is_some_and(|tune| tune != "0");
    let tuner = tunes.then(|| build("--package nibblesmith-tuner")).transpose()?;
    let mut builds = vec![(active_isa()?, "native")];
    if missing_features(Isa::Avx2).is_empty() && builds[0].0 != Isa::Avx2 {
        builds.push((Isa::Avx2, "avx2"));
    }

    let (root, scratch) =
        (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let mut tables = Vec::new();
    for (isa, flavour) in builds {
        // ONNX Runtime cannot be held to a lesser instruction set.
        let runs = |subject: &&Subject| subject.peer == Peer::Ggml || flavour == "native";
        let subjects: Vec<&Subject> = subjects.iter().filter(runs).collect();
        if let Some(tuner) = &tuner {
            tune(tuner, isa, &subjects, &settings)?;
        }
        let script = root.join("benches/ggml/build-ggml");
        let ggml = output(Command::new("bash").arg(script).arg(scratch.join("ggml")).arg(flavour))?;
        tables.extend(compare(ggml.trim().as_ref(), isa, &subjects, &settings)?);
    }
    tables.retain(|table| !table.rows.is_empty());
    let folder = if is_everything { root.join("results") } else { scratch.join("results") };
    std::fs::create_dir_all(&folder)?;
    let page = report::page(&tables, &settings)?;
    std::fs::write(folder.join("ggml.md"), &page)?;
    plot::draw(&tables, &folder.join("ggml.svg"))?;
    let lines = scratch.join("ggml.jsonl");
    std::fs::write(&lines, report::json_lines(&tables))?;
    println!("{page}\nWritten to {}.", folder.display());
    match tuner {
        Some(tuner) => print!("{}", output(Command::new(tuner).args(["db", "import"]).arg(lines))?),
        None => println!("For reports: nibblesmith db import {}", lines.display()),
    }
    Ok(())
}

fn number(name: &str, default: usize) -> Result<usize> {
    let Ok(text) = std::env::var(name) else { return Ok(default) };
    let number = text.parse::<NonZero<usize>>();
    Ok(number.map_err(|_| format!("{name} is a positive number, not `{text}`"))?.get())
}

fn tune(tuner: &Path, isa: Isa, subjects: &[&Subject], settings: &Settings) -> Result<()> {
    for subject in subjects.iter().filter(|subject| subject.peer == Peer::Ggml) {
        for threads in &settings.thread_counts {
            let mut command = Command::new(tuner);
            command.args(["tune", "--scheme", &subject.name, "--isa", isa.name()]);
            command.arg(format!("--threads={threads}"));
            output(command.args(BATCHES.map(|m| format!("--shape={m}x{SIZE}x{SIZE}"))))?;
        }
    }
    // Cargo does not notice that a lock file has appeared.
    Ok(File::options().append(true).open("benches/ggml/ours.rs")?.set_modified(SystemTime::now())?)
}

/// A table for each number of threads.
fn compare(
    ggml: &Path,
    isa: Isa,
    subjects: &[&Subject],
    settings: &Settings,
) -> Result<Vec<Table>> {
    let program = build("--bench ggml_ours")?;
    let table = |&threads| Table { isa, threads, bandwidths: Vec::new(), rows: Vec::new() };
    let mut tables: Vec<Table> = settings.thread_counts.iter().map(table).collect();
    let sizes = [SIZE, SIZE, settings.weight_mib];
    for (index, &subject) in subjects.iter().enumerate() {
        if index.is_multiple_of(BANDWIDTH_INTERVAL) {
            for Table { threads, bandwidths, .. } in &mut tables {
                bandwidths.push(bandwidth::measure(settings.weight_mib << 20, *threads, 3)?);
            }
        }
        let mut ours = Side::start(
            Command::new(&program).env("NIBBLESMITH_ISA", isa.name()),
            &subject.name,
            sizes,
        )?;
        let mut theirs = Side::start(&mut subject.peer.command(ggml), &subject.name, sizes)?;
        for Table { threads, rows, .. } in &mut tables {
            for m in BATCHES {
                let mut start = None;
                for _ in 0..settings.rounds {
                    theirs.round(m, *threads)?;
                    ours.round(m, *threads)?;
                    // From the end of the first, in which a side may have set things up.
                    if start.get_or_insert_with(Instant::now).elapsed() > CASE_TIME {
                        break;
                    }
                }
                let row = Row {
                    subject: subject.clone(),
                    peer: subject.peer.name(&theirs.greeting),
                    is_tuned: ours.greeting == "tuned",
                    m,
                    ours: ours.take_rounds()?,
                    theirs: theirs.take_rounds()?,
                };
                eprintln!(
                    "{isa}, {threads} threads, {}, M = {m}: {:.2}x",
                    subject.name,
                    row.ratio()
                );
                rows.push(row);
            }
        }
    }
    Ok(tables)
}

impl Table {
    fn title(&self) -> String {
        format!("{}, {} thread{}", self.isa, self.threads, if self.threads == 1 { "" } else { "s" })
    }
}

/// Builds the program that `selection` names, and returns its path.
fn build(selection: &str) -> Result<PathBuf> {
    let arguments = format!("build --release --message-format json-render-diagnostics {selection}");
    let messages = output(Command::new(env!("CARGO")).args(arguments.split(' ')))?;
    let program = messages
        .lines()
        .rev()
        .find_map(|line| Some(line.parse::<Value>().ok()?["executable"].as_str()?.into()));
    Ok(program.ok_or("cargo built no program")?)
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

impl Row {
    /// The median over the rounds of the peer's time divided by ours.
    fn ratio(&self) -> f64 {
        median(
            &self
                .theirs
                .iter()
                .zip(&self.ours)
                .map(|(theirs, ours)| theirs / ours)
                .collect::<Vec<_>>(),
        )
    }
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}
