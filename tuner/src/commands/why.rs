//! `nibblesmith why`.

use anyhow::Result;
use nibblesmith::internal::run_time_lock;
use nibblesmith_dsl::lock::{Device, Entry, Lock};
use serde::Serialize;

use crate::archive::records::printable;
use crate::case::Case;
use crate::catalog::{Catalog, Modes};
use crate::cli::Why;
use crate::convolution::Convolution;
use crate::hardware::{Hardware, Set};
use crate::project::Project;
use crate::shape::Shape;
use crate::variant::Variant;
use crate::{console, lock_file};

const RUN_TIME: &str = "NIBBLESMITH_LOCK";

#[derive(Serialize)]
struct Explanation {
    kernel: String,
    activations: &'static str,
    #[serde(flatten)]
    shape: Shape,
    #[serde(skip_serializing_if = "Option::is_none")]
    conv: Option<Convolution>,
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

pub fn run(Why { selection, threads, json }: &Why) -> Result<()> {
    let hardware = Hardware::open(selection)?;
    let (sets, threads) = (hardware.sets(selection)?, hardware.threads(threads)?);
    let project = Project::locate()?;
    let kernels = Catalog::load(&project, selection)?.selected(Modes::Fastest)?;
    for case in Case::all(&kernels, selection, &sets, &threads)? {
        let explanation = explain(&project, hardware.device(), &case)?;
        if *json { console::print_json(&explanation)? } else { explanation.print()? }
    }
    Ok(())
}

fn explain(project: &Project, here: &Device, case: &Case) -> Result<Explanation> {
    let (kernel, fingerprint) = (case.kernel, case.kernel.fingerprint());
    let path = project.shorten(&kernel.lock_path).display().to_string();
    let built_in = lock_file::read(&kernel.lock_path)?;
    let given = run_time_lock()?.map_or_else(Lock::default, |lock| Lock::clone(&lock));
    let own = built_in.only(&fingerprint);
    let is_compiled = |entry: &Entry| match (case.set, entry.variant()) {
        (Set::Cpu(isa), Some(variant)) => {
            let locked = own.devices.values().flatten().filter_map(Entry::variant);
            locked.map(|it| it.tile).chain(kernel.space(isa).menu()).any(|it| it == variant.tile)
        }
        _ => true,
    };
    let (mut winner, mut entries) = (None, Vec::new());
    for (file, lock) in [(RUN_TIME, given), (&path, built_in)] {
        let mut usable = lock.clone();
        usable.devices.values_mut().for_each(|entries| entries.retain(is_compiled));
        let chosen = if winner.is_none() && !lock.devices.is_empty() {
            lock_file::look_up(case, &usable)?
        } else {
            None
        };
        winner = winner.or(chosen.map(|variant| (variant, file)));
        for (device, listed) in &lock.devices {
            let concerns = |it: &&Entry| it.fingerprint == fingerprint || it.note == kernel.name();
            for entry in listed.iter().filter(concerns) {
                let verdict = match obstacle(case, here, device, entry)? {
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
        None if !entries.is_empty() => "the default, since no entry applies".into(),
        None if kernel.lock_path.exists() => format!("the default, since {path} lacks this kernel"),
        None => format!("the default, since there is no {path}"),
    };
    Ok(Explanation {
        kernel: kernel.name(),
        activations: kernel.activations().name(),
        shape: case.shape,
        conv: case.conv,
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
    here: &Device,
    device: &Device,
    entry: &Entry,
) -> Result<Option<&'static str>> {
    let variant = entry.variant.parse::<Variant>().ok();
    let alone = Lock { devices: [(device.clone(), vec![entry.clone()])].into() };
    Ok(Some(match (variant, case.set) {
        _ if !case.has_variants() => "this convolution has no variants",
        _ if entry.fingerprint != case.kernel.fingerprint() => {
            "stale: it was tuned for other numerics, another mode or another generator"
        }
        _ if device.microarchitecture != here.microarchitecture => {
            "it is for another microarchitecture"
        }
        (None, _) => "this release does not know its variant",
        _ if entry.variant.split('_').next() != Some(&case.set.name()) => {
            "it is for another instruction set or type of activations"
        }
        _ if lock_file::look_up(case, &alone)?.is_some() => return Ok(None),
        (Some(Variant::Cpu(variant)), Set::Cpu(isa)) if !case.kernel.space(isa).allows(variant) => {
            "its variant is illegal, or outside the kernel's #[tiling]"
        }
        (_, Set::Cpu(_)) => "its M has another default, so it says little about this one",
        (_, Set::Gpu(..)) => "its shape is too unlike this one, or its variant is illegal here",
    }))
}

impl Explanation {
    fn print(&self) -> Result<()> {
        let Self { kernel, activations, shape, conv, threads, variant, reason, .. } = self;
        let shape = conv.map_or_else(|| shape.to_string(), String::from);
        console::print(format_args!(
            "{kernel} {activations} {shape} threads={threads} gets {variant}: {reason}"
        ))?;
        self.entries.iter().try_for_each(|Verdict { file, device, entry, verdict }| {
            console::print(printable(&format!("  {file}, {device}, {entry}: {verdict}")))
        })
    }
}
