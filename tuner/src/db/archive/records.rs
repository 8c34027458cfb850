//! What the database holds, as values. No order here depends on the order of merging.

use std::fmt::{self, Display};

use anyhow::{Result, bail, ensure};
use nibblesmith_dsl::lock::Entry;
use nibblesmith_dsl::same_name;
use serde::{Deserialize, Deserializer, Serialize};
use std::collections::BTreeSet;

use super::Archive;
use crate::base::console::printable;
use crate::base::lists::distinct;
use crate::base::machine;
use crate::base::usage::{WrongUsage, did_you_mean};
use crate::problem::size::Size;
use crate::source::note::BUSY_NOTE;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Device {
    pub backend: String,
    pub microarchitecture: String,
    pub device: String,
    /// Whether it is a GPU adapter that runs on the CPU.
    #[serde(deserialize_with = "flag")]
    pub software: bool,
}

/// What a case times on its device.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Problem {
    pub fingerprint: String,
    pub scheme: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<String>,
    pub activations: String,
    #[serde(flatten)]
    pub size: Size,
    pub threads: usize,
    pub isa: String,
}

/// A row of the view `best`.
#[derive(Deserialize, Serialize)]
pub struct Winner {
    #[serde(flatten)]
    pub device: Device,
    #[serde(flatten)]
    pub problem: Problem,
    pub generator: u32,
    pub variant: String,
    pub median_us: f64,
    pub default_us: Option<f64>,
    /// How much of the processors other programs took, if that was measured.
    pub busy_percent: Option<f64>,
    pub started_at: String,
    pub run_id: String,
    /// Whether its run was given no size and no model.
    #[serde(skip_serializing, deserialize_with = "flag")]
    pub usual_sizes: bool,
    /// The variants that it has beaten, with commas between them: those of its own search, and of
    /// earlier ones that were no busier and whose winner it is or has met.
    #[serde(skip_serializing)]
    rivals: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Run {
    pub id: String,
    pub command: String,
    pub shard: Option<String>,
    pub release: String,
    pub started_at: String,
    #[serde(flatten)]
    pub device: Device,
    pub cases: u64,
}

impl Archive {
    pub fn winners(&mut self) -> Result<Vec<Winner>> {
        self.select(
            "WITH newest AS MATERIALIZED (SELECT * FROM best), searches AS MATERIALIZED (
                 SELECT case_id, problem, kernel, started_at, variant AS winner,
                     coalesce(busy_percent, 0) >= ? AS is_busy
                 FROM winners JOIN attempts USING (case_id)
             ), beaten AS MATERIALIZED (
                 SELECT own.case_id, group_concat(DISTINCT timed.variant) AS rivals
                 FROM newest JOIN searches AS own USING (case_id)
                 JOIN searches AS old ON old.problem = own.problem
                 JOIN measurements AS timed ON timed.case_id = old.case_id
                 WHERE old.case_id = own.case_id OR old.kernel IS own.kernel
                     AND old.started_at < own.started_at AND old.is_busy <= own.is_busy
                     AND (old.winner = own.winner OR EXISTS (
                         SELECT 1 FROM measurements WHERE case_id = own.case_id AND variant = old.winner
                     ))
                 GROUP BY 1
             )
             SELECT *, (SELECT usual_sizes FROM runs WHERE id = newest.run_id) AS usual_sizes
             FROM newest LEFT JOIN beaten USING (case_id)
             ORDER BY backend, device, microarchitecture, scheme, kernel, activations, fingerprint,
                 isa, threads, n, k, m, conv, repeat",
            &[machine::BUSY_PERCENT.into()],
        )
    }

    /// The newest first.
    pub fn runs(&mut self) -> Result<Vec<Run>> {
        self.select(
            "SELECT *, (SELECT count(*) FROM cases WHERE run_id = runs.id) AS cases
             FROM runs ORDER BY started_at DESC, id",
            &[],
        )
    }

    /// The most recently used first.
    pub fn devices(&mut self) -> Result<Vec<Device>> {
        Ok(distinct(self.runs()?.into_iter().map(|run| run.device)))
    }
}

impl Winner {
    /// Whether it has beaten a lock file's entry for its problem, on a machine no busier than the entry's.
    pub fn may_replace(&self, entry: &Entry) -> bool {
        let mut rivals = self.rivals.iter().flat_map(|names| names.split(','));
        rivals.any(|rival| rival == entry.variant)
            && (!machine::is_busy(self.busy_percent) || entry.note.contains(BUSY_NOTE))
    }
}

impl Device {
    pub fn this_cpu() -> Self {
        let cpu = nibblesmith::internal::device();
        Self {
            backend: "cpu".into(),
            microarchitecture: cpu.microarchitecture.clone(),
            device: cpu.name.clone(),
            software: false,
        }
    }

    /// The devices of `known` whose description has every word of `words`. There is at least one.
    pub fn matching(known: &[Self], words: &str) -> Result<Vec<Self>> {
        let wanted = words.to_lowercase();
        let found = |matches: &dyn Fn(&str) -> bool| {
            let all = known.iter().filter(|device| matches(&device.to_string().to_lowercase()));
            Some(Vec::from_iter(all.cloned())).filter(|found| !found.is_empty())
        };
        let has_words = |text: &str| wanted.split_whitespace().all(|word| text.contains(word));
        if let Some(found) = found(&|text| text == wanted).or_else(|| found(&has_words)) {
            return Ok(found);
        }
        let names = known.iter().flat_map(|known| known.device.split(' ').chain([&*known.device]));
        let (list, hint) = (Self::list(known), did_you_mean(words, names));
        bail!(WrongUsage(format!("no device matches `{words}`; the database has {list}{hint}")))
    }

    /// The one of `known` that `words` describe.
    pub fn named(known: &[Self], words: &str) -> Result<Self> {
        match &Self::matching(known, words)?[..] {
            [only] => Ok(only.clone()),
            several => bail!(WrongUsage(format!("`{words}` matches {}", Self::list(several)))),
        }
    }

    fn list(devices: &[Self]) -> String {
        let names = Vec::from_iter(devices.iter().map(|device| format!("`{device}`")));
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }
}

impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { backend, microarchitecture, device, software } = self;
        let design = if *software { "software, not a GPU" } else { microarchitecture };
        f.write_str(&printable(&format!("{device} ({backend}, {design})")))
    }
}

impl Problem {
    /// What its user calls the kernel. One that serves a list of schemes needs both names.
    pub fn name(&self) -> String {
        match &self.kernel {
            Some(kernel) => format!("{kernel}<{}>", self.scheme),
            None => self.scheme.clone(),
        }
    }
}

impl Run {
    pub fn short_id(&self) -> String {
        self.id.chars().take(8).collect()
    }

    /// Its start, to the second.
    pub fn moment(&self) -> String {
        self.started_at.replace('T', " ").chars().take(19).collect()
    }

    pub fn invocation(&self) -> String {
        match &self.shard {
            Some(shard) => format!("{} --shard {shard}", self.command),
            None => self.command.clone(),
        }
    }
}

/// Keeps the records of the schemes and kernels that are `asked` for, or all if none are.
pub fn retain_schemes<T>(
    records: &mut Vec<T>,
    problem: impl Fn(&T) -> &Problem,
    asked: &[String],
) -> Result<()> {
    if asked.is_empty() {
        return Ok(());
    }
    let names = |record: &T| {
        let Problem { kernel, scheme, .. } = problem(record);
        let structs = kernel.iter().flat_map(|names| names.split(", "));
        Vec::from_iter(structs.chain([&**scheme]).chain(scheme.split(':').next()).map(printable))
    };
    let known = BTreeSet::from_iter(records.iter().flat_map(names));
    for name in asked {
        let complaint = format!("`{name}` has no result{}", did_you_mean(name, &known));
        ensure!(known.iter().any(|other| same_name(other, name)), WrongUsage(complaint));
    }
    let is_asked = |name: &String| asked.iter().any(|asked| same_name(asked, name));
    records.retain(|record| names(record).iter().any(is_asked));
    Ok(())
}

pub fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(i64::deserialize(deserializer)? != 0)
}
