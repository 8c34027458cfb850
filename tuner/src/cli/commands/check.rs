//! `nibblesmith tune --check`. It reads files only, so any machine can check for every device.

use anyhow::{Result, ensure};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::lock::{Entry, Lock};
use serde::Serialize;

use crate::base::console::{self, printable};
use crate::base::lists::{self, distinct};
use crate::cli::flags::Tune;
use crate::db::lock_file;
use crate::problem::kernel::Kernel;
use crate::problem::selection::BackendName;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::source::catalog::{Catalog, Modes};
use crate::source::checkpoint::Checkpoint;
use crate::source::note;
use crate::source::project::Project;
use crate::target::backend::{Backend, input_of};
use crate::target::case::Case;
use crate::tune::model::Model;

/// The characters that the sizes on one line may take.
const SIZES_WIDTH: usize = 72;

#[derive(Serialize)]
struct Status {
    kernel: String,
    scheme: String,
    activations: &'static str,
    device: Option<String>,
    #[serde(flatten)]
    setting: Setting,
    shape: Option<String>,
    current: bool,
    reason: Option<&'static str>,
    #[serde(skip)]
    title: String,
}

/// A set and a thread count that the flags name. What they leave open, any entry meets.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Setting {
    #[serde(skip_serializing_if = "Option::is_none")]
    isa: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    threads: Option<usize>,
}

pub fn run(arguments: &Tune) -> Result<()> {
    let selection = &arguments.selection;
    let checkpoint = arguments.model.as_deref().map(Checkpoint::read).transpose()?;
    let project = Project::locate()?;
    let catalog = Catalog::load(&project, selection)?;
    let mut statuses = Vec::new();
    if let Some(checkpoint) = checkpoint {
        // Only the cases' shapes matter, so any set will do.
        let model = Model::new(&checkpoint, &catalog, true)?;
        let cases = model.cases(&[Backend::Cpu(Isa::Portable)], &[1]);
        for cases in cases.chunk_by(|a, b| std::ptr::eq(a.kernel, b.kernel)) {
            let sizes = Vec::from_iter(cases.iter().map(|case| case.size));
            statuses.extend(check(&catalog, cases[0].kernel, Some(&sizes), arguments)?);
        }
    } else {
        let kernels = catalog.selected(Modes::Fastest)?;
        for (kernel, sizes) in kernels.iter().zip(Size::asked(&kernels, selection)?) {
            let sizes = selection.has_sizes().then_some(&sizes[..]);
            statuses.extend(check(&catalog, kernel, sizes, arguments)?);
        }
    }
    if arguments.running.json {
        statuses.iter().try_for_each(console::print_json)?;
    } else {
        print(&statuses)?;
    }
    let stale = statuses.iter().filter(|status| !status.current).count();
    ensure!(
        stale == 0,
        "the lock file is stale in {stale} of {} places; run `nibblesmith tune` on those devices",
        statuses.len()
    );
    Ok(())
}

/// A status for each setting, each device that was tuned in it, and each size.
fn check(
    catalog: &Catalog,
    kernel: &Kernel,
    asked: Option<&[Size]>,
    arguments: &Tune,
) -> Result<Vec<Status>> {
    let (Lock { devices }, fingerprint) =
        (lock_file::read(&kernel.lock_path)?, kernel.fingerprint());
    let is_outdated = catalog.outdated_entries_of(kernel);
    let each = |sizes: Option<&[Size]>| match sizes {
        Some(sizes) => Vec::from_iter(sizes.iter().copied().map(Some)),
        None => vec![None],
    };
    let mut statuses = Vec::new();
    for setting in Setting::all(kernel, arguments) {
        let status = |device, size: Option<Size>, reason: Option<&'static str>| Status {
            kernel: kernel.name(),
            scheme: kernel.scheme.clone(),
            activations: kernel.activations().name(),
            device,
            setting: setting.clone(),
            shape: size.map(|size| size.to_string()),
            current: reason.is_none(),
            reason,
            title: kernel.title(),
        };
        let count = statuses.len();
        for (device, entries) in &devices {
            let backend = arguments.selection.backend;
            let entries = Vec::from_iter(entries.iter().filter(|it| setting.has(backend, it)));
            if entries.is_empty() {
                continue;
            }
            let own = Vec::from_iter(entries.iter().filter(|it| it.fingerprint == fingerprint));
            // Sizes alone cannot tell a run that ran out of time from one for chosen sizes.
            let witnesses = if own.is_empty() { Vec::from_iter(&entries) } else { own.clone() };
            let usual = witnesses.iter().any(|it| note::is_usual(it)).then(|| Size::usual(kernel));
            for size in each(asked.or(usual.as_deref())) {
                let has_size = |it: &Entry| size.is_none_or(|size| size.key().sizes() == it.shape);
                let is_fixed = entries.iter().all(|entry| is_fixed(kernel, size, entry));
                let reason =
                    if is_fixed || own.iter().any(|it| has_size(it) && is_allowed(kernel, it)) {
                        None
                    } else if own.iter().any(|it| has_size(it)) {
                        Some("the kernel no longer has that variant")
                    } else if entries.iter().any(|it| has_size(it) && is_outdated(it)) {
                        Some("tuned for other numerics, another mode or another generator")
                    } else {
                        Some("not tuned")
                    };
                statuses.push(status(Some(device.name.clone()), size, reason));
            }
        }
        if statuses.len() == count {
            let untuned = |size| status(None, size, Some("not tuned on any device"));
            statuses.extend(each(asked).into_iter().map(untuned));
        }
    }
    Ok(statuses)
}

impl Setting {
    fn all(kernel: &Kernel, Tune { selection, running, .. }: &Tune) -> Vec<Self> {
        fn or_open<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<Option<T>> {
            let values = distinct(values.map(Some));
            if values.is_empty() { vec![None] } else { values }
        }
        let elements = selection.elements.iter().map(|&element| {
            let element =
                selection.backend.gpu().map_or(element, |gpu| input_of(gpu, kernel, element));
            format!("{}-{element}", selection.backend.name())
        });
        let isas = or_open(selection.isas.iter().map(|isa| isa.name().into()).chain(elements));
        let counts = or_open(running.threads.iter().copied());
        let with_counts = |isa: &Option<String>| {
            Vec::from_iter(counts.iter().map(|&threads| Self { isa: isa.clone(), threads }))
        };
        isas.iter().flat_map(with_counts).collect()
    }

    fn has(&self, backend: BackendName, entry: &Entry) -> bool {
        let set = entry.set();
        set.split_once('-').map_or(BackendName::Cpu.name(), |(backend, _)| backend)
            == backend.name()
            && self.isa.as_ref().is_none_or(|isa| isa == set)
            && self.threads.is_none_or(|threads| threads == entry.threads)
    }
}

/// Whether a problem of this size has no variants where the entry was tuned.
fn is_fixed(kernel: &Kernel, size: Option<Size>, entry: &Entry) -> bool {
    match (size, entry.variant()) {
        (Some(size), Some(it)) => {
            !Case::new(kernel, Backend::Cpu(it.tile.isa), 1, size).has_variants()
        }
        _ => size.and_then(Size::conv).is_some_and(|conv| conv.0.filter.is_depthwise()),
    }
}

fn is_allowed(kernel: &Kernel, entry: &Entry) -> bool {
    match entry.variant.parse() {
        Ok(Variant::Cpu(variant)) => kernel.space(variant.tile.isa).allows(variant),
        // A GPU variant's limits are the device's, which need not be here.
        Ok(Variant::Gpu(_)) => true,
        Err(_) => false,
    }
}

/// Counts what is current, and names the rest: a line for each kernel, under its reason.
fn print(statuses: &[Status]) -> Result<()> {
    for ((device, setting), statuses) in lists::grouped(statuses, |it| (&it.device, &it.setting)) {
        let device = printable(device.as_deref().unwrap_or("no device"));
        let threads = setting.threads.map(|threads| format!("threads={threads}"));
        let place =
            Vec::from_iter([Some(device), setting.isa.clone(), threads].into_iter().flatten());
        let current = statuses.iter().filter(|status| status.current).count();
        let (place, count) = (place.join(", "), statuses.len());
        console::print(format_args!("{place}: {current} of {count} are current"))?;
        for (reason, stale) in lists::grouped(statuses, |status| status.reason) {
            let Some(reason) = reason else { continue };
            console::print(format_args!("  stale: {reason}"))?;
            let kernels = lists::grouped(stale, |it| format!("{} {}", it.title, it.activations));
            let width = kernels.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
            for (name, stale) in kernels {
                let sizes = stale.iter().map(|it| it.shape.as_deref().unwrap_or("any size"));
                let sizes = Vec::from_iter(sizes);
                let longest = sizes.iter().map(|size| size.len() + 1).max().unwrap_or(1);
                for line in sizes.chunks((SIZES_WIDTH / longest).max(1)) {
                    console::print(format_args!("    {name:width$}  {}", line.join(" ")))?;
                }
            }
        }
    }
    Ok(())
}
