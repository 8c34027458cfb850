//! The order of things in a header: signature, counts, metadata, tensors.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek, SeekFrom};

use super::decoder::Decoder;
use super::tensor::{self, Entry, Tensor};
use super::{Value, io_error, quoted};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{ErrorKind, Result};

const DEFAULT_ALIGNMENT: u64 = 32;
/// A name of one letter with its length, a type and a value of one byte.
const MIN_PAIR_BYTES: u64 = 9 + 4 + 1;
/// A name of one letter with its length, a rank of zero, a type and an offset.
const MIN_TENSOR_BYTES: u64 = 9 + 4 + 4 + 8;
/// The memory that a tensor or a metadata entry takes in lists and maps, with a usual name.
const HELD_BYTES: usize = 512;

/// Everything in a file but the tensors' data.
pub(super) struct Header {
    pub metadata: BTreeMap<String, Value>,
    pub tensors: Vec<Tensor>,
    pub tensor_indices: HashMap<String, usize>,
    pub alignment: u64,
}

impl Header {
    pub fn read(source: &mut (impl Read + Seek)) -> Result<Self> {
        let file_length = source.seek(SeekFrom::End(0)).map_err(io_error)?;
        ensure!(file_length > 0, InvalidFile, "the file is empty");
        source.rewind().map_err(io_error)?;
        Self::decode(&mut Decoder::new(source, file_length), file_length)
    }

    fn decode(decoder: &mut Decoder, file_length: u64) -> Result<Self> {
        check_signature(decoder.bytes()?)?;
        let tensor_count = decoder.u64()?;
        let pair_count = decoder.u64()?;
        let metadata = read_metadata(decoder, pair_count)?;
        let alignment = alignment(&metadata)?;

        decoder.ensure_room(tensor_count, MIN_TENSOR_BYTES, "tensors")?;
        let mut entries = Vec::new();
        let mut tensor_indices = HashMap::new();
        for index in 0..tensor_count as usize {
            require_room(index, "the list of tensors")?;
            let name = decoder.name().map_err(|e| e.about(format_args!("tensor {index}")))?;
            let earlier = tensor_indices.insert(name.clone(), index);
            ensure!(earlier.is_none(), InvalidFile, "two tensors are named {}", quoted(&name));
            let entry = Entry::read(decoder, &name, alignment);
            entries.push(entry.map_err(|e| e.about(format_args!("tensor {}", quoted(&name))))?);
        }
        let data_start = decoder.position().next_multiple_of(alignment);
        let tensors = tensor::locate(entries, data_start, file_length)?;
        Ok(Self { metadata, tensors, tensor_indices, alignment })
    }
}

/// A count may be corrupt, so memory is asked for as entries arrive: whenever they have doubled.
fn require_room(entries: usize, what: &str) -> Result<()> {
    memory::require(if entries.is_power_of_two() { entries } else { 0 }, HELD_BYTES, what)
}

/// Checks the magic and the version, and recognizes what people often have instead.
fn check_signature(signature: [u8; 8]) -> Result<()> {
    ensure!(
        &signature != b"version ",
        InvalidFile,
        "this looks like a Git LFS pointer, not the model; fetch that with `git lfs pull`"
    );
    let [magic @ .., a, b, c, d] = signature;
    ensure!(
        &magic == b"GGUF",
        InvalidFile,
        "not a GGUF file: it starts with \"{}\", not \"GGUF\"",
        magic.escape_ascii()
    );
    let version = u32::from_le_bytes([a, b, c, d]);
    ensure!(
        !(1..=3).contains(&version.swap_bytes()),
        Unsupported,
        "this GGUF file is big-endian; only little-endian files are supported"
    );
    ensure!(
        matches!(version, 2 | 3),
        Unsupported,
        "GGUF version {version} is not supported, only 2 and 3"
    );
    Ok(())
}

fn read_metadata(decoder: &mut Decoder, count: u64) -> Result<BTreeMap<String, Value>> {
    decoder.ensure_room(count, MIN_PAIR_BYTES, "metadata entries")?;
    let mut metadata = BTreeMap::new();
    for index in 0..count {
        require_room(index as usize, "the metadata")?;
        let key = decoder.name().map_err(|e| e.about(format_args!("metadata entry {index}")))?;
        ensure!(
            !metadata.contains_key(&key),
            InvalidFile,
            "two metadata entries have the key {}",
            quoted(&key)
        );
        let value =
            Value::read(decoder).map_err(|e| e.about(format_args!("metadata {}", quoted(&key))))?;
        metadata.insert(key, value);
    }
    Ok(metadata)
}

fn alignment(metadata: &BTreeMap<String, Value>) -> Result<u64> {
    match metadata.get("general.alignment") {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(&Value::U32(bytes)) => {
            ensure!(
                bytes.is_power_of_two(),
                InvalidFile,
                "general.alignment is {bytes}, not a power of two"
            );
            Ok(bytes.into())
        }
        Some(_) => Err(ErrorKind::InvalidFile.error("general.alignment is not a u32")),
    }
}
