//! One problem to time, and what came of it.

use std::ptr;

use anyhow::{Result, ensure};
use nibblesmith_dsl::panel::{PANEL, PanelLayout};
use nibblesmith_dsl::variant::{Isa, Variant};
use serde::Serialize;

use crate::cli::{Selection, WrongUsage, distinct};
use crate::kernel::Kernel;
use crate::shape::Shape;
use crate::statistics::Summary;
use crate::worker::{ModelTensor, copies_to_fill};
use crate::{console, machine};

/// From one token at a time to a whole prompt.
const DEFAULT_ROWS: [usize; 5] = [1, 4, 16, 64, 512];
const DEFAULT_SIDE: usize = 4096;

pub struct Case<'a> {
    pub kernel: &'a Kernel,
    pub isa: Isa,
    pub threads: usize,
    pub shape: Shape,
    /// Real weights. Without them, synthetic ones are used.
    pub tensor: Option<ModelTensor>,
}

pub struct Finding<'a> {
    pub case: &'a Case<'a>,
    pub case_id: String,
    pub variant: Variant,
    pub time: Summary,
    /// The default's median at the same moments, if it ran.
    pub default_us: Option<f64>,
    /// Candidates that the time did not reach.
    pub untimed: usize,
}

/// A finding as `--json` prints it.
#[derive(Serialize)]
pub struct Line<'a> {
    scheme: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernel: Option<String>,
    activations: &'static str,
    #[serde(flatten)]
    shape: Shape,
    threads: usize,
    isa: &'static str,
    variant: String,
    tuned: bool,
    median_us: f64,
    best_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_us: Option<f64>,
}

impl<'a> Case<'a> {
    /// Every combination that the flags ask for. Cases that share weights are neighbours.
    pub fn all(
        kernels: &'a [Kernel],
        selection: &Selection,
        isas: &[Isa],
        threads: &[usize],
    ) -> Result<Vec<Self>> {
        let mut cases = Vec::new();
        for (kernel, mut shapes) in kernels.iter().zip(fitting_shapes(kernels, selection)?) {
            if selection.shapes.is_empty() {
                let k = DEFAULT_SIDE.next_multiple_of(kernel.block());
                shapes = DEFAULT_ROWS.map(|m| Shape { m, n: DEFAULT_SIDE, k }).into();
            }
            for &isa in isas {
                for &shape in &shapes {
                    let case = |&threads| Self { kernel, isa, threads, shape, tensor: None };
                    cases.extend(threads.iter().map(case));
                }
            }
        }
        Ok(cases)
    }

    pub fn default_variant(&self) -> Variant {
        self.kernel.space(self.isa).default_for(self.shape.m)
    }

    /// The variants worth timing, the default first.
    pub fn candidates(&self) -> Vec<Variant> {
        self.kernel.space(self.isa).candidates(self.shape.m)
    }

    pub fn shares_weights_with(&self, other: &Self) -> bool {
        ptr::eq(self.kernel, other.kernel)
            && (self.isa, self.shape.n, self.shape.k) == (other.isa, other.shape.n, other.shape.k)
    }

    /// Refuses at once what would otherwise end in the system killing a process.
    pub fn require_memory(&self, weight_mib: u64) -> Result<()> {
        let [m, n, k] = self.shape.sizes().map(|size| size as u64);
        let block_bytes = PanelLayout::new(&self.kernel.signature).bytes as u64;
        let packed = n.div_ceil(PANEL as u64) * (k / self.kernel.block() as u64) * block_bytes;
        // The activations count twice, for the driver's prepared copy.
        let needed = packed * copies_to_fill(weight_mib, packed) + 4 * m * (2 * k + n);
        require_memory(&format!("{} with --weight-mib {weight_mib}", self.shape), needed)
    }
}

pub fn require_memory(what: &str, needed: u64) -> Result<()> {
    let memory = machine::memory().unwrap_or(u64::MAX);
    let (needed_mib, memory_mib) = (needed >> 20, memory >> 20);
    let complaint = format!("{what} needs {needed_mib} MiB, and this machine has {memory_mib}");
    ensure!(needed <= memory, WrongUsage(complaint));
    Ok(())
}

/// For each kernel, the shapes of `--shape` that it can have. A shape must fit every scheme
/// that was named, and otherwise at least one.
pub fn fitting_shapes(kernels: &[Kernel], selection: &Selection) -> Result<Vec<Vec<Shape>>> {
    let fits = |kernel: &Kernel, shape: &Shape| shape.k.is_multiple_of(kernel.block());
    let shapes = distinct(selection.shapes.iter().copied());
    for shape in &shapes {
        let may_skip =
            selection.schemes.is_empty() && kernels.iter().any(|kernel| fits(kernel, shape));
        for misfit in kernels.iter().filter(|kernel| !fits(kernel, shape)) {
            let (k, block, scheme) = (shape.k, misfit.block(), &misfit.scheme);
            let reason = format!("K = {k} is not a multiple of {scheme}'s block of {block}");
            ensure!(may_skip, WrongUsage(reason));
            console::note(format_args!("note: {reason}, so it skips {shape}"));
        }
    }
    let fitting = |kernel| shapes.iter().copied().filter(|shape| fits(kernel, shape)).collect();
    Ok(kernels.iter().map(fitting).collect())
}

impl Finding<'_> {
    pub fn header(last: &str) -> [&str; 9] {
        ["kernel", "mode", "MxNxK", "threads", "variant", "median us", "spread us", "GFLOP/s", last]
    }

    /// Its row of a table, whose last column is the command's own.
    pub fn row(&self, last: String) -> Vec<String> {
        let Self { case, time, .. } = self;
        vec![
            case.kernel.name(),
            case.kernel.activations().name().into(),
            case.shape.to_string(),
            case.threads.to_string(),
            self.variant.to_string(),
            format!("{:.1}", time.median),
            format!("{:.1}", time.spread),
            format!("{:.1}", case.shape.gflops(time.median)),
            last,
        ]
    }

    pub fn line(&self, tuned: bool) -> Line<'_> {
        let case = self.case;
        Line {
            scheme: &case.kernel.scheme,
            kernel: case.kernel.struct_names(),
            activations: case.kernel.activations().name(),
            shape: case.shape,
            threads: case.threads,
            isa: case.isa.name(),
            variant: self.variant.to_string(),
            tuned,
            median_us: to_nanosecond(self.time.median),
            best_us: to_nanosecond(self.time.best),
            default_us: None,
        }
    }
}

pub fn to_nanosecond(microseconds: f64) -> f64 {
    (microseconds * 1e3).round() / 1e3
}
