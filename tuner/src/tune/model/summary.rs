//! The end of `tune MODEL`: the time per token, and what it leaves out.

use anyhow::Result;
use serde::Serialize;

use super::{Model, STAGES, Version};
use crate::base::console::{self, printable};
use crate::base::lists::distinct;
use crate::source::checkpoint::names;
use crate::target::backend::Backend;
use crate::target::finding::{Finding, to_nanosecond};
use crate::target::gpu::GpuLabel;

/// Matmul time per token.
#[derive(Serialize)]
struct Total {
    stage: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    quantized_to: Option<String>,
    threads: usize,
    isa: String,
    default_us: Option<f64>,
    tuned_us: f64,
    #[serde(flatten)]
    gpu: Option<GpuLabel<'static>>,
}

#[derive(Serialize)]
struct Lacking<'a> {
    missing_format: &'a str,
    reason: &'a str,
    tensors: &'a [String],
}

impl Model {
    /// A stage gets no total unless `findings` has all its matmuls.
    pub fn summarize(&self, findings: &[Finding], json: bool) -> Result<()> {
        let setups =
            distinct(findings.iter().map(|finding| (finding.case.backend, finding.case.threads)));
        let mut totals = Vec::new();
        for version in &self.versions {
            for &setup in &setups {
                totals.extend(STAGES.map(|stage| self.total(version, findings, stage, setup)));
            }
        }
        if totals.iter().any(Option::is_none) {
            console::note("note: a stage gets its time per token once all its matmuls are tuned");
        }
        let aside =
            distinct(self.matmuls().filter(|it| it.is_aside()).map(|it| it.tensor.layer.name()));
        if let Some(first) = aside.first() {
            console::note(format_args!(
                "note: the time per token leaves out {} matrices that do not run for the tokens of \
                 a text, such as {first:?}",
                aside.len()
            ));
        }
        if self.lacks_routing {
            console::note(
                "note: the model does not say how many experts a token meets, so the time per token \
                 counts all of them",
            );
        }
        let totals = Vec::from_iter(totals.into_iter().flatten());
        if json {
            for ((missing_format, reason), tensors) in &self.lacking {
                console::print_json(&Lacking { missing_format, reason, tensors })?;
            }
            return totals.iter().try_for_each(console::print_json);
        }
        if !self.lacking.is_empty() {
            console::print("")?;
            self.lacking_lines().try_for_each(console::print)?;
        }
        if totals.is_empty() {
            return Ok(());
        }
        let (path, scope) =
            (self.path.display(), if self.lacking.is_empty() { "" } else { ", without those" });
        let labelled = findings.first().map(|it| it.case.backend).filter(|it| it.label().is_some());
        let place = labelled.map_or(String::new(), |backend| format!(" on {}", backend.title()));
        console::print(format_args!("\nMatmul time per token of {path}{place}{scope}:"))?;
        let header = ["weights", "stage", "set", "threads", "before us", "after us", "speed-up"];
        console::print_table(&header, &Vec::from_iter(totals.into_iter().map(Total::row)))
    }

    /// Each reason for leaving tensors out, then a line for each format and kind of tensor.
    pub(super) fn lacking_lines(&self) -> impl Iterator<Item = String> {
        let mut lines = Vec::new();
        for reason in distinct(self.lacking.keys().map(|(_, reason)| reason)) {
            lines.push(format!("Left out, because {reason}:"));
            for ((format, _), names) in self.lacking.iter().filter(|(key, _)| key.1 == *reason) {
                let kinds = names::kinds(&Vec::from_iter(names.iter().map(String::as_str)));
                lines.extend(kinds.iter().map(|(kind, _)| format!("  {format}: {kind}")));
            }
        }
        lines.into_iter().map(|line| printable(&line))
    }

    fn total(
        &self,
        version: &Version,
        findings: &[Finding],
        (stage, tokens): (&'static str, usize),
        (backend, threads): (Backend, usize),
    ) -> Option<Total> {
        let (mut default_us, mut tuned_us) = (Some(0.0), 0.0);
        for matmul in version.matmuls.iter().filter(|matmul| !matmul.is_aside()) {
            let finding = findings.iter().find(|Finding { case, .. }| {
                (case.backend, case.threads) == (backend.for_kernel(case.kernel), threads)
                    && self.is_case_of(case, matmul, tokens)
            })?;
            let calls_per_token = matmul.work(tokens).1 / tokens as f64;
            tuned_us += calls_per_token * finding.time.median;
            default_us =
                default_us.zip(finding.default_us).map(|(sum, us)| sum + calls_per_token * us);
        }
        Some(Total {
            stage,
            quantized_to: version.scheme.clone(),
            threads,
            isa: backend.set_name(),
            default_us: default_us.map(to_nanosecond),
            tuned_us: to_nanosecond(tuned_us),
            gpu: backend.label(),
        })
    }
}

impl Total {
    fn row(self) -> Vec<String> {
        vec![
            self.quantized_to.unwrap_or("as stored".into()),
            self.stage.into(),
            self.isa,
            self.threads.to_string(),
            self.default_us.map_or("-".into(), |before| format!("{before:.1}")),
            format!("{:.1}", self.tuned_us),
            self.default_us.map_or("-".into(), |before| format!("{:.2}", before / self.tuned_us)),
        ]
    }
}
