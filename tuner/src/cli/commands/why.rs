//! `nibblesmith why`.

use anyhow::Result;
use nibblesmith::internal::run_time_lock;
use nibblesmith_dsl::lock::{Device, Entry, Lock};
use serde::Serialize;

use crate::base::console::{self, printable};
use crate::cli::flags::Why;
use crate::db::lock_file;
use crate::problem::kernel::Kernel;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::source::catalog::{Catalog, Modes};
use crate::source::checkpoint::Checkpoint;
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::target::case::Case;
use crate::tune::model::Model;

const RUN_TIME: &str = "NIBBLESMITH_LOCK";
/// A longer answer is a table, without the verdict on each entry.
const MAX_LINES: usize = 40;

#[derive(Serialize)]
struct Explanation {
    kernel: String,
    scheme: String,
    #[serde(skip)]
    title: String,
    activations: &'static str,
    #[serde(flatten)]
    size: Size,
    threads: usize,
    variant: String,
    tuned: bool,
    reason: String,
    entries: Vec<Verdict>,
}

/// What became of one entry of a lock file.
#[derive(Serialize)]
struct Verdict {
    file: String,
    device: String,
    entry: String,
    verdict: &'static str,
}

pub fn run(Why { model, selection, threads, json }: &Why) -> Result<()> {
    let backends = Backend::open(selection)?;
    let threads = backends[0].threads(threads)?;
    let checkpoint = model.as_deref().map(Checkpoint::read).transpose()?;
    let project = Project::locate()?;
    let catalog = Catalog::load(&project, selection)?;
    let model = checkpoint.map(|it| Model::new(&it, &catalog, true)).transpose()?;
    let kernels = if model.is_some() { Vec::new() } else { catalog.selected(Modes::Fastest)? };
    let cases = match &model {
        Some(model) => model.cases(&backends, &threads),
        None => Case::all(&kernels, selection, &backends, &threads)?,
    };
    let mut explanations = Vec::new();
    for cases in cases.chunk_by(|a, b| std::ptr::eq(a.kernel, b.kernel)) {
        let locks = Locks::of(&project, &catalog, cases[0].kernel)?;
        for case in cases {
            explanations.push(explain(&locks, case.backend.device(), case)?);
        }
    }
    model.iter().for_each(Model::note_lacking);
    let lines: usize = explanations.iter().map(|it| 1 + it.entries.len()).sum();
    if *json {
        explanations.iter().try_for_each(console::print_json)
    } else if lines <= MAX_LINES || explanations.len() == 1 {
        explanations.iter().try_for_each(Explanation::print)
    } else {
        print_table(&explanations)
    }
}

/// One kernel's entries, current or outdated.
struct Locks {
    /// The file that a build embeds, or else where it would be.
    path: String,
    exists: bool,
    built_in: Lock,
    given: Lock,
}

impl Locks {
    fn of(project: &Project, catalog: &Catalog, kernel: &Kernel) -> Result<Self> {
        let (fingerprint, is_outdated) =
            (kernel.fingerprint(), catalog.outdated_entries_of(kernel));
        let own = |mut lock: Lock| {
            lock.devices.retain(|_, entries| {
                entries.retain(|entry| entry.fingerprint == fingerprint || is_outdated(entry));
                !entries.is_empty()
            });
            lock
        };
        let file = lock_file::embedded(&kernel.lock_path);
        Ok(Self {
            path: project.shorten(file.as_ref().unwrap_or(&kernel.lock_path)).display().to_string(),
            exists: file.is_some(),
            built_in: own(lock_file::read(&kernel.lock_path)?),
            given: own(run_time_lock()?.map_or_else(Lock::default, |lock| Lock::clone(&lock))),
        })
    }
}

fn explain(locks: &Locks, here: &Device, case: &Case) -> Result<Explanation> {
    let (kernel, fingerprint) = (case.kernel, case.kernel.fingerprint());
    let Locks { path, exists, built_in, given } = locks;
    let own = built_in.only(&fingerprint);
    let is_compiled = |entry: &Entry| case.backend.is_built(kernel, &own, entry);
    let (mut winner, mut entries) = (None, Vec::new());
    for (file, lock) in [(RUN_TIME, given), (path, built_in)] {
        let mut usable = lock.clone();
        usable.devices.values_mut().for_each(|entries| entries.retain(is_compiled));
        let chosen = if winner.is_none() && !lock.devices.is_empty() {
            lock_file::look_up(case, &usable)?
        } else {
            None
        };
        winner = winner.or(chosen.map(|variant| (variant, file)));
        for (device, listed) in &lock.devices {
            for entry in listed {
                let verdict = match obstacle(case, &fingerprint, here, device, entry)? {
                    Some(obstacle) => obstacle,
                    None if !is_compiled(entry) => "the build does not have its tile",
                    None if entry.variant.parse().ok() == chosen => "chosen",
                    None if chosen.is_none() => "the lock file given at run time goes first",
                    None if device != here => {
                        "it is for a sibling of this device, and another fits better"
                    }
                    None => "another entry is nearer in shape and threads",
                };
                let Entry { shape: [m, n, k], threads, variant, .. } = entry;
                let entry = format!("{m}x{n}x{k} threads={threads} {variant}");
                entries.push(Verdict {
                    file: file.into(),
                    device: device.name.clone(),
                    entry,
                    verdict,
                });
            }
        }
    }
    let reason = match winner {
        Some((_, file)) => format!("the winner in {file}"),
        None if !case.has_variants() => "such a convolution has one kernel only".into(),
        None if own.devices.is_empty() && !built_in.devices.is_empty() => {
            "the default, since its entries are stale".into()
        }
        None if !entries.is_empty() => "the default, since no entry applies".into(),
        None if *exists => format!("the default, since {path} lacks this kernel"),
        None => format!("the default, since there is no {path}"),
    };
    Ok(Explanation {
        kernel: kernel.name(),
        scheme: kernel.scheme.clone(),
        title: kernel.title(),
        activations: kernel.activations().name(),
        size: case.size,
        threads: case.threads,
        variant: case
            .name_of(winner.map_or_else(|| case.default_variant(), |(variant, _)| variant)),
        tuned: winner.is_some(),
        reason,
        entries,
    })
}

/// Why the entry would not apply even if it were the only one.
fn obstacle(
    case: &Case,
    fingerprint: &str,
    here: &Device,
    device: &Device,
    entry: &Entry,
) -> Result<Option<&'static str>> {
    let variant = entry.variant.parse::<Variant>().ok();
    let alone = Lock { devices: [(device.clone(), vec![entry.clone()])].into() };
    Ok(Some(match variant {
        _ if !case.has_variants() => "this convolution has no variants",
        _ if entry.fingerprint != fingerprint => {
            "stale: it was tuned for other numerics, another mode or another generator"
        }
        _ if device.microarchitecture != here.microarchitecture => {
            "it is for another microarchitecture"
        }
        None => "this release does not know its variant",
        _ if entry.set() != case.backend.set_name() => {
            "it is for another instruction set or type of activations"
        }
        _ if lock_file::look_up(case, &alone)?.is_some() => return Ok(None),
        Some(variant) => case.backend.why_passed_over(case.kernel, variant),
    }))
}

fn print_table(explanations: &[Explanation]) -> Result<()> {
    let row = |it: &Explanation| {
        let Explanation { title, activations, threads, variant, reason, .. } = it;
        let (mode, threads) = (activations.to_string(), threads.to_string());
        vec![title.clone(), mode, it.size.to_string(), threads, variant.clone(), reason.clone()]
    };
    let header = ["kernel", "mode", "size", "threads", "variant", "which is"];
    console::print_table(&header, &Vec::from_iter(explanations.iter().map(row)))?;
    console::note(format_args!(
        "note: {} of {} get a winner; --scheme and --shape pick a few, and show why each entry \
         applies or not",
        explanations.iter().filter(|it| it.tuned).count(),
        explanations.len()
    ));
    Ok(())
}

impl Explanation {
    fn print(&self) -> Result<()> {
        let Self { title, activations, size, threads, variant, reason, .. } = self;
        console::print(format_args!(
            "{title} {activations} {size} threads={threads} gets {variant}: {reason}"
        ))?;
        self.entries.iter().try_for_each(|Verdict { file, device, entry, verdict }| {
            console::print(printable(&format!("  {file}, {device}, {entry}: {verdict}")))
        })
    }
}
