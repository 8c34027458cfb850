//! What a tensor is, and where in the file it lies.

use std::ops::{Range, RangeInclusive};

use super::decoder::Decoder;
use super::quoted;
use super::types::GgmlType;
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// ggml stops at 4, but files of video models have 5.
const MAX_RANK: u32 = 8;

/// The description of one tensor in a [`Gguf`](super::Gguf) file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    name: String,
    shape: Vec<usize>,
    type_id: u32,
    type_name: Option<&'static str>,
    byte_range: Range<u64>,
}

impl Tensor {
    /// The name, such as `blk.0.attn_q.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dimensions, outermost first: a weight matrix is `[N, K]`, and blocks run along K.
    ///
    /// This is the order of NumPy and PyTorch. The file and ggml list them in reverse.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number that stands for the type in the file, whether or not this reader knows it.
    pub fn type_id(&self) -> u32 {
        self.type_id
    }

    /// The type's name in lower case, such as `q4_k`, if ggml 0.26, ik_llama.cpp or Bonsai 2 has it.
    ///
    /// Forks reuse ids. So a fork's type counts as unknown unless the tensor has that type's size.
    pub fn type_name(&self) -> Option<&'static str> {
        self.type_name
    }

    /// Where the data lies, counted from the start of the file.
    ///
    /// For an unknown type it reaches to the next tensor or the end of the file, so it may end
    /// in padding.
    pub fn byte_range(&self) -> Range<u64> {
        self.byte_range.clone()
    }
}

/// A tensor as the header lists it.
pub(super) struct Entry {
    name: String,
    shape: Vec<usize>,
    type_id: u32,
    /// Counted from the start of the data section.
    offset: u64,
    /// In bytes, if ggml has the type or the tensor is empty.
    size: Option<u64>,
    /// The sizes that a fork's type of this id would have: without padding, and with it.
    size_in_fork: Option<RangeInclusive<u64>>,
}

impl Entry {
    /// Reads what follows the name.
    pub fn read(decoder: &mut Decoder, name: &str, alignment: u64) -> Result<Self> {
        let rank = decoder.u32()?;
        ensure!(rank <= MAX_RANK, InvalidFile, "it has {rank} dimensions; the limit is {MAX_RANK}");
        let mut dimensions = decoder.list(rank.into(), 8, Decoder::u64)?;
        dimensions.reverse();
        let type_id = decoder.u32()?;
        let offset = decoder.u64()?;
        ensure!(
            offset.is_multiple_of(alignment),
            InvalidFile,
            "its offset {offset} is not a multiple of the alignment {alignment}"
        );
        let size = size_in_bytes(&dimensions, type_id)?;
        let size_in_fork =
            GgmlType::from_id(type_id).filter(GgmlType::is_of_a_fork).and_then(|it| {
                let size = it.size(dimensions.iter().product(), *dimensions.last()?)?;
                Some(size..=size.checked_next_multiple_of(alignment)?)
            });
        let shape = dimensions.iter().map(|&dimension| dimension as usize).collect();
        Ok(Self { name: name.into(), shape, type_id, offset, size, size_in_fork })
    }
}

fn size_in_bytes(shape: &[u64], type_id: u32) -> Result<Option<u64>> {
    let too_large = || ErrorKind::InvalidFile.error(format!("its shape {shape:?} is too large"));
    // Zeros are left out, so that callers can multiply any of the dimensions without overflow.
    let elements = shape
        .iter()
        .try_fold(1, |product: u64, &dimension| product.checked_mul(dimension.max(1)))
        .filter(|&product| isize::try_from(product).is_ok())
        .ok_or_else(too_large)?;
    let elements = if shape.contains(&0) { 0 } else { elements };
    let known = GgmlType::from_id(type_id).filter(|known| !known.is_of_a_fork());
    let Some(known @ GgmlType { name, block_length, .. }) = known else {
        return Ok((elements == 0).then_some(0));
    };
    let k = shape.last().copied().unwrap_or(1);
    ensure!(
        k.is_multiple_of(block_length),
        InvalidFile,
        "its row length {k} is not a multiple of {name}'s block length {block_length}"
    );
    known.size(elements, k).map(Some).ok_or_else(too_large)
}

/// Gives each tensor its bytes, which must lie within the file and belong to no other tensor.
pub(super) fn locate(
    entries: Vec<Entry>,
    data_start: u64,
    file_length: u64,
) -> Result<Vec<Tensor>> {
    let start_of = |entry: &Entry| data_start.saturating_add(entry.offset);
    for entry @ Entry { name, size, .. } in &entries {
        // Wider than the operands, so that the message is right for any offset.
        let end = u128::from(data_start) + u128::from(entry.offset) + u128::from(size.unwrap_or(1));
        ensure!(
            end <= file_length.into(),
            InvalidFile,
            "tensor {} needs a file of {end} bytes, but this one has {file_length}; \
             it is truncated or corrupt",
            quoted(name)
        );
    }

    let mut occupied: Vec<&Entry> = entries.iter().filter(|entry| entry.size != Some(0)).collect();
    nibblesmith_dsl::sort_by_key(&mut occupied, |entry| entry.offset);
    for (entry, next) in occupied.iter().zip(occupied.iter().skip(1)) {
        ensure!(
            entry.offset + entry.size.unwrap_or(1) <= next.offset,
            InvalidFile,
            "tensor {} starts at byte {}, inside tensor {}",
            quoted(&next.name),
            start_of(next),
            quoted(&entry.name)
        );
    }

    let starts: Vec<u64> = occupied.into_iter().map(start_of).collect();
    let tensors = entries.into_iter().map(|entry| {
        let start = start_of(&entry);
        let room = entry.size.unwrap_or_else(|| {
            let next = starts.partition_point(|&other| other <= start);
            starts.get(next).copied().unwrap_or(file_length) - start
        });
        let Entry { name, shape, type_id, size_in_fork, .. } = entry;
        let size_in_fork = size_in_fork.filter(|sizes| sizes.contains(&room));
        let known =
            GgmlType::from_id(type_id).filter(|it| !it.is_of_a_fork() || size_in_fork.is_some());
        let end = start + size_in_fork.map_or(room, |sizes| *sizes.start());
        Tensor { name, shape, type_id, type_name: known.map(|it| it.name), byte_range: start..end }
    });
    Ok(tensors.collect())
}
