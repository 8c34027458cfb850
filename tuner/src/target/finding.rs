//! What came of timing a case, and how commands print it.

use anyhow::Result;
use serde::Serialize;

use super::case::Case;
use super::gpu::GpuLabel;
use super::worker::Footprint;
use crate::base::statistics::Summary;
use crate::base::{console, machine};
use crate::problem::size::Size;
use crate::problem::variant::Variant;

#[derive(Clone)]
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
    /// How much of the processors other programs took. A real GPU's times leave the host out.
    pub busy_percent: Option<f64>,
}

/// A finding as `--json` prints it.
#[derive(Serialize)]
pub struct Line<'a> {
    scheme: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernel: Option<String>,
    activations: &'static str,
    #[serde(flatten)]
    size: Size,
    threads: usize,
    isa: String,
    variant: String,
    tuned: bool,
    median_us: f64,
    best_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    busy_percent: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    busy: Option<bool>,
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

impl Finding<'_> {
    /// Prints a table. Each finding comes with the cells of the command's own `columns`.
    pub fn print_table(columns: &[&str], rows: &[(&Self, Vec<String>)]) -> Result<()> {
        let place = rows.first().map_or("threads", |(it, _)| it.case.backend.place(it.case).0);
        let header =
            ["kernel", "mode", "size", place, "variant", "median us", "spread us", "GFLOP/s"];
        let mut header = [&header, columns].concat();
        let has_busy = rows.iter().any(|(finding, _)| finding.is_busy());
        header.extend(has_busy.then_some("machine"));
        let rows = rows.iter().map(|(finding, own)| {
            let mut cells = [&finding.row()[..], own].concat();
            cells.extend(has_busy.then(|| match finding.busy_percent {
                Some(percent) if finding.is_busy() => format!("busy ({percent:.0}%)"),
                _ => "quiet".into(),
            }));
            cells
        });
        console::print_table(&header, &Vec::from_iter(rows))
    }

    pub fn is_busy(&self) -> bool {
        machine::is_busy(self.busy_percent)
    }

    fn row(&self) -> Vec<String> {
        let Self { case, time, .. } = self;
        let (_, place, digits) = case.backend.place(case);
        vec![
            case.kernel.title(),
            case.kernel.activations().name().into(),
            case.size.to_string(),
            place,
            case.name_of(self.variant),
            format!("{:.digits$}", time.median),
            format!("{:.digits$}", time.spread),
            format!("{:.1}", case.shape().gflops(time.median)),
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
            size: case.size,
            threads: case.threads,
            isa: case.backend.set_name(),
            variant: case.name_of(self.variant),
            tuned,
            median_us: to_nanosecond(self.time.median),
            best_us: to_nanosecond(self.time.best),
            default_us: None,
            busy_percent: self.busy_percent,
            busy: self.busy_percent.map(|_| self.is_busy()),
            gpu: case.backend.label(),
            bandwidth: None,
        }
    }
}

pub fn to_nanosecond(microseconds: f64) -> f64 {
    (microseconds * 1e3).round() / 1e3
}
