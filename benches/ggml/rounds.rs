//! Times one format on one model's shapes, with every side and ceiling in alternating rounds.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nibblesmith::Context;
use nibblesmith_tuner::roofline::bandwidth::Memory;

use super::compiled::{Kernel, Matrices};
use super::layer::{Model, PROMPT, Shape};
use super::records::{Case, PEERS, Series, Side, median};
use super::side::Program;
use super::subject::{Subject, Weights};
use super::{Result, Settings};

/// A side's round is as many layers as take this long, and at least one.
const ROUND_US: f64 = 6e3;
/// Quick cases get more than the least number of rounds: up to this many more, within this time.
pub const EXTRA_ROUNDS: usize = 4;
const CASE_TIME: Duration = Duration::from_millis(400);
/// A layout that takes this much longer than another in the first round is left at that.
const HOPELESS: f64 = 1.3;
/// More than that of any side's rounding, so a side with this error computes something else.
const WRONG: f64 = 0.05;

/// With more rows than this, no kernel waits only for memory.
const STREAMED_ROWS: usize = 2;

/// One format on one model's shapes.
pub struct Job<'a> {
    pub settings: &'a Settings,
    pub subject: &'a Subject,
    pub weights: &'a Weights,
    pub model: &'a Model,
    pub shapes: Vec<Shape>,
}

#[derive(Clone, Default)]
pub struct Notes {
    /// A peer's version, a variant, or a loop's instructions.
    pub detail: String,
    /// Relative RMS.
    pub error: Option<f64>,
    /// Whether it multiplied by fewer rows of weights, and its times were scaled up.
    pub is_shortened: bool,
}

pub trait Timer {
    /// Called before the rounds of a case, with one thread first.
    fn start_case(&mut self, m: usize, threads: usize) -> Result<Notes>;

    /// Each shape's microseconds.
    fn round(&mut self, m: usize, threads: usize) -> Result<Vec<f64>>;
}

/// The programs that were built.
pub struct Programs {
    pub ours: PathBuf,
    pub ggml: Option<PathBuf>,
    pub candle: Option<PathBuf>,
    /// Interpreters that have these peers.
    pub ik: Option<OsString>,
    pub onnx_runtime: Option<OsString>,
}

/// A closure that measures each shape's time at the machine's limit, on some threads.
struct Ceiling<F>(String, F);

/// Our default tile for `f32` activations.
struct InF32<'a> {
    job: &'a Job<'a>,
    kernel: Kernel,
    matrices: Matrices<'a>,
    /// One for each number of threads.
    contexts: BTreeMap<usize, Context>,
}

type Timers<'a> = Vec<(Side, Box<dyn Timer + 'a>)>;

pub fn layers_in_round(layer_us: f64, copies: usize) -> usize {
    ((ROUND_US / layer_us) as usize).clamp(1, copies)
}

impl<'a> Job<'a> {
    /// `files` have the blocks and the activations.
    pub fn measure(
        &self,
        batches: &[usize],
        programs: &Programs,
        files: &[PathBuf; 2],
        memory: &Memory,
    ) -> Result<Vec<Series>> {
        let mut timers: Timers = Vec::new();
        for (side, command) in self.commands(programs) {
            if let Some(program) = Program::start(side, command, self, files, batches[0])? {
                timers.push((side, Box::new(program)));
            }
        }
        let (mut all, programs) = (Vec::new(), timers.len());
        for &m in batches {
            timers.truncate(programs);
            if m <= STREAMED_ROWS {
                timers.push((Side::Read, self.read_ceiling(memory)));
            } else if m == PROMPT && self.subject.format.is_some() {
                timers.extend(self.prompt_timers()?);
            }
            all.extend(self.alternate(&mut timers, m)?);
        }
        Ok(all)
    }

    pub fn series(&self, side: Side, m: usize, threads: usize, notes: Notes) -> Series {
        let (subject, model) = (self.subject.name.clone(), self.model.name.into());
        let case = Case { subject, model, shapes: self.shapes.clone(), m, threads };
        Series { case, side, notes, rounds: Vec::new(), weight_bytes: self.settings.weight_bytes }
    }

    pub fn inputs(&self) -> (&'a Subject, &'a Weights, &'a [f32]) {
        (self.subject, self.weights, &self.settings.x)
    }

    fn commands(&self, programs: &Programs) -> Vec<(Side, Vec<OsString>)> {
        let mut commands = vec![(Side::Ours, vec![programs.ours.clone().into()])];
        if let Some(ggml) = programs.ggml.as_ref().filter(|_| self.subject.is_in_ggml()) {
            commands.extend(
                ["0", "1", "2"].map(|layout| (Side::Ggml, vec![ggml.into(), layout.into()])),
            );
        }
        if let Some(candle) = programs.candle.as_ref().filter(|_| self.subject.is_in_candle()) {
            commands.push((Side::Candle, vec![candle.into()]));
        }
        if let Some(python) = programs.ik.as_ref().filter(|_| self.subject.may_be_in_ik()) {
            let script = Path::new(super::FOLDER).join("ik_bench.py");
            let command = |layout: &str| vec![python.into(), script.clone().into(), layout.into()];
            commands.extend(["0", "1"].map(|layout| (Side::Ik, command(layout))));
        }
        if let Some(python) =
            programs.onnx_runtime.as_ref().filter(|_| self.subject.format.is_none())
        {
            let script = Path::new(super::FOLDER).join("onnx_runtime.py");
            commands.push((Side::OnnxRuntime, vec![python.into(), script.into()]));
        }
        commands
    }

    fn read_ceiling(&'a self, memory: &'a Memory) -> Box<dyn Timer + 'a> {
        Box::new(Ceiling(String::new(), move |threads| {
            let speed = memory.gb_per_s(self.settings.fastest_reads[&threads], threads) * 1e3;
            self.shapes.iter().map(|&shape| self.subject.bytes(shape) as f64 / speed).collect()
        }))
    }

    /// The arithmetic ceilings, and `f32` activations.
    fn prompt_timers(&'a self) -> Result<Timers<'a>> {
        let kernel = |activations| {
            Kernel::default_for(&self.subject.signature(activations)?, self.settings.isa, PROMPT)
        };
        let (mut timers, is_integer): (Timers, _) = (Vec::new(), self.subject.activations == "i8");
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        if is_integer && self.settings.isa.architecture().is_some() {
            let tile = super::tile_loop::TileLoop::new(self, &kernel("i8")?)?;
            let mix = tile.mix.clone();
            timers
                .push((Side::TileLoop, self.arithmetic(mix, move |threads| tile.gflops(threads))));
        }
        #[cfg(target_arch = "x86_64")]
        if let Some([int8, fma]) = nibblesmith_tuner::roofline::peak::Peak::of(self.settings.isa) {
            for (side, peak) in [(Side::Int8Peak, int8), (Side::FmaPeak, fma)] {
                timers.push((
                    side,
                    self.arithmetic(String::new(), move |threads| peak.gflops(threads)),
                ));
            }
        }
        if is_integer {
            let kernel = kernel("f32")?;
            let copies = self.subject.copies(&self.shapes, self.settings.weight_bytes);
            let matrices = Matrices::new(self.inputs(), &kernel, &self.shapes, copies)?;
            let contexts = BTreeMap::new();
            timers
                .push((Side::OursInF32, Box::new(InF32 { job: self, kernel, matrices, contexts })));
        }
        Ok(timers)
    }

    #[cfg(target_arch = "x86_64")]
    fn arithmetic(
        &'a self,
        detail: String,
        gflops: impl Fn(usize) -> f64 + 'a,
    ) -> Box<dyn Timer + 'a> {
        Box::new(Ceiling(detail, move |threads| {
            let speed = gflops(threads) * 1e3;
            self.shapes.iter().map(|shape| (2 * PROMPT * shape.weights()) as f64 / speed).collect()
        }))
    }

    /// One series for each side and number of threads.
    fn alternate(&self, timers: &mut Timers, m: usize) -> Result<Vec<Series>> {
        let counts = &self.settings.thread_counts;
        // Two threads against one and against all are figures of their own.
        let needs_two = counts.last() > Some(&2);
        let mut lanes = Vec::new();
        for &threads in counts.iter().chain(needs_two.then_some(&2)) {
            for (index, (side, timer)) in timers.iter_mut().enumerate() {
                if !counts.contains(&threads) && *side != Side::Ours {
                    continue;
                }
                let notes = timer.start_case(m, threads)?;
                if let Some(error) = notes.error.filter(|error| error.is_nan() || *error > WRONG) {
                    let (name, format) = (side.name(), &self.subject.name);
                    let fault =
                        format!("{name} has an error of {error:.2} for {format} at M = {m}");
                    if !PEERS.contains(side) {
                        return Err(fault.into());
                    }
                    eprintln!("{fault}, and is left out");
                } else {
                    lanes.push((index, self.series(*side, m, threads, notes)));
                }
            }
        }
        let start = Instant::now();
        for round in 0..self.settings.rounds + EXTRA_ROUNDS {
            let is_extra = round >= self.settings.rounds;
            if is_extra && start.elapsed() > CASE_TIME {
                break;
            }
            for (index, series) in &mut lanes {
                // It is the slowest of all, and a large layer's time varies little.
                let rests =
                    series.side == Side::OursInF32 && round > 1 && start.elapsed() > CASE_TIME;
                if !rests {
                    #[cfg(target_os = "linux")]
                    let _pinned = (series.case.threads == 1)
                        .then(|| super::pinned::Pinned::process(std::process::id()));
                    series.rounds.push(timers[*index].1.round(m, series.case.threads)?);
                }
            }
            if round == 0 {
                let first = lanes.clone();
                lanes.retain(|(_, own)| !first.iter().any(|(_, other)| outruns(other, own)));
            }
        }
        Ok(fastest_layouts(lanes.into_iter().map(|(_, series)| series)))
    }
}

fn are_layouts(a: &Series, b: &Series) -> bool {
    a.side == b.side && a.case == b.case
}

/// Whether `other` is another layout that is much faster on every shape.
fn outruns(other: &Series, own: &Series) -> bool {
    let is_far_ahead = |shape| other.speed_over(own, Some(shape)) > HOPELESS;
    are_layouts(other, own) && (0..own.case.shapes.len()).all(is_far_ahead)
}

/// Joins a peer's layouts into one series, in which each shape has its fastest.
fn fastest_layouts(all: impl Iterator<Item = Series>) -> Vec<Series> {
    let mut joined: Vec<Series> = Vec::new();
    for series in all {
        let Some(best) = joined.iter_mut().find(|best| are_layouts(best, &series)) else {
            joined.push(series);
            continue;
        };
        let shapes = series.case.shapes.len();
        for shape in 0..shapes {
            if median(series.times(Some(shape))) < median(best.times(Some(shape))) {
                best.rounds.iter_mut().zip(&series.rounds).for_each(|(a, b)| a[shape] = b[shape]);
                best.notes.is_shortened |= series.notes.is_shortened;
                if shape == shapes - 1 {
                    best.notes.error = series.notes.error;
                }
            }
        }
    }
    joined
}

impl<F: Fn(usize) -> Vec<f64>> Timer for Ceiling<F> {
    fn start_case(&mut self, _: usize, _: usize) -> Result<Notes> {
        Ok(Notes { detail: self.0.clone(), ..Notes::default() })
    }

    fn round(&mut self, _: usize, threads: usize) -> Result<Vec<f64>> {
        Ok(self.1(threads))
    }
}

impl Timer for InF32<'_> {
    fn start_case(&mut self, _: usize, threads: usize) -> Result<Notes> {
        self.contexts.insert(threads, Context::with_threads(threads)?);
        self.round(1, threads)?;
        let Job { weights, shapes, settings, .. } = self.job;
        let last = shapes[shapes.len() - 1];
        let outputs = Vec::from_iter(self.matrices.y[..last.n].iter().copied().map(f64::from));
        let error = Some(weights.error(last, &settings.x, &outputs));
        Ok(Notes { detail: self.kernel.variant.to_string(), error, is_shortened: false })
    }

    fn round(&mut self, m: usize, threads: usize) -> Result<Vec<f64>> {
        let context = self.contexts.get_mut(&threads).ok_or("the case was not started")?;
        self.matrices.warm_up(context, &self.kernel, m)?;
        self.matrices.time(context, &self.kernel, m, 1)
    }
}
