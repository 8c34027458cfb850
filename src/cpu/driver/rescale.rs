//! From the integer sums of the mode `quantized` to real values, in oneDNN's order of operations.

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::record::PANEL;

use super::Sums;
use crate::cpu::row_terms::RowTerms;
use crate::sys::vectors::Vectors;
use crate::values::affine::internal::Codec;

/// `sums` holds the bits of `i32`, in whole panels: levels times codes that were made unsigned.
///
/// # Safety
/// This processor has `isa`.
pub(super) unsafe fn rescale(isa: Isa, sums: &mut Sums, terms: &[RowTerms], codec: Codec) {
    Vectors::of(isa).run(
        #[inline(always)]
        || by_panels(sums, terms, codec),
    );
}

#[inline(always)]
fn by_panels(sums: &mut Sums, terms: &[RowTerms], codec: Codec) {
    let zero_point = codec.unsigned().zero_point;
    let (panels, stride) = (sums.columns.len().div_ceil(PANEL), sums.stride / PANEL);
    let values = sums.values.as_chunks_mut::<PANEL>().0;
    let terms = terms.iter().skip(sums.columns.start / PANEL).take(panels);
    for (panel, RowTerms { scales, totals }) in terms.copied().enumerate() {
        let mut column_tasks = [0; PANEL];
        for lane in 0..PANEL {
            column_tasks[lane] = zero_point * totals[lane];
        }
        for row in 0..sums.rows.len() {
            let values = &mut values[row * stride + panel];
            for lane in 0..PANEL {
                let sum = (values[lane].to_bits() as i32).wrapping_sub(column_tasks[lane]);
                values[lane] = sum as f32 * codec.scale * scales[lane];
            }
        }
    }
}
