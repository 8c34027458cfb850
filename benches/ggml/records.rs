//! The raw measurements, which are kept as JSON lines: a file for each part of the comparison.

use std::fs;
use std::path::Path;

use serde_json::{Value, from_value, json};

use super::Result;
use super::layer::Shape;
use super::rounds::Notes;

/// Whose time a series has. That of a ceiling is the time of the same work at the ceiling's speed.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Ours,
    /// Ours with `f32` activations, where those are not the subject's own.
    OursInF32,
    Ggml,
    Ik,
    Candle,
    OnnxRuntime,
    Read,
    TileLoop,
    Int8Peak,
    FmaPeak,
    /// In a search of every variant: each one's first time, then the rounds of the final.
    Screened,
    Default,
    Best,
}

const NAMES: [(Side, &str); 13] = [
    (Side::Ours, "ours"),
    (Side::OursInF32, "ours in f32"),
    (Side::Ggml, "ggml"),
    (Side::Ik, "ik_llama.cpp"),
    (Side::Candle, "candle"),
    (Side::OnnxRuntime, "ONNX Runtime"),
    (Side::Read, "read"),
    (Side::TileLoop, "tile loop"),
    (Side::Int8Peak, "int8 peak"),
    (Side::FmaPeak, "FMA peak"),
    (Side::Screened, "screened"),
    (Side::Default, "default"),
    (Side::Best, "best"),
];

pub const PEERS: [Side; 4] = [Side::Ggml, Side::Ik, Side::Candle, Side::OnnxRuntime];

impl Side {
    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(side, _)| *side == self).expect("every side is listed").1
    }
}

/// Series of one case were timed in alternation, so their rounds pair up.
#[derive(Clone, PartialEq)]
pub struct Case {
    pub subject: String,
    pub model: String,
    pub shapes: Vec<Shape>,
    pub m: usize,
    pub threads: usize,
}

#[derive(Clone)]
pub struct Series {
    pub case: Case,
    pub side: Side,
    pub notes: Notes,
    /// For each round, each shape's microseconds.
    pub rounds: Vec<Vec<f64>>,
    /// How many bytes of weights took turns.
    pub weight_bytes: usize,
}

impl Series {
    /// The microseconds of each round: of a layer, or of one of its shapes.
    pub fn times(&self, shape: Option<usize>) -> Vec<f64> {
        let weighted = |(time, shape): (&f64, &Shape)| time * shape.count as f64;
        let layer = |times: &[f64]| times.iter().zip(&self.case.shapes).map(weighted).sum();
        self.rounds.iter().map(|times| shape.map_or_else(|| layer(times), |at| times[at])).collect()
    }

    /// Its speed over that of `other`, as the median of the rounds.
    pub fn speed_over(&self, other: &Self, shape: Option<usize>) -> f64 {
        let pairs = other.times(shape).into_iter().zip(self.times(shape));
        median(pairs.map(|(theirs, ours)| theirs / ours))
    }

    fn to_json(&self) -> Value {
        let Self { case, side, notes, rounds, weight_bytes } = self;
        let shapes =
            Vec::from_iter(case.shapes.iter().map(|shape| [shape.n, shape.k, shape.count]));
        json!({
            "subject": case.subject, "model": case.model, "shapes": shapes, "m": case.m,
            "threads": case.threads, "side": side.name(), "detail": notes.detail,
            "error": notes.error, "shortened": notes.is_shortened, "rounds_us": rounds,
            "weight_bytes": weight_bytes,
        })
    }

    fn parse(line: &str) -> Result<Self> {
        let object: Value = line.parse()?;
        let field = |name: &str| object[name].clone();
        let shapes: Vec<[usize; 3]> = from_value(field("shapes"))?;
        Ok(Self {
            case: Case {
                subject: from_value(field("subject"))?,
                model: from_value(field("model"))?,
                shapes: shapes.into_iter().map(|[n, k, count]| Shape { n, k, count }).collect(),
                m: from_value(field("m"))?,
                threads: from_value(field("threads"))?,
            },
            side: NAMES.iter().find(|(_, name)| object["side"] == *name).ok_or("unknown side")?.0,
            notes: Notes {
                detail: from_value(field("detail"))?,
                error: from_value(field("error"))?,
                is_shortened: from_value(field("shortened"))?,
            },
            rounds: from_value(field("rounds_us"))?,
            weight_bytes: from_value(field("weight_bytes"))?,
        })
    }
}

/// Replaces the file at once, so that it is never half written.
pub fn write(path: &Path, series: &[Series]) -> Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, String::from_iter(series.iter().map(|one| format!("{}\n", one.to_json()))))?;
    Ok(fs::rename(draft, path)?)
}

pub fn read(path: &Path) -> Result<Vec<Series>> {
    let series: Result<_> = fs::read_to_string(path)?.lines().map(Series::parse).collect();
    Ok(series.map_err(|error| format!("{}: {error}", path.display()))?)
}

/// NaN if there are none.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    let len = sorted.len();
    if len == 0 { f64::NAN } else { (sorted[(len - 1) / 2] + sorted[len / 2]) / 2.0 }
}
