//! The end of `tune MODEL`: the time per token, and what it leaves out.

use anyhow::Result;
use serde::Serialize;

use super::{Model, STAGES};
use crate::case::{Finding, to_nanosecond};
use crate::cli::distinct;
use crate::console;
use crate::gpu::GpuLabel;
use crate::hardware::Set;

/// Matmul time per token.
#[derive(Serialize)]
struct Total<'a> {
    stage: &'static str,
    threads: usize,
    isa: String,
    default_us: Option<f64>,
    tuned_us: f64,
    #[serde(flatten)]
    gpu: Option<GpuLabel<'a>>,
}

#[derive(Serialize)]
struct Lacking<'a> {
    missing_format: &'a str,
    tensors: &'a [String],
}

impl Model {
    /// `findings` has one for each of the model's cases.
    pub fn summarize(&self, findings: &[Finding], json: bool) -> Result<()> {
        let setups =
            distinct(findings.iter().map(|finding| (finding.case.set, finding.case.threads)));
        let totals = setups.into_iter().flat_map(|(set, threads)| {
            STAGES.map(|stage| self.total(findings, stage, set, threads))
        });
        if json {
            for (missing_format, tensors) in &self.lacking {
                console::print_json(&Lacking { missing_format, tensors })?;
            }
            return totals.into_iter().try_for_each(|total| console::print_json(&total));
        }
        if !self.lacking.is_empty() {
            console::print("\nLeft out, because this version does not have their format:")?;
            self.lacking_lines().try_for_each(console::print)?;
        }
        let (path, scope) =
            (self.path.display(), if self.lacking.is_empty() { "" } else { ", without those" });
        let gpu = findings.first().and_then(|finding| finding.case.set.gpu());
        let place = gpu.map_or(String::new(), |gpu| format!(" on {}", gpu.title()));
        console::print(format_args!("\nMatmul time per token of {path}{place}{scope}:"))?;
        let header = ["stage", "set", "threads", "before us", "after us", "speed-up"];
        console::print_table(&header, &Vec::from_iter(totals.map(Total::row)))
    }

    /// A line for each lacking format and kind of tensor, with the layers that have it.
    pub(super) fn lacking_lines(&self) -> impl Iterator<Item = String> {
        self.lacking.iter().flat_map(|(format, names)| {
            let kinds = distinct(names.iter().map(|name| split_layer(name).1));
            kinds.into_iter().map(move |kind| {
                let parts = names.iter().map(|name| split_layer(name));
                let mut layers: Vec<u32> =
                    parts.filter(|part| part.1 == kind).filter_map(|part| part.0).collect();
                layers.sort();
                let kind = kind.escape_debug();
                match layers[..] {
                    [] => format!("  {format}: {kind}"),
                    _ => format!("  {format}: blk.{{{}}}.{kind}", ranges(&layers)),
                }
            })
        })
    }

    fn total<'a>(
        &self,
        findings: &[Finding],
        (stage, tokens): (&'static str, usize),
        set: Set<'a>,
        threads: usize,
    ) -> Total<'a> {
        let (mut default_us, mut tuned_us) = (Some(0.0), 0.0);
        for matrix in &self.matrices {
            let (shape, calls) = matrix.work(tokens);
            let finding = findings.iter().find(|Finding { case, .. }| {
                (case.set, case.threads, case.shape) == (set, threads, shape)
                    && case
                        .tensor
                        .as_ref()
                        .is_some_and(|tensor| tensor.format == matrix.format.name)
            });
            let finding = finding.expect("every matmul of the model was tuned");
            let calls_per_token = calls as f64 / tokens as f64;
            tuned_us += calls_per_token * finding.time.median;
            default_us =
                default_us.zip(finding.default_us).map(|(sum, us)| sum + calls_per_token * us);
        }
        let (default_us, tuned_us) = (default_us.map(to_nanosecond), to_nanosecond(tuned_us));
        Total {
            stage,
            threads,
            isa: set.name(),
            default_us,
            tuned_us,
            gpu: set.gpu().map(|gpu| gpu.label()),
        }
    }
}

impl Total<'_> {
    fn row(self) -> Vec<String> {
        vec![
            self.stage.into(),
            self.isa,
            self.threads.to_string(),
            self.default_us.map_or("-".into(), |before| format!("{before:.1}")),
            format!("{:.1}", self.tuned_us),
            self.default_us.map_or("-".into(), |before| format!("{:.2}", before / self.tuned_us)),
        ]
    }
}

/// `blk.7.attn_q.weight` is layer 7 of the kind `attn_q.weight`.
fn split_layer(name: &str) -> (Option<u32>, &str) {
    let split = || {
        let (layer, kind) = name.strip_prefix("blk.")?.split_once('.')?;
        Some((Some(layer.parse().ok()?), kind))
    };
    split().unwrap_or((None, name))
}

/// Ascending numbers as `0-2,5`.
fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
