//! Brings a tensor into the form that a scheme declares, where writers differ in a detail.

use std::sync::Mutex;

use nibblesmith_dsl::ir::types::Type;

use super::storage::{numbers, widen};
use crate::Result;
use crate::sys::memory;
use crate::sys::plain::bytes;
use crate::sys::pool::Pool;

const WHAT: &str = "a converted tensor";
const WORD_BITS: usize = 32;

/// Each is given the bytes of one matrix's tensor, whose shape has been checked.
#[derive(Clone, Copy)]
pub(super) enum Conversion {
    /// From this type to `f32`.
    Widen(Type),
    /// From `[rows, columns]` to `[columns, rows]`.
    Transpose([usize; 2]),
    /// To `[rows, columns]` bytes, from the tiles of 128 x 4 scales that NVIDIA's tensor cores read.
    Unswizzle([usize; 2]),
    /// GPTQ's first format stores zero points less 1. The sum `carries` into the next zero point of
    /// its word, or wraps around.
    AddOne { width: usize, row_words: usize, carries: bool },
    /// To the zero points of `[rows, groups]` as a stream down each column. They come as signed
    /// bytes, for each row or for all, unless there are some `per_word`.
    StreamZeros { width: usize, shape: [usize; 2], per_word: Option<usize> },
}

impl Conversion {
    pub fn apply(self, given: &[u8]) -> Result<Vec<u8>> {
        match self {
            Self::Widen(ty) => memory::collect(bytes(&widen(ty, given)?).iter().copied(), WHAT),
            Self::Transpose(shape) => transpose(given, shape),
            Self::Unswizzle([rows, columns]) => {
                let source = |at: usize| {
                    let (row, column) = (at / columns, at % columns);
                    let tile = row / 128 * columns.div_ceil(4) + column / 4;
                    given[tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4]
                };
                memory::collect((0..rows * columns).map(source), WHAT)
            }
            Self::AddOne { width, carries: true, .. } => {
                let ones = u32::MAX / ((1 << width) - 1);
                let sums = numbers(given, 4).map(|word| (word as u32).wrapping_add(ones));
                Ok(memory::collect(sums.map(u32::to_le_bytes), WHAT)?.into_flattened())
            }
            Self::AddOne { width, row_words, carries: false } => {
                let mut sums = memory::zeroed(given.len(), WHAT)?;
                for (row, sums) in given.chunks(4 * row_words).zip(sums.chunks_mut(4 * row_words)) {
                    for first in (0..row_words * WORD_BITS / width).map(|index| index * width) {
                        let sum = get(row, first, width) + 1;
                        (0..width).for_each(|bit| put(sums, first + bit, sum >> bit));
                    }
                }
                Ok(sums)
            }
            Self::StreamZeros { width, shape: [rows, groups], per_word } => {
                let zero = |row: usize, group: usize| match per_word {
                    Some(count) => {
                        let word = row / count * groups + group;
                        get(given, word * WORD_BITS + row % count * width, width)
                    }
                    None => {
                        usize::from(given[(row * groups + group) % given.len()])
                            + (1 << (width - 1))
                    }
                };
                let mut stream =
                    memory::zeroed((rows * width).div_ceil(WORD_BITS) * groups * 4, WHAT)?;
                for (row, group) in (0..rows * groups).map(|at| (at / groups, at % groups)) {
                    let zero = zero(row, group);
                    for (bit, at) in (row * width..).take(width).enumerate() {
                        let word = at / WORD_BITS * groups + group;
                        put(&mut stream, word * WORD_BITS + at % WORD_BITS, zero >> bit);
                    }
                }
                Ok(stream)
            }
        }
    }
}

/// The `width` bits from `first` on, of which there are at most 8.
fn get(bytes: &[u8], first: usize, width: usize) -> usize {
    let byte = |at| usize::from(*bytes.get(at).unwrap_or(&0));
    (byte(first / 8) | byte(first / 8 + 1) << 8) >> (first % 8) & ((1 << width) - 1)
}

/// Sets a bit that is clear to the lowest of `value`.
fn put(bytes: &mut [u8], bit: usize, value: usize) {
    bytes[bit / 8] |= (value as u8 & 1) << (bit % 8);
}

/// The elements have 1, 2 or 4 bytes.
fn transpose(given: &[u8], shape @ [rows, columns]: [usize; 2]) -> Result<Vec<u8>> {
    let mut out = memory::zeroed(given.len(), WHAT)?;
    match given.len().checked_div(rows * columns) {
        None => {}
        Some(1) => transpose_elements::<1>(given, shape, &mut out),
        Some(2) => transpose_elements::<2>(given, shape, &mut out),
        Some(_) => transpose_elements::<4>(given, shape, &mut out),
    }
    Ok(out)
}

fn transpose_elements<const SIZE: usize>(
    given: &[u8],
    [rows, columns]: [usize; 2],
    out: &mut [u8],
) {
    // A task takes a cache line of each row.
    let strip = 64 / SIZE;
    let (given, out) = (given.as_chunks::<SIZE>().0, out.as_chunks_mut::<SIZE>().0);
    let strips = Vec::from_iter(out.chunks_mut(strip * rows).map(Mutex::new));
    Pool::global().for_each(strips.len(), &|_, task| {
        let mut out = strips[task].lock().expect("each strip is taken once");
        for first in (0..rows).step_by(strip) {
            for (column, out) in (task * strip..).zip(out.chunks_mut(rows)) {
                let sources = given[first * columns + column..].iter().step_by(columns).take(strip);
                out[first..].iter_mut().zip(sources).for_each(|(out, source)| *out = *source);
            }
        }
    });
}
