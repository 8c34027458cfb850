//! Finished cases, and which of them a report shows.

use nibblesmith_dsl::ir::signature::Op;
use std::collections::HashSet;

use crate::base::machine;
use crate::db::archive::history::{Attempt, Outcome};
use crate::db::archive::records::Problem;
use crate::problem::shape::Shape;
use crate::show::plots::{duration, rounded};

/// Weights that fill less than this may have stayed in a cache. The tuner's default is never less.
const UNCACHED_BYTES: f64 = (64 << 20) as f64;

#[derive(Clone, Copy)]
pub struct Timing<'a> {
    pub attempt: &'a Attempt,
    pub problem: &'a Problem,
    pub outcome: &'a Outcome,
}

/// One of `attempts` for each problem, in reading order: the current winner, or else the newest
/// that finished, or else the newest. Those of an older generator than the newest are left out.
pub fn representatives<'a>(attempts: impl Iterator<Item = &'a Attempt>) -> Vec<&'a Attempt> {
    let mut attempts = Vec::from_iter(attempts);
    let generator = attempts.iter().map(|attempt| attempt.generator).max();
    attempts.sort_by_key(|attempt| {
        attempt.outcome.as_ref().map_or(2, |outcome| u8::from(!outcome.is_best))
    });
    let mut seen = HashSet::new();
    attempts.retain(|attempt| {
        Some(attempt.generator) == generator && seen.insert(order(&attempt.problem))
    });
    attempts.sort_by_key(|attempt| order(&attempt.problem));
    attempts
}

pub fn finished<'a>(attempts: &[&'a Attempt]) -> Vec<Timing<'a>> {
    let timing = |&attempt: &&'a Attempt| {
        Some(Timing { attempt, problem: &attempt.problem, outcome: attempt.outcome.as_ref()? })
    };
    attempts.iter().filter_map(timing).collect()
}

/// Orders sizes so that those of one matrix are neighbours.
pub fn rank(shape: Shape) -> [usize; 3] {
    [shape.n, shape.k, shape.m]
}

pub fn order(problem: &Problem) -> impl Ord + std::hash::Hash + '_ {
    let Problem { scheme, kernel, activations, fingerprint, isa, threads, size } = problem;
    (
        kernel,
        scheme,
        activations,
        fingerprint,
        isa,
        threads,
        rank(size.shape()),
        size.conv().map(String::from),
    )
}

impl Attempt {
    /// The kernel and its mode.
    pub fn series(&self) -> String {
        let op = match self.problem.size.op() {
            Op::Matmul => String::new(),
            other => format!(" {}", other.name()),
        };
        format!("{} {}{op}", self.problem.name(), self.problem.activations)
    }

    /// What times must share to be drawn together.
    pub fn setting(&self) -> String {
        let Problem { isa, threads, .. } = &self.problem;
        match threads {
            _ if self.device.backend != "cpu" => isa.clone(),
            1 => format!("{isa}, 1 thread"),
            _ => format!("{isa}, {threads} threads"),
        }
    }

    pub fn is_busy(&self) -> bool {
        self.outcome.as_ref().is_some_and(|outcome| machine::is_busy(outcome.busy_percent))
    }

    pub fn title(&self) -> String {
        format!("{}, {}, {}", self.series(), self.problem.size, self.setting())
    }
}

impl Timing<'_> {
    pub fn gflops(&self) -> f64 {
        self.problem.size.shape().gflops(self.outcome.median_us)
    }

    /// What a call must move at least: the packed weights, the activations and the output.
    pub fn bytes(&self) -> f64 {
        let element = if self.problem.isa.ends_with("f16") { 2.0 } else { 4.0 };
        let [m, n, _] = self.problem.size.shape().sizes().map(|size| size as f64);
        let inputs = self.problem.size.input_len() as f64;
        let input = if self.problem.activations == "quantized" { 1.0 } else { element };
        self.attempt.packed_bytes + input * inputs + element * m * n
    }

    pub fn may_be_cached(&self) -> bool {
        self.attempt.packed_bytes * self.attempt.copies < UNCACHED_BYTES
    }

    pub fn tooltip(&self) -> String {
        let (time, speed) = (duration(self.outcome.median_us), rounded(self.gflops()));
        let busy = if self.attempt.is_busy() { ", timed on a busy machine" } else { "" };
        format!("{}: {time}, {speed} GFLOP/s, {}{busy}", self.attempt.title(), self.outcome.variant)
    }
}
