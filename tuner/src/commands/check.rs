//! `nibblesmith tune --check`. It reads files only, so any machine can check for every device.

use anyhow::{Result, ensure};
use nibblesmith_dsl::lock::Entry;
use nibblesmith_dsl::variant::Isa;
use serde::Serialize;

use crate::archive::records::printable;
use crate::case::Case;
use crate::catalog::{Catalog, Modes};
use crate::cli::{Backend, Tune};
use crate::hardware::Set;
use crate::kernel::Kernel;
use crate::model::{Checkpoint, Model};
use crate::project::Project;
use crate::size::Size;
use crate::variant::Variant;
use crate::{console, lock_file};

#[derive(Serialize)]
struct Status {
    kernel: String,
    activations: &'static str,
    device: Option<String>,
    shape: Option<String>,
    current: bool,
    reason: Option<&'static str>,
}

pub fn run(arguments: &Tune) -> Result<()> {
    let checkpoint = arguments.model.as_deref().map(Checkpoint::read).transpose()?;
    let project = Project::locate()?;
    let catalog = Catalog::load(&project, &arguments.selection)?;
    let mut statuses = Vec::new();
    if let Some(checkpoint) = checkpoint {
        // Only the cases' shapes matter, so any set will do.
        for case in Model::new(&checkpoint, &catalog, true)?.cases(&[Set::Cpu(Isa::Portable)], &[1])
        {
            statuses.extend(check(case.kernel, Some(case.size()), arguments)?);
        }
    } else {
        let kernels = catalog.selected(Modes::Fastest)?;
        for (kernel, sizes) in kernels.iter().zip(Size::asked(&kernels, &arguments.selection)?) {
            let any = (!arguments.selection.has_sizes()).then_some(None);
            for size in sizes.into_iter().map(Some).chain(any) {
                statuses.extend(check(kernel, size, arguments)?);
            }
        }
    }
    if arguments.running.json {
        statuses.iter().try_for_each(console::print_json)?;
    } else {
        let header = ["kernel", "mode", "size", "device", "lock file"];
        console::print_table(&header, &Vec::from_iter(statuses.iter().map(Status::row)))?;
    }
    let stale = statuses.iter().filter(|status| !status.current).count();
    ensure!(
        stale == 0,
        "the lock file is stale in {stale} of {} places; run `nibblesmith tune` on those devices",
        statuses.len()
    );
    Ok(())
}

/// A status for each device that was tuned for this back end.
fn check(kernel: &Kernel, size: Option<Size>, arguments: &Tune) -> Result<Vec<Status>> {
    let status = |device, reason: Option<&'static str>| Status {
        kernel: kernel.name(),
        activations: kernel.activations().name(),
        device,
        shape: size.map(|size| size.to_string()),
        current: reason.is_none(),
        reason,
    };
    let (fingerprint, mut statuses) = (kernel.fingerprint(), Vec::new());
    for (device, mut entries) in lock_file::read(&kernel.lock_path)?.devices {
        entries.retain(|entry| is_asked_for(entry, arguments));
        if entries.is_empty() {
            continue;
        }
        let is_fixed = entries.iter().all(|entry| is_fixed(kernel, size, entry));
        entries.retain(|entry| size.is_none_or(|size| size.key().sizes() == entry.shape));
        let own = Vec::from_iter(entries.iter().filter(|entry| entry.fingerprint == fingerprint));
        let reason = if is_fixed || own.iter().any(|entry| is_allowed(kernel, entry)) {
            None
        } else if !own.is_empty() {
            Some("the kernel no longer has that variant")
        } else if entries.iter().any(|entry| entry.note == kernel.name()) {
            Some("tuned for other numerics, another mode or another generator")
        } else {
            Some("not tuned")
        };
        statuses.push(status(Some(device.name), reason));
    }
    if statuses.is_empty() {
        statuses.push(status(None, Some("not tuned on any device")));
    }
    Ok(statuses)
}

/// Whether the entry is of the back end, set and thread count that the flags name.
fn is_asked_for(entry: &Entry, Tune { selection, running, .. }: &Tune) -> bool {
    let set = entry.variant.split('_').next().unwrap_or_default();
    let (backend, set) = set.split_once('-').unwrap_or((Backend::Cpu.name(), set));
    let isas = selection.isas.iter().map(|isa| isa.name().to_owned());
    let sets = Vec::from_iter(isas.chain(selection.elements.iter().map(ToString::to_string)));
    backend == selection.backend.name()
        && (sets.is_empty() || sets.iter().any(|asked| asked == set))
        && (running.threads.is_empty() || running.threads.contains(&entry.threads))
}

/// Whether a problem of this size has no variants where the entry was tuned.
fn is_fixed(kernel: &Kernel, size: Option<Size>, entry: &Entry) -> bool {
    match (size, entry.variant()) {
        (Some(size), Some(it)) => !Case::new(kernel, Set::Cpu(it.tile.isa), 1, size).has_variants(),
        _ => size.and_then(Size::conv).is_some_and(|conv| conv.0.filter.is_depthwise()),
    }
}

fn is_allowed(kernel: &Kernel, entry: &Entry) -> bool {
    match entry.variant.parse() {
        Ok(Variant::Cpu(variant)) => kernel.space(variant.tile.isa).allows(variant),
        // Its limits are the device's, which need not be here.
        Ok(Variant::Gpu(_)) => true,
        Err(_) => false,
    }
}

impl Status {
    fn row(&self) -> Vec<String> {
        vec![
            self.kernel.clone(),
            self.activations.into(),
            self.shape.clone().unwrap_or_else(|| "any".into()),
            printable(self.device.as_deref().unwrap_or("none")),
            self.reason.map_or("current".into(), |reason| format!("stale: {reason}")),
        ]
    }
}
