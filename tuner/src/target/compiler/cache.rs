//! Files of machine code, each with a checksum. One that a power cut, a full disk or a bad copy has
//! damaged counts as absent, and is compiled again.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// `None` unless the entry is as it was written.
pub fn read(entry: &Path) -> Option<Vec<u8>> {
    let (expected, code) = (fs::read(checksum_path(entry)).ok()?, fs::read(entry).ok()?);
    (expected == checksum(&code)).then_some(code)
}

/// Writes a cache entry, with the checksum that reading it checks.
pub fn write(entry: &Path, code: &[u8]) -> io::Result<()> {
    let checksum_path = checksum_path(entry);
    checksum_path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Written aside and renamed, so that a worker never loads a part.
    let folder = entry.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    file.write_all(code)?;
    match file.into_temp_path().persist(entry) {
        Ok(()) => fs::write(checksum_path, checksum(code)),
        // Another tuner was quicker, and Windows does not replace a library that is loaded.
        Err(_) if read(entry).is_some() => Ok(()),
        Err(refusal) => Err(refusal.error),
    }
}

/// Should another release of Rust hash differently, that costs only a compilation.
fn checksum(code: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(code);
    hasher.finish().to_le_bytes()
}

fn checksum_path(entry: &Path) -> PathBuf {
    entry.with_file_name("checksums").join(entry.file_name().unwrap_or_default())
}
