//! Moves the bits of codes and choices to their places in the blocks.

use nibblesmith_dsl::ir::encoding::{CodeWriter, Move};

use super::choice::Choice;
use super::lanes::{LANES, Lanes, Words, each, for_lanes};
use super::plan::Plan;

pub(super) struct Writer<'a> {
    plan: &'a Plan,
    words: Vec<Words>,
}

impl<'a> Writer<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self { plan, words: vec![Words::default(); plan.encoding.blank.len()] }
    }

    /// Writes the first lanes' blocks, as many as `bytes` has room for.
    pub fn write(&mut self, quads: &[Words], chosen: &[Choice], bytes: &mut [u8]) {
        let (encoding, words) = (&self.plan.encoding, &mut self.words[..]);
        self.plan.vectors.run_up_to_avx2(
            #[inline(always)]
            || {
                for (word, &blank) in words.iter_mut().zip(&encoding.blank) {
                    *word = Words::splat(blank);
                }
                for (quad, moves) in quads.iter().zip(&encoding.codes) {
                    scatter(*quad, moves, words);
                }
                for (slot, choice) in
                    encoding.parameters.iter().flat_map(|parameter| &parameter.slots).zip(chosen)
                {
                    scatter(choice.pattern(&encoding.values[slot.values]), &slot.moves, words);
                }
                let CodeWriter::Digits(all) = &encoding.writer else { return };
                for digits in all {
                    for shared in &digits.shared {
                        let mut number = Words::splat(0);
                        for &(byte, worth) in &shared.digits {
                            let (word, shift) = (&words[byte / 4], 8 * (byte % 4));
                            for_lanes!(l => { number[l] += (word[l] >> shift & 0xff) * worth; });
                        }
                        scatter(
                            each!(l => digits.patterns[number[l] as usize]),
                            &shared.moves,
                            words,
                        );
                    }
                }
            },
        );
        copy_out(words, bytes, encoding.block_bytes);
    }
}

/// From lanes to blocks of `stride` bytes.
fn copy_out(words: &[Words], bytes: &mut [u8], stride: usize) {
    if stride < 4 || bytes.len() < LANES * stride {
        for (at, byte) in bytes.iter_mut().enumerate() {
            *byte = words[at % stride / 4][at / stride].to_le_bytes()[at % stride % 4];
        }
        return;
    }
    let (whole, rest) = (stride / 4, 8 * (stride % 4));
    // In pairs, which halves the stores.
    for (index, [low, high]) in words[..whole].as_chunks().0.iter().enumerate() {
        let pairs = each!(l => (u64::from(high[l]) << 32 | u64::from(low[l])).to_le_bytes());
        store(&mut bytes[8 * index..], stride, &pairs);
    }
    if whole % 2 == 1 {
        store(&mut bytes[4 * whole - 4..], stride, &each!(l => words[whole - 1][l].to_le_bytes()));
    }
    if rest > 0 {
        let last = each!(l => words[whole - 1][l] >> rest | words[whole][l] << (32 - rest));
        store(&mut bytes[stride - 4..], stride, &each!(l => last[l].to_le_bytes()));
    }
}

#[inline(always)]
fn store<const N: usize>(bytes: &mut [u8], stride: usize, parts: &Lanes<[u8; N]>) {
    // With the stride known to be small, one check of the length covers every lane.
    let stride = stride as u32 as usize;
    let bytes = &mut bytes[..(LANES - 1) * stride + N];
    for_lanes!(l => { bytes[l * stride..l * stride + N].copy_from_slice(&parts[l]); });
}

#[inline(always)]
fn scatter(pattern: Words, moves: &[Move], words: &mut [Words]) {
    for &Move { word, left, right, mask } in moves {
        let word = &mut words[word];
        *word = each!(l => word[l] ^ pattern[l] << left >> right & mask);
    }
}
