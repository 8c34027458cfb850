//! What `quantized` activations need of each row of weights besides its codes.

use std::iter::repeat_n;
use std::sync::{Arc, Mutex};

use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout};
use nibblesmith_dsl::ir::signature::Signature;

use crate::scheme::codebooks::CodeLookups;
use crate::scheme::packing::{PanelRecords, ReadRows};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::pool::Pool;
use crate::{ErrorKind, Result};

/// The terms of one panel's rows.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowTerms {
    pub scales: [f32; PANEL],
    /// The sum of the levels in all places, which the activations' zero point multiplies.
    pub totals: [i32; PANEL],
}

impl RowTerms {
    /// The terms of each panel of a valid `matrix`, if its rows are short enough and have one finite
    /// scale each.
    pub fn new(signature: &Signature, matrix: &Matrix, read: ReadRows) -> Result<Arc<[Self]>> {
        let layout = RecordLayout::new(&signature.numerics().bound_to(matrix));
        let numerics = layout.numerics();
        let places = matrix.places(numerics);
        signature.check_places(places).map_err(|rule| ErrorKind::TooLarge.error(rule))?;
        let levels = numerics.integer_levels().unwrap_or_default();
        let levels: [i32; 256] = std::array::from_fn(|code| *levels.get(code).unwrap_or(&0));
        let lookups = CodeLookups::new(&layout, u32::MAX);
        let of_panel = |first: usize| {
            let (mut terms, mut records) = (Self::default(), PanelRecords::new(&layout)?);
            let rows = PANEL.min(matrix.n - first);
            for block in 0..places / numerics.block {
                read(first, rows, block, &mut records)?;
                records.look_up(&lookups)?;
                let words = records.words();
                for lane in 0..rows {
                    let codes = words[..numerics.block / QUAD].iter();
                    let codes = codes.flat_map(|words| words[lane].to_le_bytes());
                    terms.totals[lane] += codes.map(|code| levels[usize::from(code)]).sum::<i32>();
                    let (record, scale) = (layout.record(words, lane), &mut terms.scales[lane]);
                    if block == 0 {
                        *scale = record.scale(0).0;
                        ensure!(scale.is_finite(), "the scale of row {} is {scale}", first + lane);
                    }
                    for at in (0..numerics.block).step_by(numerics.scale.float.group) {
                        let other = record.scale(at).0;
                        ensure!(
                            other.to_bits() == scale.to_bits(),
                            "row {} has the scales {scale} and {other}, but `quantized` activations \
                             need one scale for each row; use `i8` activations",
                            first + lane
                        );
                    }
                }
            }
            Ok(terms)
        };
        // Rows without weights need no terms, however many they are.
        let panels = if places == 0 { 0 } else { matrix.n.div_ceil(PANEL) };
        let what = "the scales of the rows";
        let all = Mutex::new(memory::collect(repeat_n(Ok(Self::default()), panels), what)?);
        Pool::global().for_each(panels, &|_, panel| {
            let terms = of_panel(panel * PANEL);
            all.lock().expect("nothing panics under this lock")[panel] = terms;
        });
        let all = all.into_inner().expect("nothing panics under this lock");
        let all = memory::try_collect(all.into_iter(), what)?;
        // An `Arc` copies them, and cannot be refused.
        memory::require(panels, size_of::<Self>(), what)?;
        Ok(all.into())
    }
}
