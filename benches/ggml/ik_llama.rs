//! Times our AVX2 kernels against ik_llama.cpp's, and rewrites `results/ik.md`. Needs Linux.
//!
//! `NIBBLESMITH_PYTHON=python3 cargo bench --bench ik`, with an interpreter that has numpy and
//! ik-llama-cpp-python 0.1.5. `ROUNDS` sets the number of rounds (5). With `FORMATS`, as in
//! `FORMATS=iq2_k,q4_0`, it only prints those.
#![allow(dead_code, reason = "the comparison with ggml uses the rest of these modules")]

mod clock;
mod compiled;
#[path = "../../tests/common/formats.rs"]
mod formats;
mod layer;
mod subject;

use std::error::Error;
use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Write};
use std::num::NonZero;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use compiled::{Kernel, Matrices};
use layer::{PROMPT, Shape};
use nibblesmith::Context;
use nibblesmith::internal::{device, missing_features};
use nibblesmith_dsl::cpu::variant::Isa;
use subject::Subject;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
const SHAPE: Shape = Shape { n: 4096, k: 4096, count: 1 };
/// Each M, and the products in one of its rounds.
const BATCHES: [(usize, usize); 3] = [(1, 32), (16, 8), (PROMPT, 1)];
/// A prime, so that the rows of a panel differ.
const DISTINCT_ROWS: usize = 61;
const WEIGHT_MIB: usize = 128;
/// Formats of ggml's, for which ik_llama.cpp has kernels of its own.
const OF_GGML: [&str; 11] = [
    "q4_0", "q5_0", "q8_0", "q2_k", "q4_k", "q6_k", "iq4_nl", "iq4_xs", "iq2_xxs", "iq3_s", "mxfp4",
];

/// One side's best round at one M, and the relative RMS error of its first outputs.
#[derive(Clone, Copy)]
struct Timing {
    us: f64,
    error: f64,
}

/// For each M, ours and ik_llama.cpp's fastest layout.
struct Row {
    subject: Subject,
    timings: Vec<[Timing; 2]>,
}

/// The process of `ik_bench.py`, which has its protocol.
struct Peer(Child);

fn main() -> Result<()> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let python = env::var("NIBBLESMITH_PYTHON");
    let (Ok(python), true) = (python, missing_features(Isa::Avx2).is_empty()) else {
        eprintln!("skipped: it needs AVX2, and ik-llama-cpp-python in NIBBLESMITH_PYTHON");
        return Ok(());
    };
    let rounds =
        env::var("ROUNDS").map_or(Ok(5), |text| text.parse().map(NonZero::<usize>::get))?;
    let (only, x) = (env::var("FORMATS").ok(), subject::activations());
    let is_wanted =
        |name: &str| only.as_ref().is_none_or(|only| only.split(',').any(|it| it == name));
    let of_ggml = formats::FORMATS.iter().filter(|format| OF_GGML.contains(&format.name));
    let mut tables = Vec::new();
    for formats in [Vec::from_iter(formats::IK), of_ggml.collect()] {
        let wanted = formats.into_iter().filter(|format| is_wanted(format.name));
        let rows = wanted.map(|format| compare(Subject::of(format), &python, &x, rounds));
        tables.push(table(&rows.collect::<Result<Vec<_>>>()?)?);
    }
    let page = page(&tables, rounds);
    print!("{page}");
    if only.is_none() {
        fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("results/ik.md"), page)?;
    }
    Ok(())
}

fn compare(subject: Subject, python: &str, x: &[f32], rounds: usize) -> Result<Row> {
    eprintln!("{}", subject.name);
    let weights = subject.weights_in_rows([DISTINCT_ROWS, SHAPE.k])?;
    let (signature, copies) =
        (subject.signature("i8")?, subject.copies(&[SHAPE], WEIGHT_MIB << 20));
    let kernels = BATCHES.iter().map(|&(m, _)| Kernel::default_for(&signature, Isa::Avx2, m));
    let kernels = kernels.collect::<Result<Vec<_>>>()?;
    let mut ours = Matrices::new((&subject, &weights, x), &kernels[0], &[SHAPE], copies)?;
    let mut context = Context::with_threads(1)?;

    let folder = tempfile::tempdir()?;
    let files = ["rows.bin", "x.bin"].map(|name| folder.path().join(name));
    fs::write(&files[0], &weights.blocks)?;
    fs::write(
        &files[1],
        Vec::from_iter(x[..PROMPT * SHAPE.k].iter().flat_map(|x| x.to_ne_bytes())),
    )?;
    let mut command = Command::new(python);
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/ggml/ik_bench.py"))
        .arg(&subject.name);
    command.args(&files).args([copies, SHAPE.n, SHAPE.k].map(|number| number.to_string()));
    let mut peer = Peer(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let layouts = peer.words()?.split_off(1);

    let mut timings = Vec::new();
    for (&(m, products), kernel) in BATCHES.iter().zip(&kernels) {
        let mut best = [Timing { us: f64::INFINITY, error: f64::NAN }; 2];
        let mut keep = |side: usize, us: f64, outputs: &[f64]| {
            if us < best[side].us {
                best[side] =
                    Timing { us, error: weights.error(SHAPE, x, &outputs[..DISTINCT_ROWS]) };
            }
        };
        // It maps the pages of the output and of the scratch.
        ours.time(&mut context, kernel, m, 1)?;
        for _ in 0..rounds {
            let start = clock::thread_seconds();
            ours.time(&mut context, kernel, m, products)?;
            let us = (clock::thread_seconds() - start) * 1e6 / products as f64;
            keep(0, us, &Vec::from_iter(ours.y[..DISTINCT_ROWS].iter().copied().map(f64::from)));
            for layout in &layouts {
                let answer = peer.ask(&format!("{layout} {m} {products}\n"))?;
                keep(1, answer[0], &answer[1..]);
            }
        }
        timings.push(best);
    }
    Ok(Row { subject, timings })
}

impl Peer {
    fn ask(&mut self, request: &str) -> Result<Vec<f64>> {
        self.0.stdin.as_mut().ok_or("no pipe")?.write_all(request.as_bytes())?;
        self.words()?.iter().map(|word| Ok(word.parse()?)).collect()
    }

    /// It prints one line and then waits, so no more than that is buffered.
    fn words(&mut self) -> Result<Vec<String>> {
        let output = BufReader::new(self.0.stdout.as_mut().ok_or("no pipe")?);
        let line = output.lines().next().ok_or("ik_bench.py ended early")??;
        Ok(line.split(' ').map(String::from).collect())
    }
}

impl Drop for Peer {
    /// Its input ends, and so does it.
    fn drop(&mut self) {
        self.0.wait().ok();
    }
}

fn table(rows: &[Row]) -> Result<String> {
    let mut text = String::from(
        "| format | M = 1 | M = 16 | M = 512 | GB/s, M = 1 | GFLOP/s, M = 512 | error, % | theirs, M = 1 | theirs, M = 512 |\n\
         |---|--:|--:|--:|--:|--:|--:|--:|--:|\n",
    );
    let cell = |ratio: f64| {
        if ratio < 1.0 { format!(" **{ratio:.2}** |") } else { format!(" {ratio:.2} |") }
    };
    let ratio = |[ours, theirs]: &[Timing; 2]| theirs.us / ours.us;
    for Row { subject, timings } in rows {
        let cells = String::from_iter(timings.iter().map(ratio).map(cell));
        let (one, many) = (timings[0], timings[timings.len() - 1]);
        let read = subject.bytes(SHAPE) as f64 / one[0].us / 1e3;
        let product = (2 * PROMPT * SHAPE.weights()) as f64 / many[0].us / 1e3;
        let [ours, first, last] = [many[0], one[1], many[1]].map(|timing| 100.0 * timing.error);
        let name = &subject.name;
        writeln!(
            text,
            "| {name} |{cells} {read:.1} | {product:.0} | {ours:.2} | {first:.2} | {last:.2} |"
        )?;
    }
    let mean = |batch: usize| {
        let logarithms = rows.iter().map(|row| ratio(&row.timings[batch]).ln());
        cell((logarithms.sum::<f64>() / rows.len() as f64).exp())
    };
    if !rows.is_empty() {
        writeln!(
            text,
            "| *geometric mean* |{} | | | | |",
            String::from_iter((0..BATCHES.len()).map(mean))
        )?;
    }
    Ok(text)
}

fn page(tables: &[String], rounds: usize) -> String {
    format!(
        "# Against ik_llama.cpp\n\n\
         Written by `NIBBLESMITH_PYTHON=python3 cargo bench --bench ik` on {} ({}).\n\
         The first three columns are our speed over that of ik_llama.cpp. The aim for its own types is 1 in each\n\
         case, and 1.3 in the geometric mean. Misses of the first are in bold.\n\n\
         ## Its own types\n\n{}\n## Types of ggml\n\n{}\n\
         ## Method\n\n\
         Both sides use AVX2 without VNNI, on one thread, and multiply the same {SHAPE} weights. ik_llama.cpp is the\n\
         build in ik-llama-cpp-python 0.1.5, and gets the faster of its plain and its row-interleaved layout at each M.\n\
         Ours runs its defaults, untuned. At least {WEIGHT_MIB} MiB of weights take turns. Activations are quantized to 8 bits\n\
         within the time. The sides alternate for {rounds} rounds, and each gets its least processor time. GB/s counts the\n\
         file's bytes.\n\n\
         The error is the relative RMS of the first {DISTINCT_ROWS} outputs against sums in `f64` of the same quantized weights.\n\
         Ours is the same at every M, and is that of rounding the activations. For prompts, ik_llama.cpp rounds the\n\
         weights of many types again, and some of its 16-bit sums saturate.\n",
        device().name,
        device().microarchitecture,
        tables[0],
        tables[1],
    )
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}
