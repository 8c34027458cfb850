//! Reads GGUF model files, including those with tensor types that it does not know.
//!
//! [`Kernel::load`](crate::Kernel::load) packs one of a file's tensors. [`Model`](crate::model::Model)
//! also takes split files, and needs less memory.
//!
//! ```no_run
//! use nibblesmith::gguf::Gguf;
//!
//! let model = Gguf::open("model.gguf")?;
//! let layers: usize = model.get("llama.block_count")?;
//! let tokens: &[String] = model.get("tokenizer.ggml.tokens")?;
//! for tensor in model.tensors() {
//!     if let (Some("q4_k"), &[n, k]) = (tensor.type_name(), tensor.shape()) {
//!         let bytes = model.read_tensor(tensor)?;
//!         println!("{}: {n} rows of {k} weights in {} bytes", tensor.name(), bytes.len());
//!     }
//! }
//! # Ok::<(), nibblesmith::Error>(())
//! ```
//!
//! Little-endian files of versions 2 and 3 are supported. A header may take up to 128 MiB, a key
//! or a tensor's name up to 65535 bytes, a tensor up to 8 dimensions, and arrays may nest 8 deep.
//! Memory grows with the bytes that have been read, never with a length that the file claims.

mod decoder;
mod header;
pub(super) mod raw;
mod tensor;
mod types;
mod value;

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{Error, ErrorKind, Result};
use header::Header;
pub use tensor::Tensor;
#[doc(hidden)]
pub use types::type_name;
pub(crate) use types::why_unread;
pub use value::{Array, Value};

/// A GGUF file whose header has been read and checked. Tensor data is read on demand.
pub struct Gguf<R = File> {
    header: Header,
    source: Mutex<R>,
}

impl Gguf {
    /// Opens a file and reads its header. An error names the path.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        open_regular_file(path).and_then(Self::read).map_err(|error| error.about(path.display()))
    }
}

impl<R: Read + Seek> Gguf<R> {
    /// Reads the header at the start of `source`, which need not be buffered.
    ///
    /// For a file that is mapped into memory, pass a [`Cursor`](std::io::Cursor) and slice the
    /// map with [`Tensor::byte_range`].
    pub fn read(mut source: R) -> Result<Self> {
        let header = Header::read(&mut source)?;
        Ok(Self { header, source: Mutex::new(source) })
    }

    /// Reads the bytes of one of this file's tensors.
    pub fn read_tensor(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        let name = tensor.name();
        ensure!(self.tensor(name) == Some(tensor), "tensor {} is from another file", quoted(name));
        let range = tensor.byte_range();
        // Every use starts with a seek, so a panic in another thread leaves nothing broken.
        let mut source = self.source.lock().unwrap_or_else(PoisonError::into_inner);
        read_at(&mut *source, range.start, range.end - range.start)
            .map_err(|error| error.about(format_args!("tensor {}", quoted(name))))
    }
}

impl<R> Gguf<R> {
    /// The metadata value with this key, as one of the types that a [`Value`] converts to.
    /// Integers convert if they fit, whatever their width in the file.
    ///
    /// # Errors
    /// If it is missing or of another kind. The message names the key.
    pub fn get<'a, T: TryFrom<&'a Value, Error = Error>>(&'a self, key: &str) -> Result<T> {
        let missing = || Error::new(format!("the metadata has no {}", quoted(key)));
        self.value(key)
            .ok_or_else(missing)?
            .try_into()
            .map_err(|error: Error| error.about(quoted(key)))
    }

    /// The metadata value with this key, as it is stored.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.header.metadata.get(key)
    }

    /// All metadata, sorted by key.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.header.metadata.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.header.tensor_indices.get(name).map(|&index| &self.header.tensors[index])
    }

    /// Each tensor starts at a multiple of this.
    pub(super) fn alignment(&self) -> u64 {
        self.header.alignment
    }

    /// All tensors, in the order of the header.
    pub fn tensors(&self) -> &[Tensor] {
        &self.header.tensors
    }
}

// Leaves the values out, since a vocabulary would fill the screen.
impl<R> fmt::Debug for Gguf<R> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Gguf")
            .field("keys", &self.header.metadata.keys())
            .field("tensors", &self.header.tensors)
            .finish_non_exhaustive()
    }
}

fn open_regular_file(path: &Path) -> Result<File> {
    // Asked before opening, because opening a named pipe blocks.
    let kind = path.metadata().map_err(io_error)?.file_type();
    ensure!(!kind.is_dir(), InvalidFile, "this is a folder, not a GGUF file");
    ensure!(kind.is_file(), InvalidFile, "this is a pipe or a device, not a GGUF file");
    File::open(path).map_err(io_error)
}

fn read_at(source: &mut (impl Read + Seek), start: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = memory::reserved(usize::try_from(length).unwrap_or(usize::MAX), "its data")?;
    source.seek(SeekFrom::Start(start)).map_err(io_error)?;
    let found = source.take(length).read_to_end(&mut bytes).map_err(io_error)?;
    ensure!(
        found as u64 == length,
        InvalidFile,
        "the file has shrunk to {found} of its {length} bytes"
    );
    Ok(bytes)
}

pub(super) fn io_error(error: std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::OutOfMemory => {
            ErrorKind::OutOfMemory.error("there is no memory to read it")
        }
        _ => ErrorKind::Io.error(error.to_string()),
    }
}

/// A name for a message. One with a corrupt length holds up to 64 KiB of whatever followed it.
pub(crate) fn quoted(name: &str) -> String {
    const MAX_QUOTED_CHARS: usize = 100;
    match name.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}... ({} bytes)", &name[..end], name.len()),
        None => format!("{name:?}"),
    }
}
