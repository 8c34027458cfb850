//! Where the bits of codes lie. For 6-bit codes, unpacking takes 2.75 operations a quad, where planes
//! of 4 and 2 bits would take over 4.

/// Some bits of four consecutive codes, in the same place of the four bytes of a lane.
#[derive(Clone, Copy, Debug)]
pub struct CodeSlice {
    /// The 32 bits that hold the slice.
    pub source: Source,
    /// Its lowest bit in the stored byte.
    pub stored_bit: u32,
    /// Its lowest bit in the code.
    pub code_bit: u32,
    /// The number of bits.
    pub width: u32,
}

/// 32 bits for each row of a panel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// This line of the step.
    Line(usize),
    /// What a stored index finds in a table.
    Table {
        /// Which of the [lookups](super::PanelLayout::lookups).
        lookup: usize,
        /// Which of that look-up's indices in the step.
        index: usize,
        /// Which of that look-up's tables.
        word: usize,
    },
}

impl CodeSlice {
    /// As many low bits of each byte as it is wide.
    pub fn mask(&self) -> u32 {
        ((1 << self.width) - 1) * 0x0101_0101
    }

    /// Its bits of a quad of codes, where they are stored.
    pub fn store(&self, codes: u32) -> u32 {
        (codes >> self.code_bit & self.mask()) << self.stored_bit
    }

    /// The inverse of [`store`](Self::store).
    pub fn load(&self, stored: u32) -> u32 {
        (stored >> self.stored_bit & self.mask()) << self.code_bit
    }

    /// The number of its line, or of its table.
    pub(super) fn line(&self) -> usize {
        let (Source::Line(line) | Source::Table { word: line, .. }) = self.source;
        line
    }

    /// As a slice of codes that have `lines` other lines and `bits` lower bits.
    pub(super) fn after(self, lines: usize, bits: u32) -> Self {
        Self { source: Source::Line(lines + self.line()), code_bit: bits + self.code_bit, ..self }
    }
}

/// Stores as many quads whole as fit, since a shift and a mask then yield one. The other quads
/// are cut up to fill the bits left over.
pub(super) fn place_codes(quads: usize, bits: u32) -> (usize, Vec<Vec<CodeSlice>>) {
    let lines = (quads * bits as usize).div_ceil(8);
    let whole = 8 / bits;
    let places = (0..lines).flat_map(|line| (0..whole).map(move |index| (line, index * bits)));
    let mut placed: Vec<Vec<CodeSlice>> = places
        .take(quads)
        .map(|(line, stored_bit)| {
            vec![CodeSlice { source: Source::Line(line), stored_bit, code_bit: 0, width: bits }]
        })
        .collect();
    let (mut line, mut stored_bit) = (0, whole * bits);
    while placed.len() < quads {
        let (mut slices, mut code_bit) = (Vec::new(), 0);
        while code_bit < bits {
            let width = (bits - code_bit).min(8 - stored_bit);
            slices.push(CodeSlice { source: Source::Line(line), stored_bit, code_bit, width });
            (code_bit, stored_bit) = (code_bit + width, stored_bit + width);
            if stored_bit == 8 {
                (line, stored_bit) = (line + 1, whole * bits);
            }
        }
        placed.push(slices);
    }
    (lines, placed)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_bit_of_every_code_has_a_place_of_its_own() {
        for (count, bits) in (1..=20).flat_map(|count| (1..=8).map(move |bits| (count, bits))) {
            let (lines, quads) = place_codes(count, bits);
            let mut used = HashSet::new();
            assert_eq!(quads.len(), count);
            for slices in quads {
                let code_bits =
                    slices.iter().flat_map(|slice| slice.code_bit..slice.code_bit + slice.width);
                assert!(code_bits.eq(0..bits));
                for CodeSlice { source, stored_bit, width, .. } in slices {
                    let Source::Line(line) = source else { panic!("{source:?}") };
                    assert!(
                        (stored_bit..stored_bit + width)
                            .all(|bit| line < lines && bit < 8 && used.insert((line, bit)))
                    );
                }
            }
        }
    }
}
