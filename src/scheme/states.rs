//! The states of a computed decoding, between records and packed lines. The CPU and GPUs store them alike.

use nibblesmith_dsl::ir::numerics::{Computed, Trellis};
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout, Words};

use crate::Result;
use crate::sys::error::ensure;

/// Where the rows of a panel have their states, worked out once.
pub(crate) struct StateLines<'a> {
    layout: &'a RecordLayout,
    /// The size of a packed block.
    pub lines: usize,
    rings: Option<Rings>,
}

/// The rings of one column of tiles.
struct Rings {
    ring_words: usize,
    view_words: usize,
    /// The size of all of them.
    words: usize,
    /// For each row of a panel, the first word of its ring, and the origin of its view there.
    rows: [(usize, usize); PANEL],
    tile_rows: usize,
}

impl<'a> StateLines<'a> {
    /// `None` unless the decoding is computed.
    pub fn new(layout: &'a RecordLayout) -> Option<Self> {
        let computed: &Computed = layout.numerics().decoding.computed()?;
        let rings = computed.trellis().map(|trellis| {
            let (ring_words, tile_rows) = (trellis.ring_words(), trellis.rows());
            Rings {
                ring_words,
                view_words: trellis.view_words(computed.state_bits),
                words: PANEL / tile_rows * ring_words,
                rows: std::array::from_fn(|row| {
                    (row / tile_rows * ring_words, trellis.origin(row))
                }),
                tile_rows,
            }
        });
        Some(Self { layout, lines: computed.lines(layout.numerics().block), rings })
    }

    /// Writes the lines of one block of a panel.
    pub fn write(&self, records: &[Words], lines: &mut [Words]) -> Result<()> {
        let (states, lines) = (&records[self.layout.states.clone()], &mut lines[..self.lines]);
        let Some(rings) = &self.rings else {
            lines.copy_from_slice(states);
            return Ok(());
        };
        lines.fill([0; PANEL]);
        let all = lines.as_flattened_mut().chunks_exact_mut(rings.words);
        for (out, views) in all.zip(states.chunks_exact(rings.view_words)) {
            let view = |row: usize| views.iter().map(move |words| words[row]);
            for (row, &(first, origin)) in rings.rows.iter().enumerate() {
                Trellis::merge(&mut out[first..][..rings.ring_words], origin, view(row));
            }
            // Rows that are absent have zeros, and no say.
            let agrees = |(row, &(first, origin)): (usize, &(usize, usize))| {
                let stored = Trellis::view(&out[first..][..rings.ring_words], origin);
                view(row).zip(stored).all(|(own, stored)| own == stored)
                    || view(row).all(|own| own == 0)
            };
            ensure!(
                rings.rows.iter().enumerate().all(agrees),
                Unsupported,
                "every {0} rows of this trellis share their bits, so a range of rows, or a matrix that \
                 follows another, must start at a multiple of {0}",
                rings.tile_rows
            );
        }
        Ok(())
    }

    /// Gives the record in lane 0 the states of `row` of a packed block, and their codes.
    pub fn read(&self, lines: &[Words], row: usize, records: &mut [Words]) {
        let states = &mut records[self.layout.states.clone()];
        if let Some(rings) = &self.rings {
            let all = lines[..self.lines].as_flattened().chunks_exact(rings.words);
            for (stored, view) in all.zip(states.chunks_exact_mut(rings.view_words)) {
                let (first, origin) = rings.rows[row];
                let stored = Trellis::view(&stored[first..][..rings.ring_words], origin);
                view.iter_mut().zip(stored).for_each(|(words, bits)| words[0] = bits);
            }
        } else {
            states.iter_mut().zip(lines).for_each(|(words, line)| words[0] = line[row]);
        }
        self.layout.compute_codes(records, 0);
    }
}
