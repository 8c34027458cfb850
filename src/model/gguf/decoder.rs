//! Reads numbers, strings and lists, and trusts no length.

use std::io::{BufReader, Read};

use super::io_error;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{ErrorKind, Result};

/// Several times the largest vocabularies. Without it, a corrupt length in a large file would
/// have us read gigabytes of weights as metadata.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_NAME_BYTES: u64 = 65535;

/// A position in the header of a file of known length.
pub(super) struct Decoder<'a> {
    source: BufReader<&'a mut dyn Read>,
    position: u64,
    file_length: u64,
}

impl<'a> Decoder<'a> {
    pub fn new(source: &'a mut dyn Read, file_length: u64) -> Self {
        Self { source: BufReader::new(source), position: 0, file_length }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.ensure_room(N as u64, 1, "bytes")?;
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes).map_err(io_error)?;
        self.position += N as u64;
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A string value. Some vocabularies hold tokens that are not UTF-8, which is no reason to
    /// refuse the weights.
    pub fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        String::from_utf8(self.string_bytes(length)?).or_else(|error| {
            // A wrong byte becomes three, in a string that grows by doubling.
            memory::require(error.as_bytes().len(), 6, "text")?;
            Ok(String::from_utf8_lossy(error.as_bytes()).into_owned())
        })
    }

    /// A key, or the name of a tensor.
    pub fn name(&mut self) -> Result<String> {
        let start = self.position;
        let length = self.u64()?;
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&length),
            InvalidFile,
            "the name at byte {start} has {length} bytes, not 1 to {MAX_NAME_BYTES}"
        );
        String::from_utf8(self.string_bytes(length)?).map_err(|_| {
            ErrorKind::InvalidFile.error(format!("the name at byte {start} is not UTF-8"))
        })
    }

    /// `count` items of at least `min_bytes` each. The list grows as they arrive.
    pub fn list<T>(
        &mut self,
        count: u64,
        min_bytes: u64,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.ensure_room(count, min_bytes, "elements")?;
        memory::try_collect((0..count).map(|_| item(self)), "a list")
    }

    /// Refuses `count` items of at least `min_bytes` each if they cannot follow here.
    pub fn ensure_room(&self, count: u64, min_bytes: u64, items: &str) -> Result<()> {
        let Self { position, file_length, .. } = *self;
        let end = count.saturating_mul(min_bytes).saturating_add(position);
        ensure!(
            end <= file_length,
            InvalidFile,
            "{count} {items} at byte {position} do not fit in the file's {file_length} bytes; \
             it is truncated or corrupt"
        );
        ensure!(
            end <= MAX_HEADER_BYTES,
            InvalidFile,
            "{count} {items} at byte {position} take the header past its limit of \
             {MAX_HEADER_BYTES} bytes; the file is probably corrupt"
        );
        Ok(())
    }

    fn string_bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        self.ensure_room(length, 1, "bytes of text")?;
        let mut bytes = Vec::with_capacity(length.min(4096) as usize);
        let found = (&mut self.source).take(length).read_to_end(&mut bytes).map_err(io_error)?;
        self.position += found as u64;
        ensure!(
            found as u64 == length,
            InvalidFile,
            "the file has shrunk to {} bytes",
            self.position
        );
        Ok(bytes)
    }
}
