//! Encodings that no block declaration stands behind.

use super::{CodeWriter, Encoding, Move, Parameter, Slot, Table, Term, Values};
use crate::ir::numerics::{FloatFormat, QUAD};

impl Encoding {
    /// `gain * scale * (level - zero) + offset` for one group, whose length is a multiple of 4.
    /// Its block is a byte for each code, then a little-endian `u32` each for the patterns of the
    /// scale, the zero and the offset.
    pub fn of_group(
        length: usize,
        levels: Table,
        gain: f32,
        scale: Values,
        zero: Option<Values>,
        offset: Option<Values>,
    ) -> Self {
        let (quads, whole) =
            (length / QUAD, |word| vec![Move { word, left: 0, right: 0, mask: !0 }]);
        let (mut values, mut parameters) = (Vec::new(), Vec::new());
        let mut parameter = |place: usize, set: Values| {
            let slot = Slot { groups: vec![0], values: values.len(), moves: whole(quads + place) };
            values.push(match set {
                Values::Float(byte @ FloatFormat::E4m3) => {
                    Values::Table(Table::new((0..0x7f).map(|bits| (byte.value(bits), bits))))
                }
                set => set,
            });
            parameters.push(Parameter { group: length, slots: vec![slot] });
            parameters.len() - 1
        };
        let scale = Term { constant: gain, parameters: vec![parameter(0, scale)] };
        let zero = zero.map(|zero| parameter(1, zero));
        let offset =
            offset.map(|offset| Term { constant: 1.0, parameters: vec![parameter(2, offset)] });
        Self {
            block: length,
            block_bytes: length + 12,
            header_bytes: 0,
            blank: vec![0; quads + 3],
            levels,
            codes: (0..quads).map(whole).collect(),
            writer: CodeWriter::Stored,
            values,
            parameters,
            scale,
            zero,
            offset: offset.into_iter().collect(),
        }
    }

    /// A block of one weight, which is its own scale.
    pub fn of_plain(format: FloatFormat) -> Self {
        let one = Self::of_group(1, Table::new([(1.0, 0)]), 1.0, Values::Float(format), None, None);
        Self { block_bytes: format.bytes(), ..one }
    }

    /// The format of its weights, if they are plain floats.
    pub fn plain(&self) -> Option<FloatFormat> {
        match self.values[..] {
            [Values::Float(format)] if self.block == 1 => Some(format),
            _ => None,
        }
    }
}
