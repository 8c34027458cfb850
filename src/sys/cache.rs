//! Files of machine code, each with a checksum. One that a power cut, a full disk or a bad copy has
//! damaged counts as absent, and is compiled again. Any number of processes may share a folder.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::hash::{BuildHasher, DefaultHasher, Hasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// `None` unless the entry is as it was written.
pub fn read(entry: &Path) -> Option<Vec<u8>> {
    let (expected, code) = (fs::read(checksum_path(entry)).ok()?, fs::read(entry).ok()?);
    (expected == checksum(entry, &code)).then_some(code)
}

/// Writes a cache entry, with the checksum that reading it checks.
pub fn write(entry: &Path, code: &[u8]) -> io::Result<()> {
    let checksum_path = checksum_path(entry);
    checksum_path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match replace(entry, code, entry) {
        Ok(()) => replace(&checksum_path, &checksum(entry, code), entry),
        // Another process was quicker, and Windows does not replace a library that is loaded.
        Err(_) if read(entry).is_some() => Ok(()),
        Err(error) => Err(error),
    }
}

/// Writes a draft beside `entry` and renames it, so that nobody reads a part.
fn replace(path: &Path, bytes: &[u8], entry: &Path) -> io::Result<()> {
    let draft = entry.with_added_extension(format!("{:x}.draft", RandomState::new().hash_one(())));
    let written = fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Marks an entry as just used, so that [`trim`] takes it last.
pub fn touch(entry: &Path) -> io::Result<()> {
    File::options().write(true).open(entry)?.set_modified(SystemTime::now())
}

/// Of the files whose names contain `mark`, removes the least recently used until the rest fit
/// `most_bytes`. That includes the drafts that killed processes left.
pub fn trim(folder: &Path, mark: &str, most_bytes: u64) -> io::Result<()> {
    let files = fs::read_dir(folder)?.flatten();
    let ours = files.filter(|file| file.file_name().to_string_lossy().contains(mark));
    let mut entries = Vec::from_iter(ours.filter_map(|file| {
        let metadata = file.metadata().ok()?;
        Some((Reverse(metadata.modified().ok()?), metadata.len(), file.path()))
    }));
    entries.sort_unstable();
    let mut total = 0u64;
    for (_, bytes, entry) in entries {
        total = total.saturating_add(bytes);
        if total > most_bytes {
            // Another process may have removed them already.
            let _ = [checksum_path(&entry), entry].map(fs::remove_file);
        }
    }
    Ok(())
}

/// Should another release of Rust hash differently, that costs only a compilation.
fn checksum(entry: &Path, code: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(entry.file_name().unwrap_or_default().as_encoded_bytes());
    hasher.write(code);
    hasher.finish().to_le_bytes()
}

fn checksum_path(entry: &Path) -> PathBuf {
    entry.with_file_name("checksums").join(entry.file_name().unwrap_or_default())
}
