//! Machine code for one device: from the cache on disk, or else from NVRTC.

use std::path::{Path, PathBuf};

use nibblesmith_dsl::stable_hash;

use super::compile::{self, Source};
use super::nvrtc::nvrtc_version;
use crate::Result;
use crate::sys::cache;

/// Room for several thousand programs.
const MOST_BYTES: u64 = 256 << 20;

/// In the name of every entry. Other files in the folder are never removed.
const MARK: &str = ".nvrtc";

/// Compiles for one compute capability, and keeps the results.
#[derive(Clone)]
pub struct Cubins {
    capability: u32,
    folder: Option<PathBuf>,
}

/// What the driver loads.
pub struct Code {
    /// A cubin, or PTX for a device that is newer than NVRTC.
    pub image: Vec<u8>,
    /// Whether it was found on disk, rather than compiled.
    pub was_cached: bool,
}

impl Cubins {
    /// Without a `cache` folder, nothing is kept.
    pub fn new(capability: u32, cache: Option<&Path>) -> Self {
        Self { capability, folder: cache.map(|cache| cache.join("cubins")) }
    }

    /// Whether [`get`](Self::get) would compile nothing.
    pub fn has<'a>(&self, source: impl Into<Source<'a>>) -> bool {
        self.entry(source.into()).ok().flatten().is_some_and(|entry| cache::read(&entry).is_some())
    }

    /// A cache that cannot be read or written only costs time.
    pub fn get<'a>(&self, source: impl Into<Source<'a>>) -> Result<Code> {
        let source = source.into();
        let entry = self.entry(source)?;
        if let Some(entry) = &entry
            && let Some(image) = cache::read(entry)
        {
            let _ = cache::touch(entry);
            return Ok(Code { image, was_cached: true });
        }
        let image = compile::for_device(source, self.capability)?;
        if let Some((entry, folder)) = entry.zip(self.folder.as_ref()) {
            let _ = cache::write(&entry, &image);
            let _ = cache::trim(folder, MARK, MOST_BYTES);
        }
        Ok(Code { image, was_cached: false })
    }

    /// The file for `source`, whose name covers all that the code depends on. It fails unless there
    /// is an NVRTC whose code the driver runs.
    fn entry(&self, source: Source) -> Result<Option<PathBuf>> {
        let (nvrtc, capability) = (nvrtc_version()?, self.capability);
        // The release stands for the options that `compile` adds when it tries again.
        let (release, options) = (env!("CARGO_PKG_VERSION"), compile::options(source, capability));
        let hash = stable_hash(&format!("{release} {options:?}\n{}", source.text));
        // File systems take 255 bytes, and the hash tells long names apart.
        let name = format!("{:.160}.sm_{capability}{MARK}{nvrtc}.{hash:016x}.cubin", source.name);
        Ok(self.folder.as_ref().map(|folder| folder.join(name)))
    }
}
