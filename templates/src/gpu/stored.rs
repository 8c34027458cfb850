//! How to take stored codes out of a chunk's vectors.

use nibblesmith_dsl::gpu::layout::{Layout, SEGMENT};

use super::weights::low_bits;
use crate::engine::context;

context! {
    struct StoredCodes {
        bits: u32,
        /// The bits of a word that hold four codes.
        code_mask: String,
        /// For each segment, four codes from the array `words`, with stray bits above each.
        segments: Vec<String>,
    }
}

pub(super) fn describe(layout: &Layout) -> StoredCodes {
    let bits = layout.numerics().code_bits;
    let segments = (0..layout.chunk / SEGMENT).map(|segment| segment_codes(layout, segment));
    StoredCodes { bits, code_mask: low_bits(bits as usize), segments: segments.collect() }
}

fn segment_codes(layout: &Layout, segment: usize) -> String {
    let mut ranges = layout.bit_ranges(segment);
    let low = ranges.next().expect("a code has bits");
    let shifted = match low.stored_bit {
        0 => format!("words[{}]", low.vector),
        bit => format!("(words[{}] >> {bit}u)", low.vector),
    };
    ranges.next().map_or(shifted.clone(), |high| {
        let mask = low_bits(low.width);
        format!("({shifted} & {mask}) | ((words[{}] << {}u) & ~{mask})", high.vector, high.code_bit)
    })
}
