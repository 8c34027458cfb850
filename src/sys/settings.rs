//! What the environment and [`use_lock`] decide for the whole process.

use std::env;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::lock::Lock;

use super::detect::{fastest_isa, missing_features};
use super::error::ensure;
use super::pool::MAX_THREADS;
use crate::{Error, ErrorKind, Result};

static CHOSEN_LOCK: Mutex<Option<Arc<Lock>>> = Mutex::new(None);

/// Lets a lock file pick among the compiled tiles, for all weights packed from now on.
///
/// This is how a program that is already built follows a tuning made on its user's machine. The
/// file takes the place of the one that `NIBBLESMITH_LOCK` names, and goes before the one
/// embedded at build time. Entries for other devices, kernels or tiles are ignored.
pub fn use_lock(path: impl AsRef<Path>) -> Result<()> {
    let lock = read_lock(path.as_ref())?;
    *CHOSEN_LOCK.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(lock));
    Ok(())
}

fn read_lock(path: &Path) -> Result<Lock> {
    let kind = || if File::open(path).is_ok() { ErrorKind::InvalidFile } else { ErrorKind::Io };
    Lock::read(path).map_err(|message| kind().error(message))
}

/// The file given to [`use_lock`], or else the one that `NIBBLESMITH_LOCK` names.
pub fn run_time_lock() -> Result<Option<Arc<Lock>>> {
    static NAMED: LazyLock<Result<Option<Arc<Lock>>>> = LazyLock::new(|| {
        let path = env::var_os("NIBBLESMITH_LOCK").filter(|path| !path.is_empty());
        let lock = path.map(|path| read_lock(path.as_ref()).map(Arc::new)).transpose();
        lock.map_err(|error| error.about("NIBBLESMITH_LOCK"))
    });
    let chosen = CHOSEN_LOCK.lock().unwrap_or_else(PoisonError::into_inner).clone();
    if chosen.is_some() { Ok(chosen) } else { NAMED.clone() }
}

/// The set that `NIBBLESMITH_ISA` names, or else the fastest that this processor runs.
pub fn active_isa() -> Result<Isa> {
    static ISA: LazyLock<Result<Isa>> = LazyLock::new(|| {
        let Some(name) = variable("NIBBLESMITH_ISA") else {
            return Ok(fastest_isa());
        };
        let isa = name.parse().map_err(|error| Error::new(format!("NIBBLESMITH_ISA: {error}")))?;
        let missing = missing_features(isa);
        ensure!(
            missing.is_empty(),
            Unsupported,
            "NIBBLESMITH_ISA asks for {isa}, but this processor lacks {}",
            missing.join(", ")
        );
        Ok(isa)
    });
    ISA.clone()
}

/// The number in `NIBBLESMITH_THREADS`, or else the processors that this process may use.
pub fn default_threads() -> Result<usize> {
    static THREADS: LazyLock<Result<usize>> = LazyLock::new(|| {
        let Some(text) = variable("NIBBLESMITH_THREADS") else {
            return Ok(std::thread::available_parallelism()
                .map_or(1, usize::from)
                .min(MAX_THREADS));
        };
        let count = text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count));
        count.ok_or_else(|| {
            Error::new(format!(
                "NIBBLESMITH_THREADS is `{text}`, not a number from 1 to {MAX_THREADS}"
            ))
        })
    });
    THREADS.clone()
}

/// Where compiled code is kept: the folder in `NIBBLESMITH_CACHE`, or else ours in the user's cache.
/// There is none if the variable is `off`, or the user has no home.
#[cfg(feature = "cudarc")]
pub fn cache_folder() -> Result<Option<std::path::PathBuf>> {
    use etcetera::BaseStrategy;

    static FOLDER: LazyLock<Result<Option<std::path::PathBuf>>> = LazyLock::new(|| {
        let Some(value) = env::var_os("NIBBLESMITH_CACHE").filter(|value| !value.is_empty()) else {
            let folders = etcetera::choose_base_strategy().ok();
            return Ok(folders.map(|folders| folders.cache_dir().join("nibblesmith")));
        };
        if value.eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        // Or else `0` and `false` would become folders, wherever the program happens to run.
        ensure!(
            Path::new(&value).is_absolute(),
            "NIBBLESMITH_CACHE is `{}`, not `off` or an absolute path",
            value.display()
        );
        Ok(Some(value.into()))
    });
    FOLDER.clone()
}

fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}
