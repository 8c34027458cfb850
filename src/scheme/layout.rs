//! Tells whether two block schemes read the same bytes as the same weights.

use std::sync::{Mutex, PoisonError};

use super::blocks::{BlockFormat, Sizes};
use super::reader::BlockReader;
use crate::Result;

/// Enough to meet nearly every row of a codebook of 2048 runs of 8 weights.
const PROBED_WEIGHTS: usize = 1 << 17;
/// About the length of a probed row, which has a header of its own.
const ROW: usize = 512;

impl Sizes {
    /// A hash of what fixed pseudo-random blocks decode to. It does not depend on names, nor on how
    /// this release lowers a formula. Model files hold it, so it must never change.
    pub fn layout(&self, reader: &BlockReader) -> Result<u64> {
        let shape = [PROBED_WEIGHTS / ROW, ROW.next_multiple_of(self.block)];
        // SplitMix64.
        let mix = |mut bits: u64| {
            bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            bits ^ bits >> 31
        };
        let byte = |at: usize| mix((at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)) as u8;
        let bytes = Vec::from_iter((0..self.bytes("the scheme", shape)?).map(byte));
        let weights = self.open("the scheme", &bytes, shape, reader)?.records().dequantize()?;
        // Processors disagree about the bits of a NaN, and adding 0 makes the two zeros one.
        let bits = |weight: f32| if weight.is_finite() { (weight + 0.0).to_bits() } else { !0 };
        Ok(weights.into_iter().fold(1, |hash, weight| mix(hash ^ u64::from(bits(weight)))))
    }
}

impl BlockFormat {
    /// Its [layout](Sizes::layout), which is worked out once.
    pub(crate) fn layout(&self) -> Result<u64> {
        static KNOWN: Mutex<Vec<(&BlockReader, u64)>> = Mutex::new(Vec::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let reader = (self.reader)();
        if let Some((_, layout)) = known.iter().find(|it| std::ptr::eq(it.0, reader)) {
            return Ok(*layout);
        }
        self.sizes.layout(reader).inspect(|layout| known.push((reader, *layout)))
    }
}
