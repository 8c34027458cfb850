//! Schemes whose rows have a header. A whole row is quantized as one long block, in which each of
//! the scheme's blocks has whole words, and a copy of the header.

use nibblesmith_dsl::ir::encoding::{
    CodeWriter, CodebookWriter, Digits, Encoding, Move, Parameter, Parity, Shared, Slot,
};

use crate::Result;
use crate::sys::memory;

/// The encoding of a row of `blocks` blocks.
pub(super) fn join(one: &Encoding, blocks: usize) -> Encoding {
    let words = one.blank.len();
    let moved = |moves: &[Move], block: usize| -> Vec<Move> {
        moves.iter().map(|step| Move { word: step.word + block * words, ..*step }).collect()
    };
    let in_each = |lists: &[Vec<Move>]| -> Vec<Vec<Move>> {
        (0..blocks).flat_map(|block| lists.iter().map(move |moves| moved(moves, block))).collect()
    };
    let is_in_header = |slot: &Slot| {
        let byte = |step: &Move| 4 * step.word + step.mask.trailing_zeros() as usize / 8;
        slot.moves.first().is_some_and(|step| byte(step) >= one.block_bytes - one.header_bytes)
    };
    let parameter = |Parameter { group, slots }: &Parameter| {
        let copy = |slot: &Slot, block: usize| Slot {
            groups: slot.groups.iter().map(|index| index + block * (one.block / group)).collect(),
            values: slot.values,
            moves: moved(&slot.moves, block),
        };
        let mut joined = Vec::new();
        for slot in slots {
            let copies = (0..blocks).map(|block| copy(slot, block));
            match is_in_header(slot) {
                true => joined.extend(copies.reduce(merge)),
                false => joined.extend(copies),
            }
        }
        if let [only] = &mut joined[..] {
            only.groups = vec![0];
            return Parameter { group: blocks * one.block, slots: joined };
        }
        Parameter { group: *group, slots: joined }
    };
    let digits = |Digits { patterns, shared }: &Digits| {
        let copy = |Shared { digits, moves }: &Shared, block: usize| Shared {
            digits: digits.iter().map(|&(byte, worth)| (byte + 4 * words * block, worth)).collect(),
            moves: moved(moves, block),
        };
        let copies = (0..blocks).flat_map(|block| shared.iter().map(move |one| copy(one, block)));
        Digits { patterns: patterns.clone(), shared: copies.collect() }
    };
    let parity = |Parity { masks, remainder }: &Parity, block: usize| Parity {
        masks: masks.iter().map(|&(weight, mask)| (weight + block * one.block, mask)).collect(),
        remainder: *remainder,
    };
    let codebook = |CodebookWriter { codebook, indices }: &CodebookWriter| CodebookWriter {
        codebook: codebook.clone(),
        indices: in_each(indices),
    };
    Encoding {
        block: blocks * one.block,
        block_bytes: blocks * 4 * words,
        header_bytes: 0,
        blank: one.blank.repeat(blocks),
        codes: in_each(&one.codes),
        writer: match &one.writer {
            same @ (CodeWriter::Stored | CodeWriter::Computed(..)) => same.clone(),
            CodeWriter::WithParities(all) => {
                let copies =
                    (0..blocks).flat_map(|block| all.iter().map(move |it| parity(it, block)));
                CodeWriter::WithParities(copies.collect())
            }
            CodeWriter::Digits(all) => CodeWriter::Digits(all.iter().map(digits).collect()),
            CodeWriter::Codebooks(all, levels) => {
                CodeWriter::Codebooks(all.iter().map(codebook).collect(), levels.clone())
            }
        },
        parameters: one.parameters.iter().map(parameter).collect(),
        ..one.clone()
    }
}

fn merge(mut slot: Slot, other: Slot) -> Slot {
    slot.groups.extend(other.groups);
    slot.moves.extend(other.moves);
    slot
}

/// From the blocks of [`join`] to the rows of a file.
pub(super) fn split(
    one: &Encoding,
    blocks: usize,
    derive: Option<fn(&mut [u8])>,
    mut joined: Vec<u8>,
) -> Result<Vec<u8>> {
    let mut bytes = memory::reserved(joined.len(), super::BYTES)?;
    for (index, block) in joined.chunks_exact_mut(4 * one.blank.len()).enumerate() {
        derive.inspect(|derive| derive(block));
        let (own, header) = block[..one.block_bytes].split_at(one.block_bytes - one.header_bytes);
        if index % blocks == 0 {
            bytes.extend(header);
        }
        bytes.extend(own);
    }
    Ok(bytes)
}
