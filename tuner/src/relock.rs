//! Writes winners from the database to lock files, as the runs that found them would have.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nibblesmith_dsl::GENERATOR_VERSION;
use nibblesmith_dsl::description::Description;
use nibblesmith_dsl::lock::{Device, Entry, Lock};
use nibblesmith_dsl::signature::Op;
use serde::Serialize;

use crate::archive::records::{Winner, printable};
use crate::cli::distinct;
use crate::project::Project;
use crate::{console, discover, kernel, lock_file, siblings};

#[derive(Serialize)]
pub struct Written {
    pub file: String,
    pub winners: usize,
}

pub fn write(winners: &[Winner]) -> Result<Vec<Written>> {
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
    let derived = match &project.workspace {
        Some(workspace) if workspace.depends_on_nibblesmith() => discover::descriptions(workspace)?,
        _ => Vec::new(),
    };
    let mut files: BTreeMap<PathBuf, BTreeMap<Device, Vec<Entry>>> = BTreeMap::new();
    for winner in current {
        let (device, entry) = line(winner)?;
        for path in lock_paths(&project, &derived, &entry.fingerprint) {
            files.entry(path).or_default().entry(device.clone()).or_default().push(entry.clone());
        }
    }

    let _guard = lock_file::guard(&project)?;
    let locks: Vec<Lock> = files.keys().map(|path| lock_file::read(path)).collect::<Result<_>>()?;
    let mut written = Vec::new();
    for ((path, devices), mut lock) in files.into_iter().zip(locks) {
        let winners = devices.values().map(Vec::len).sum();
        for (device, entries) in devices {
            siblings::record(&mut lock, &device, entries, &derived);
        }
        lock_file::replace(&path, &lock.to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
        written.push(Written { file: project.shorten(&path).display().to_string(), winners });
    }
    lock_file::touch(&project, &derived);
    Ok(written)
}

/// The files of the crates that derive the kernel, or else the usual one.
fn lock_paths(project: &Project, derived: &[Description], fingerprint: &str) -> Vec<PathBuf> {
    let users = derived
        .iter()
        .filter(|found| kernel::fingerprint(&found.signature, found.op == Op::Conv) == fingerprint);
    let paths = distinct(users.map(|found| project.lock_path(Some(&found.manifest_folder))));
    if paths.is_empty() { vec![project.lock_path(None)] } else { paths }
}

/// A database may come from anywhere, so its names must not add lines or fields to the file.
fn line(winner: &Winner) -> Result<(Device, Entry)> {
    let Winner { device, problem, variant, .. } = winner;
    let name = problem.kernel.as_ref().unwrap_or(&problem.scheme);
    let note = printable(&lock_file::note(name, device.software)).trim().into();
    let device =
        Device { microarchitecture: device.microarchitecture.clone(), name: device.device.clone() };
    let entry = Entry {
        fingerprint: problem.fingerprint.clone(),
        shape: problem.size().key().sizes(),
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
