//! Writes winners from the database to lock files, as the runs that found them would have.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Result, ensure};
use nibblesmith_dsl::GENERATOR_VERSION;
use nibblesmith_dsl::cpu::space::Space;
use nibblesmith_dsl::cpu::variant as cpu;
use nibblesmith_dsl::description::Description;
use nibblesmith_dsl::lock::{Device, Entry, Lock};
use serde::Serialize;

use super::archive::records::Winner;
use super::lock_file;
use super::siblings::{self, Sibling};
use crate::base::console::{self, printable};
use crate::base::lists::{self, distinct};
use crate::base::machine;
use crate::problem::selection::CargoFlags;
use crate::problem::variant::Variant;
use crate::source::discover::Derived;
use crate::source::note::{self, Note};
use crate::source::project::Project;

/// Each device's winners for one file, with the entries that they would become.
type Offers<'a> = BTreeMap<Device, Vec<(&'a Winner, Entry)>>;

#[derive(Serialize)]
pub struct Written {
    pub file: String,
    pub winners: usize,
}

pub fn write(winners: &[Winner], flags: &CargoFlags) -> Result<Vec<Written>> {
    let mut current =
        Vec::from_iter(winners.iter().filter(|winner| winner.generator == GENERATOR_VERSION));
    if current.len() < winners.len() {
        let count = winners.len() - current.len();
        console::note(format_args!(
            "note: {count} winners are left out, since another generator made them"
        ));
    }
    ensure!(!current.is_empty(), "the database has no winners to write");
    // Of entries that share a key and suit a kernel equally, the first counts.
    current.sort_by(|a, b| b.started_at.cmp(&a.started_at));

    let project = Project::locate()?;
    let derived = Derived::find(&project, flags, false)?;
    let siblings = Sibling::all(&derived);
    let users = Vec::from_iter(siblings.iter().map(|sibling| {
        (&sibling.fingerprint, project.lock_path(Some(&sibling.description.manifest_folder)))
    }));
    let usual = project.lock_path(None);
    let mut files: BTreeMap<&Path, Offers> = BTreeMap::new();
    for winner in current {
        let (device, entry) = line(winner, &siblings)?;
        // The files of the crates that derive the kernel, or else the usual one.
        let own = users.iter().filter(|user| *user.0 == entry.fingerprint);
        let paths = distinct(own.map(|user| &user.1));
        for path in if paths.is_empty() { vec![&usual] } else { paths } {
            files
                .entry(path)
                .or_default()
                .entry(device.clone())
                .or_default()
                .push((winner, entry.clone()));
        }
    }

    let (paths, mut written, mut unbeaten) = (Vec::from_iter(files.keys().copied()), Vec::new(), 0);
    lock_file::update(&project, &derived, &paths, |path, lock| {
        let mut winners = 0;
        for (device, offers) in &files[path] {
            let present =
                lists::grouped(lock.devices.get(device).into_iter().flatten(), |it| it.key());
            let (present, mut entries) = (HashMap::<_, _>::from_iter(present), Vec::new());
            for (winner, entry) in offers {
                let alike = present.get(&entry.key()).map_or(&[][..], Vec::as_slice);
                match incumbent(entry, alike, &siblings).filter(|old| !winner.may_replace(old)) {
                    Some(old) => {
                        unbeaten += usize::from(old.variant != entry.variant);
                        entries.push(old.clone());
                    }
                    None => {
                        winners += 1;
                        entries.push(entry.clone());
                    }
                }
            }
            siblings::record(lock, device, entries, &derived);
        }
        written.push(Written { file: project.shorten(path).display().to_string(), winners });
    })?;
    if unbeaten > 0 {
        console::note(format_args!(
            "note: {unbeaten} entries stay, since their winners never met them on a quiet machine; \
             `nibblesmith tune` compares them"
        ));
    }
    Ok(written)
}

/// The entry of `alike` that `new` would replace, if their kernel can use that entry.
fn incumbent<'a>(new: &Entry, alike: &[&'a Entry], siblings: &[Sibling]) -> Option<&'a Entry> {
    let owner = siblings.iter().find(|sibling| sibling.owns(new));
    let usable = alike.iter().copied().filter(|old| {
        old.variant.parse::<Variant>().is_ok() && owner.is_none_or(|owner| owner.allows(old))
    });
    let is_namesake = |old: &&Entry| note::names(old).any(|a| note::names(new).any(|b| a == b));
    let is_nobodys = |old: &&Entry| !siblings.iter().any(|sibling| sibling.owns(old));
    usable.clone().find(is_namesake).or_else(|| usable.clone().find(is_nobodys))
}

/// A database may come from anywhere, so its names must not add lines or fields to the file.
fn line(winner: &Winner, siblings: &[Sibling]) -> Result<(Device, Entry)> {
    let Winner { device, problem, variant, .. } = winner;
    let name = problem.kernel.as_ref().unwrap_or(&problem.scheme);
    // The database does not hold the tiling, which concerns only the CPU.
    let is_owner = |it: &&Sibling| {
        let Description { name: own, signature, tiling, .. } = it.description;
        let allows = |it: cpu::Variant| Space::new(signature, it.tile.isa, tiling).allows(it);
        it.fingerprint == problem.fingerprint
            && name.split(", ").any(|name| name == own)
            && variant.parse().is_ok_and(allows)
    };
    let owner = siblings.iter().find(is_owner);
    let note = Note {
        name,
        tiling: &owner.map(|it| it.description.tiling.clone()).unwrap_or_default(),
        is_usual: winner.usual_sizes,
        is_software: device.software,
        is_busy: machine::is_busy(winner.busy_percent),
    };
    let note = printable(&note.text()).trim().into();
    let device =
        Device { microarchitecture: device.microarchitecture.clone(), name: device.device.clone() };
    let entry = Entry {
        fingerprint: problem.fingerprint.clone(),
        shape: problem.size.key().sizes(),
        threads: problem.threads,
        variant: variant.clone(),
        note,
    };
    let alone = Lock { devices: [(device.clone(), vec![entry.clone()])].into() };
    ensure!(
        alone.to_string().parse().as_ref() == Ok(&alone),
        "a lock file cannot hold the winner {variant:?} of {}",
        winner.device
    );
    Ok((device, entry))
}
