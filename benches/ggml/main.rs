//! Builds ggml, tunes our kernels, times the two in alternating rounds, and rewrites
//! `results/ggml.md` and `results/ggml.svg`. The times also go into the tuner's database, for
//! `nibblesmith report`. Needs bash, cmake and a C++ compiler, and a machine that is otherwise idle.
//!
//! `cargo bench --bench ggml`; `ROUNDS` sets the number of rounds (9).

#[path = "../../tuner/src/ceilings/bandwidth.rs"]
mod bandwidth;
mod report;
mod side;
#[path = "../../tuner/src/ceilings/together.rs"]
mod together;

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use nibblesmith::Scheme;
use nibblesmith::formats::{Iq4Nl, Q4_0, Q4K, Q6K, Q8_0};
use nibblesmith::internal::{active_isa, default_threads, missing_features};
use nibblesmith_dsl::variant::Isa;
use serde_json::Value;
use side::Side;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// N and K.
const SIZE: usize = 4096;
const BATCHES: [usize; 4] = [1, 4, 16, 512];
/// Far more than any last-level cache holds.
const WEIGHT_MIB: usize = 1024;
/// Each format's name, and the bytes of a matrix in a file.
const FORMATS: [(&str, usize); 5] = [
    ("q4_0", file_bytes::<Q4_0>()),
    ("q8_0", file_bytes::<Q8_0>()),
    ("q4_k", file_bytes::<Q4K>()),
    ("q6_k", file_bytes::<Q6K>()),
    ("iq4_nl", file_bytes::<Iq4Nl>()),
];

const fn file_bytes<S: Scheme>() -> usize {
    SIZE * SIZE / S::BLOCK * S::BLOCK_BYTES
}

/// One instruction set on one number of threads.
struct Table {
    isa: Isa,
    threads: usize,
    /// GB/s, measured beside each format's M = 1.
    bandwidths: Vec<f64>,
    rows: Vec<Row>,
}

/// The median time of each round, in microseconds.
struct Row {
    format: &'static str,
    file_bytes: usize,
    m: usize,
    variant: String,
    ours: Vec<f64>,
    theirs: Vec<f64>,
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let rounds = std::env::var("ROUNDS")
        .map_or(Ok(9), |rounds| rounds.parse::<std::num::NonZero<usize>>().map(usize::from))?;
    let tuner = build("--package nibblesmith-tuner")?;
    let mut builds = vec![(active_isa()?, "native")];
    if missing_features(Isa::Avx2).is_empty() && builds[0].0 != Isa::Avx2 {
        builds.push((Isa::Avx2, "avx2"));
    }
    let mut thread_counts = vec![1, default_threads()?];
    thread_counts.dedup();

    let mut tables = Vec::new();
    for (isa, flavour) in builds {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ggml");
        let peer = output(
            Command::new("bash").arg(root.join("benches/ggml/build-ggml")).arg(folder).arg(flavour),
        )?;
        for &threads in &thread_counts {
            tables.push(compare(&tuner, peer.trim().as_ref(), isa, threads, rounds)?);
        }
    }
    report::write(&tables, rounds, &root.join("results"))?;
    let lines = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ggml.jsonl");
    std::fs::write(&lines, report::json_lines(&tables))?;
    eprint!("{}", output(Command::new(tuner).args(["db", "import"]).arg(lines))?);
    Ok(())
}

fn compare(tuner: &Path, peer: &Path, isa: Isa, threads: usize, rounds: usize) -> Result<Table> {
    let shapes = BATCHES.map(|m| format!("--shape={m}x{SIZE}x{SIZE}"));
    output(
        Command::new(tuner)
            .args(["tune", &format!("--isa={isa}"), &format!("--threads={threads}")])
            .args(shapes),
    )?;
    // Cargo does not notice that a lock file has appeared.
    File::options().append(true).open("benches/ggml/ours.rs")?.set_modified(SystemTime::now())?;
    let program = build("--package nibblesmith --bench ggml_ours")?;

    let mut table = Table { isa, threads, bandwidths: Vec::new(), rows: Vec::new() };
    for ((format, file_bytes), m) in
        FORMATS.into_iter().flat_map(|format| BATCHES.map(|m| (format, m)))
    {
        // A large batch is bound by arithmetic, and one pass over every copy would be no short round.
        let sizes = [m, SIZE, SIZE, threads, if m > 16 { 0 } else { WEIGHT_MIB }];
        let mut ours =
            Side::start(Command::new(&program).env("NIBBLESMITH_ISA", isa.name()), format, sizes)?;
        let mut theirs = Side::start(&mut Command::new(peer), format, sizes)?;
        for _ in 0..rounds {
            theirs.round()?;
            ours.round()?;
        }
        if m == 1 {
            table.bandwidths.push(bandwidth::measure(WEIGHT_MIB << 20, threads, 3)?);
        }
        let variant = ours.greeting.clone();
        let row =
            Row { format, file_bytes, m, variant, ours: ours.finish()?, theirs: theirs.finish()? };
        eprintln!("{isa}, {threads} threads, {format}, M = {m}: {:.2}x", row.ratio());
        table.rows.push(row);
    }
    Ok(table)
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
    /// The median over the rounds of ggml's time divided by ours.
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
