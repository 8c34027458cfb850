//! Where the first stage finds its rows of activations.

use nibblesmith_dsl::cpu::variant::Isa;

use super::transform;
use crate::cpu::panels::Panels;
use crate::sys::plain::{bytes, cast_mut};
use crate::values::affine::internal::Codec;
use crate::values::element::Values;
use crate::{Element, Result, Rows};

/// Rows of floats or of bytes, with the columns that the caller packed.
pub(crate) trait Source<T = f32>: Sync {
    /// The length of the `room` that a row needs.
    fn room(&self) -> usize;

    /// A row of activations, which may have been written to `room`.
    fn row<'a>(&'a self, row: usize, room: &'a mut [T]) -> &'a [T];
}

#[derive(Clone, Copy)]
pub(crate) enum Activations<'a> {
    Floats(&'a dyn Source),
    /// Bytes as the caller stores them, for the mode `quantized`.
    Codes(&'a dyn Source<u8>, Codec),
}

impl<'a> Activations<'a> {
    /// `rows` are codes if they have a codec.
    pub fn of(rows: &'a (impl Source + Source<u8>), codec: Option<Codec>) -> Self {
        codec.map_or(Self::Floats(rows), |codec| Self::Codes(rows, codec))
    }

    /// The room that the source needs, in bytes.
    pub fn room(self) -> usize {
        match self {
            Self::Floats(source) => size_of::<f32>() * source.room(),
            Self::Codes(source, _) => source.room(),
        }
    }

    /// A row as `prepare` takes it: transformed, in the places of `panels`, and unsigned if it is
    /// codes. `room` is aligned, and has [`placing_room`] before the source's.
    #[inline]
    pub(super) fn placed<'r>(
        self,
        panels: &Panels,
        isa: Isa,
        row: usize,
        room: &'r mut [u8],
    ) -> &'r [u8]
    where
        'a: 'r,
    {
        let (places, room) = room.split_at_mut(placing_room(panels));
        match self {
            Self::Floats(source) => {
                let mut columns = &source.row(row, cast_mut(room))[..panels.k];
                let (transformed, places) = places.split_at_mut(transform_room(panels));
                if panels.transform.has_input() {
                    let transformed = cast_mut(transformed);
                    transform::input(isa, &panels.transform, columns, transformed);
                    columns = transformed;
                }
                let Some(placement) = &panels.placement else { return bytes(columns) };
                placement.gather(columns, 0.0, cast_mut(places));
                places
            }
            Self::Codes(source, codec) => {
                let columns = &source.row(row, room)[..panels.k];
                match &panels.placement {
                    Some(placement) => placement.gather(columns, codec.zero_byte(), places),
                    None if codec.signed => places.copy_from_slice(columns),
                    None => return columns,
                }
                if codec.signed {
                    places.iter_mut().for_each(|code| *code ^= 0x80);
                }
                places
            }
        }
    }
}

/// The bytes in which a row is transformed and put in its places.
pub(super) fn placing_room(panels: &Panels) -> usize {
    let places = match (&panels.row_terms, &panels.placement) {
        (Some(_), _) => panels.places,
        (None, Some(_)) => panels.places * size_of::<f32>(),
        (None, None) => 0,
    };
    transform_room(panels) + places
}

fn transform_room(panels: &Panels) -> usize {
    if panels.transform.has_input() { panels.k * size_of::<f32>() } else { 0 }
}

/// The rows that a caller passed, checked.
pub(crate) struct Input<'a> {
    pub rows: Strided<'a>,
    /// Floats have no codec.
    pub codec: Option<Codec>,
}

impl<'a, T: Element> Rows<'a, T> {
    /// `stride` is the stride that [`count`](Self::count) returned.
    pub(crate) fn source(&self, stride: usize, k: usize) -> Result<Input<'a>> {
        let codec = self.coding.map(|(quantizer, _)| Codec::new(quantizer, "x")).transpose()?;
        Ok(Input { rows: Strided { values: T::values(self.data), stride, k }, codec })
    }
}

impl Input<'_> {
    pub fn activations(&self) -> Activations<'_> {
        Activations::of(&self.rows, self.codec)
    }
}

/// Rows of `k` values that start `stride` apart. As a source of bytes, it casts floats to `i8`.
pub(crate) struct Strided<'a> {
    pub values: Values<'a>,
    pub stride: usize,
    pub k: usize,
}

impl Source for Strided<'_> {
    fn room(&self) -> usize {
        if let Values::F32(_) = self.values { 0 } else { self.k }
    }

    fn row<'a>(&'a self, row: usize, room: &'a mut [f32]) -> &'a [f32] {
        if let Values::F32(values) = self.values {
            return &values[row * self.stride..][..self.k];
        }
        self.values.widen(row * self.stride, Codec::UNIT, &mut room[..self.k]);
        room
    }
}

impl Source<u8> for Strided<'_> {
    fn room(&self) -> usize {
        if let Values::F32(_) = self.values { self.k } else { 0 }
    }

    fn row<'a>(&'a self, row: usize, room: &'a mut [u8]) -> &'a [u8] {
        let columns = row * self.stride..row * self.stride + self.k;
        match self.values {
            Values::U8(codes) => &codes[columns],
            Values::I8(codes) => bytes(&codes[columns]),
            Values::F32(values) => {
                room.iter_mut().zip(&values[columns]).for_each(|(code, x)| *code = *x as i8 as u8);
                room
            }
            Values::F16(_) | Values::Bf16(_) => unreachable!("only `f32` stands in for codes"),
        }
    }
}
