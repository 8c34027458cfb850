//! Metadata as a file has it, for copying: a [`Value`] has lost the bytes that are not UTF-8.

use std::path::Path;

use super::decoder::Decoder;
use super::{Value, io_error, open_regular_file, read_at};
use crate::Result;

/// Each key of a GGUF file that has been opened before, with the bytes of its whole entry.
pub fn raw_metadata(path: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let read = || {
        let mut file = open_regular_file(path)?;
        let length = file.metadata().map_err(io_error)?.len();
        let mut decoder = Decoder::new(&mut file, length);
        // The signature, and the number of tensors.
        decoder.bytes::<16>()?;
        let count = decoder.u64()?;
        let entries = decoder.list(count, 1, |decoder| {
            let (start, key) = (decoder.position(), decoder.name()?);
            Value::read(decoder).map(|_| (key, start, decoder.position() - start))
        })?;
        let copy = |(key, start, length)| Ok((key, read_at(&mut file, start, length)?));
        entries.into_iter().map(copy).collect::<Result<_>>()
    };
    read().map_err(|error| error.about(path.display()))
}
