//! One problem to time, and what came of it.

use std::ptr;

use anyhow::{Result, ensure};
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::panel::{PANEL, PanelLayout};
use serde::Serialize;

use crate::cli::{Activations, Selection, WrongUsage, distinct};
use crate::gpu::GpuLabel;
use crate::hardware::Set;
use crate::kernel::Kernel;
use crate::model::ModelTensor;
use crate::shape::Shape;
use crate::statistics::Summary;
use crate::variant::Variant;
use crate::worker::{Footprint, copies_to_fill};
use crate::{console, machine};

/// From one token at a time to a whole prompt.
const DEFAULT_ROWS: [usize; 5] = [1, 4, 16, 64, 512];
const DEFAULT_SIDE: usize = 4096;

pub struct Case<'a> {
    pub kernel: &'a Kernel,
    pub set: Set<'a>,
    pub threads: usize,
    pub shape: Shape,
    /// Real weights. Without them, synthetic ones are used.
    pub tensor: Option<ModelTensor>,
}

pub struct Finding<'a> {
    pub case: &'a Case<'a>,
    pub case_id: String,
    pub footprint: Footprint,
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
    isa: String,
    variant: String,
    tuned: bool,
    median_us: f64,
    best_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_us: Option<f64>,
    #[serde(flatten)]
    gpu: Option<GpuLabel<'a>>,
    #[serde(flatten)]
    pub bandwidth: Option<Bandwidth>,
}

/// How fast a GPU read the weights, beside how fast it copies.
#[derive(Clone, Copy, Serialize)]
pub struct Bandwidth {
    pub weight_gb_s: f64,
    pub copy_gb_s: f64,
    pub copy_share: f64,
}

impl<'a> Case<'a> {
    /// Every combination that the flags ask for. Cases that share weights are neighbours.
    pub fn all(
        kernels: &'a [Kernel],
        selection: &Selection,
        sets: &[Set<'a>],
        threads: &[usize],
    ) -> Result<Vec<Self>> {
        let mut cases = Vec::new();
        for (kernel, mut shapes) in kernels.iter().zip(fitting_shapes(kernels, selection)?) {
            if selection.shapes.is_empty() {
                shapes = default_shapes(kernel);
            }
            for &set in sets {
                for &shape in &shapes {
                    let case = |&threads| Self { kernel, set, threads, shape, tensor: None };
                    cases.extend(threads.iter().map(case));
                }
            }
        }
        Ok(cases)
    }

    pub fn default_variant(&self) -> Variant {
        match self.set {
            Set::Cpu(isa) => Variant::Cpu(self.kernel.space(isa).default_for(self.shape.m)),
            Set::Gpu(..) => self.candidates()[0],
        }
    }

    /// The variants worth timing, the default first.
    pub fn candidates(&self) -> Vec<Variant> {
        match self.set {
            Set::Cpu(isa) => self
                .kernel
                .space(isa)
                .candidates(self.shape.m)
                .into_iter()
                .map(Variant::Cpu)
                .collect(),
            Set::Gpu(gpu, input) => gpu
                .candidates(&self.kernel.signature, input, self.shape)
                .into_iter()
                .map(Variant::Gpu)
                .collect(),
        }
    }

    /// Whether `variant` would expand more weights at once than a cache of this size can keep
    /// beside the activations, which defeats the point of expanding them.
    pub fn overflows(&self, variant: Variant, cache_bytes: u64) -> bool {
        let Some(variant) = variant.cpu().filter(|variant| variant.tile.expanded) else {
            return false;
        };
        let bytes = match self.kernel.activations() {
            Activations::F32 => 4,
            Activations::I16 | Activations::Quantized => 2,
            Activations::I8 => 1,
        };
        // The driver cuts K into even slabs.
        let slab = self.shape.k / self.shape.k.div_ceil(variant.depth);
        (variant.tile.n * slab * bytes) as u64 > cache_bytes / 2
    }

    /// In proportion to the time of a call. Below four rows, reading the weights takes the time.
    pub fn cost(&self) -> f64 {
        self.shape.multiply_adds() * (4.0 / self.shape.m as f64).max(1.0)
    }

    pub fn shares_weights_with(&self, other: &Self) -> bool {
        ptr::eq(self.kernel, other.kernel)
            && (self.set == other.set || self.set.gpu().is_some())
            && (self.shape.n, self.shape.k) == (other.shape.n, other.shape.k)
    }

    /// Refuses at once what would otherwise end in the system killing a process.
    pub fn require_memory(&self, weight_mib: u64) -> Result<()> {
        let [m, n, k] = self.shape.sizes().map(|size| size as u64);
        let panel_bytes = match self.set {
            Set::Cpu(_) => {
                k / self.kernel.block() as u64
                    * PanelLayout::new(&self.kernel.signature).bytes as u64
            }
            Set::Gpu(..) => Layout::new(&self.kernel.signature).panel_bytes(self.shape.k),
        };
        let packed = n.div_ceil(PANEL as u64) * panel_bytes;
        // The activations count twice, for their prepared copy.
        let tensors = 4 * m * (2 * k + n);
        let needed = packed * copies_to_fill(weight_mib, packed) + tensors;
        let what = format!("{} with --weight-mib {weight_mib}", self.shape);
        let Some(gpu) = self.set.gpu() else { return require_memory(&what, needed) };
        require_memory(&what, if gpu.software { needed } else { packed + tensors })?;
        gpu.require_memory(&what, needed)
    }
}

pub fn default_shapes(kernel: &Kernel) -> Vec<Shape> {
    let k = DEFAULT_SIDE.next_multiple_of(kernel.block());
    DEFAULT_ROWS.map(|m| Shape { m, n: DEFAULT_SIDE, k }).into()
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
    /// Prints a table. Each finding comes with the cells of the command's own `columns`.
    pub fn print_table(columns: &[&str], rows: &[(&Self, Vec<String>)]) -> Result<()> {
        let gpu = rows.first().and_then(|(finding, _)| finding.case.set.gpu());
        let place = if gpu.is_some() { "on" } else { "threads" };
        let header =
            ["kernel", "mode", "MxNxK", place, "variant", "median us", "spread us", "GFLOP/s"];
        let rows = rows.iter().map(|(finding, own)| [&finding.row()[..], own].concat());
        console::print_table(&[&header, columns].concat(), &Vec::from_iter(rows))
    }

    fn row(&self) -> Vec<String> {
        let Self { case, time, .. } = self;
        let (place, digits) = match case.set.gpu() {
            None => (case.threads.to_string(), 1),
            Some(gpu) => (if gpu.software { "software" } else { "GPU" }.into(), 2),
        };
        vec![
            case.kernel.name(),
            case.kernel.activations().name().into(),
            case.shape.to_string(),
            place,
            self.variant.to_string(),
            format!("{:.digits$}", time.median),
            format!("{:.digits$}", time.spread),
            format!("{:.1}", case.shape.gflops(time.median)),
        ]
    }

    pub fn bandwidth(&self, copy_gb_s: f64) -> Bandwidth {
        let weight_gb_s = self.footprint.packed_bytes as f64 / self.time.median / 1e3;
        Bandwidth { weight_gb_s, copy_gb_s, copy_share: weight_gb_s / copy_gb_s }
    }

    pub fn line(&self, tuned: bool) -> Line<'_> {
        let case = self.case;
        Line {
            scheme: &case.kernel.scheme,
            kernel: case.kernel.struct_names(),
            activations: case.kernel.activations().name(),
            shape: case.shape,
            threads: case.threads,
            isa: case.set.name(),
            variant: self.variant.to_string(),
            tuned,
            median_us: to_nanosecond(self.time.median),
            best_us: to_nanosecond(self.time.best),
            default_us: None,
            gpu: case.set.gpu().map(|gpu| gpu.label()),
            bandwidth: None,
        }
    }
}

pub fn to_nanosecond(microseconds: f64) -> f64 {
    (microseconds * 1e3).round() / 1e3
}

#[cfg(test)]
mod tests {
    use nibblesmith_dsl::signature::Mode;
    use nibblesmith_dsl::variant::Isa;

    use super::*;

    #[test]
    fn expanded_weights_may_fill_half_of_the_cache() {
        let overflows = |mode, k, variant: &str| {
            let (kernel, shape) = (&Kernel::of_format("q4_0", mode), Shape { m: 64, n: 64, k });
            let case = Case { kernel, set: Set::Cpu(Isa::Avx2), threads: 1, shape, tensor: None };
            case.overflows(variant.parse().unwrap(), 128 << 10)
        };
        assert!(overflows(Mode::F32, 4096, "avx2_3x32_expanded_k1024"));
        assert!(!overflows(Mode::F32, 4096, "avx2_3x32_expanded_k512"));
        assert!(!overflows(Mode::F32, 512, "avx2_3x32_expanded_k1024"));
        assert!(!overflows(Mode::F32, 4096, "avx2_3x32_direct_k4096"));
        assert!(!overflows(Mode::I8 { group: 32 }, 4096, "avx2_3x32_expanded_k1024"));
    }
}
