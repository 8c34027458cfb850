//! Reads and rewrites `nibblesmith.lock`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Error, Result};
use nibblesmith::internal::run_time_lock;
use nibblesmith_dsl::lock::{Device, Entry, Lock};

use super::siblings;
use crate::base::console;
use crate::base::lists::distinct;
use crate::problem::variant::Variant;
use crate::source::catalog::Catalog;
use crate::source::discover::Derived;
use crate::source::note::Note;
use crate::source::project::Project;
use crate::target::case::Case;
use crate::target::finding::Finding;

/// The file that a build embeds. Until `path` is written, that may be one above the workspace.
pub fn embedded(path: &Path) -> Option<PathBuf> {
    Lock::find(path.parent()?)
}

/// What a build embeds: an empty lock if there is no file.
pub fn read(path: &Path) -> Result<Lock> {
    embedded(path).map_or(Ok(Lock::default()), |path| Lock::read(&path).map_err(Error::msg))
}

/// Fails now if [`replace`] would fail later for want of permission.
pub fn require_writable(path: &Path) -> Result<()> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let probe = tempfile::tempfile_in(target.parent().unwrap_or(Path::new(".")));
    probe.map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// The variant that a lock file gives a program in this case.
pub fn winner(case: &Case) -> Result<Option<Variant>> {
    let built_in = look_up(case, &read(&case.kernel.lock_path)?)?;
    let given = run_time_lock()?.map(|lock| look_up(case, &lock)).transpose()?;
    Ok(given.flatten().or(built_in))
}

/// The variant that `lock` has for this case.
pub fn look_up(case: &Case, lock: &Lock) -> Result<Option<Variant>> {
    if !case.has_variants() {
        return Ok(None);
    }
    // A convolution is looked up as a matmul is, but among entries of its own.
    let (kernel, mut lock) = (case.kernel, lock.only(&case.kernel.fingerprint()));
    let fingerprint = kernel.signature.fingerprint();
    for entry in lock.devices.values_mut().flatten() {
        entry.fingerprint.clone_from(&fingerprint);
    }
    case.backend.look_up(case, &lock)
}

/// Puts the winners where the next build finds them, and returns the files.
pub fn publish<'a>(
    project: &Project,
    catalog: &Catalog,
    device: &Device,
    findings: &[Finding<'a>],
) -> Result<Vec<&'a Path>> {
    let paths = distinct(findings.iter().map(|finding| finding.case.kernel.lock_path.as_path()));
    let entry = |finding @ Finding { case, variant, .. }: &Finding| Entry {
        fingerprint: case.kernel.fingerprint(),
        shape: case.size.key().sizes(),
        threads: case.threads,
        variant: variant.to_string(),
        note: Note {
            name: &case.kernel.name(),
            tiling: &case.kernel.tiling,
            is_usual: catalog.wants_usual_sizes() && case.tensor.is_none(),
            is_software: case.backend.is_software(),
            is_busy: finding.is_busy(),
        }
        .text(),
    };
    update(project, catalog.derived(), &paths, |path, lock| {
        let here =
            findings.iter().filter(|it| it.case.kernel.lock_path == path && it.case.has_variants());
        siblings::record(lock, device, here.map(entry).collect(), catalog.derived());
    })?;
    Ok(paths)
}

/// Changes each of the files, and makes the next build notice.
pub fn update(
    project: &Project,
    derived: &Derived,
    paths: &[&Path],
    mut change: impl FnMut(&Path, &mut Lock),
) -> Result<()> {
    let _guard = guard(project)?;
    let has_new = paths.iter().any(|path| !path.is_file());
    let locks =
        paths.iter().map(|path| read_to_change(path, derived)).collect::<Result<Vec<_>>>()?;
    for (path, mut lock) in paths.iter().zip(locks) {
        change(path, &mut lock);
        replace(path, &lock.to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    touch(project, derived, has_new);
    Ok(())
}

/// A new file hides the one above the workspace from the build, so it starts with its entries.
fn read_to_change(path: &Path, derived: &Derived) -> Result<Lock> {
    let mut lock = read(path)?;
    if let Some(outer) = embedded(path).filter(|file| file != path) {
        console::note(format_args!(
            "note: {} is outside this workspace, so it stays as it is. Builds here now use {}, \
             which takes over their entries; make that a symbolic link to share one file",
            outer.display(),
            path.display()
        ));
        let used =
            Vec::from_iter(derived.kernels.iter().map(|it| it.op.fingerprint(&it.signature)));
        lock.devices.retain(|_, entries| {
            entries.retain(|entry| derived.may_lack || used.contains(&entry.fingerprint));
            !entries.is_empty()
        });
    }
    Ok(lock)
}

/// Two tuners that finish together must not lose each other's winners. Where the file system
/// has no locks, going on is better than losing the run.
fn guard(project: &Project) -> Result<Option<File>> {
    let guard = File::create(project.state_folder()?.join("lock.guard")).ok();
    Ok(guard.filter(|file| file.lock().is_ok()))
}

/// Cargo notices edits to a lock file, but not its first appearance. That also concerns kernels
/// which this run did not see, so any crate that could have one is touched then.
fn touch(project: &Project, derived: &Derived, is_new: bool) {
    let workspace = project.workspace.iter().filter(|_| is_new && derived.may_lack);
    let targets = workspace.flat_map(|it| it.users_and_others().0).flat_map(|user| &user.targets);
    let sources = derived.kernels.iter().map(|description| &description.source);
    let sources = BTreeSet::from_iter(sources.chain(targets.map(|target| &target.src_path)));
    for source in sources.into_iter().filter(|source| project.contains(source)) {
        let file = File::options().append(true).open(source);
        if let Err(error) = file.and_then(|file| file.set_modified(SystemTime::now())) {
            console::note(format_args!(
                "warning: cannot touch {} ({error}); run `cargo clean` to use the winners",
                source.display()
            ));
        }
    }
    if is_new && project.failure.is_some() {
        console::note("note: once cargo can read this crate, run `cargo clean` to use the winners");
    }
}

/// Readers see the old file or the new one, never a part.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    // A symbolic link stays one.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    file.write_all(text.as_bytes())?;
    if let Ok(old) = fs::metadata(&path) {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
