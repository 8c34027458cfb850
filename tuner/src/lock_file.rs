//! Reads and rewrites `nibblesmith.lock`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Error, Result};
use nibblesmith::internal::gpu::variant;
use nibblesmith::internal::{choose, run_time_lock};
use nibblesmith_dsl::description::Description;
use nibblesmith_dsl::lock::{Device, Entry, Lock};

use crate::case::{Case, Finding};
use crate::catalog::Catalog;
use crate::cli::distinct;
use crate::hardware::Set;
use crate::project::Project;
use crate::variant::Variant;
use crate::{console, gpu, siblings};

/// An empty lock if there is no file.
pub fn read(path: &Path) -> Result<Lock> {
    if path.exists() { Lock::read(path).map_err(Error::msg) } else { Ok(Lock::default()) }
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
    let (Case { kernel, set, threads, .. }, shape) = (case, case.size().key());
    // A convolution is looked up as a matmul is, but among entries of its own.
    let (set, threads, lock) = (*set, *threads, &mut lock.only(&kernel.fingerprint()));
    for entry in lock.devices.values_mut().flatten() {
        entry.fingerprint = kernel.signature.fingerprint();
    }
    Ok(match set {
        Set::Cpu(isa) => {
            choose(lock, &kernel.signature, &kernel.space(isa), isa, shape.sizes(), threads)
                .map(Variant::Cpu)
        }
        Set::Gpu(gpu, input) => {
            let rendered = gpu::kernel(&kernel.signature, lock.clone());
            let matmul = gpu::matrix((&rendered, &kernel.signature), &gpu.target, shape)?;
            let (variant, is_tuned) = variant(&matmul, shape.m, input);
            is_tuned.then_some(Variant::Gpu(variant))
        }
    })
}

/// Puts the winners where the next build finds them, and returns the files.
pub fn publish<'a>(
    project: &Project,
    catalog: &Catalog,
    device: &Device,
    findings: &[Finding<'a>],
) -> Result<Vec<&'a Path>> {
    let paths = distinct(findings.iter().map(|finding| finding.case.kernel.lock_path.as_path()));
    let _guard = guard(project)?;
    for &path in &paths {
        let mut lock = read(path)?;
        let here =
            findings.iter().filter(|it| it.case.kernel.lock_path == path && it.case.has_variants());
        siblings::record(&mut lock, device, here.map(entry).collect(), catalog.descriptions());
        replace(path, &lock.to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    touch(project, catalog.descriptions());
    Ok(paths)
}

/// Two tuners that finish together must not lose each other's winners. Where the file system
/// has no locks, going on is better than losing the run.
pub fn guard(project: &Project) -> Result<Option<File>> {
    let guard = File::create(project.state_folder()?.join("lock.guard")).ok();
    Ok(guard.filter(|file| file.lock().is_ok()))
}

/// Cargo notices edits to a lock file, but not its first appearance.
pub fn touch(project: &Project, derived: &[Description]) {
    let sources = derived.iter().map(|description| description.source.as_path());
    for source in distinct(sources.filter(|source| project.contains(source))) {
        let file = File::options().append(true).open(source);
        if let Err(error) = file.and_then(|file| file.set_modified(SystemTime::now())) {
            console::note(format_args!(
                "warning: cannot touch {} ({error}); run `cargo clean` to use the winners",
                source.display()
            ));
        }
    }
}

fn entry(Finding { case, variant, .. }: &Finding) -> Entry {
    Entry {
        fingerprint: case.kernel.fingerprint(),
        shape: case.size().key().sizes(),
        threads: case.threads,
        variant: variant.to_string(),
        note: note(&case.kernel.name(), case.set.gpu().is_some_and(|gpu| gpu.software)),
    }
}

/// The comment of an entry. `name` is a scheme's, or those of the structs that derive the kernel.
pub fn note(name: &str, is_software: bool) -> String {
    if is_software { format!("{name} (timed in software, not on a GPU)") } else { name.into() }
}

/// Readers see the old file or the new one, never a part.
pub fn replace(path: &Path, text: &str) -> io::Result<()> {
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
