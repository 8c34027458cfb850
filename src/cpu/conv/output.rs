//! Finishes sums into an output of either layout.

use std::ops::Range;

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::conv::{Geometry, Strides};

use super::codes::Codes;
use crate::cpu::driver::{Finisher, Sums, chunks};
use crate::sys::error::ensure;
use crate::sys::pool::Disjoint;
use crate::values::element::Values;
use crate::{Element, Epilogue, Result, RowsMut};

/// The side of the squares in which an output with its channels first is transposed.
const SIDE: usize = 32;

pub(super) struct Output<'a, Y, E> {
    finisher: Finisher<'a, Y, E>,
    y: Disjoint<'a, Y>,
    strides: Strides,
    channels: usize,
    reads_old: bool,
}

impl<'a, Y: Element, E: Epilogue> Output<'a, Y, E> {
    /// This processor has `isa`.
    pub fn new(geometry: &Geometry, y: RowsMut<'a, Y>, epilogue: &'a E, isa: Isa) -> Result<Self> {
        ensure!(
            y.strides.is_none(),
            "the output of a convolution has no gaps, so y takes no stride"
        );
        let (len, needed) = (y.data.len(), geometry.output_len());
        ensure!(
            len == needed,
            "y has {len} values, but the output's shape {:?} has {needed}",
            geometry.output_shape().collect::<Vec<_>>()
        );
        let (strides, shape) =
            (geometry.output_strides(), [geometry.product()[0], geometry.filter.outputs]);
        let mut finisher = Finisher::new(&y, epilogue, shape, isa)?;
        finisher.plane = strides.channel;
        Ok(Self {
            finisher,
            y: Disjoint::new(y.data),
            strides,
            channels: shape[1],
            reads_old: epilogue.reads_output(),
        })
    }

    /// The output as tiles write it, if they can, for real sums of a magnitude up to `greatest`.
    pub fn codes(&self, greatest: f32) -> Option<Codes<'a>> {
        if size_of::<Y>() != 1 || self.strides.channel != 1 {
            return None;
        }
        let Finisher { epilogue, encoder, vectors, .. } = self.finisher;
        let y = (self.y.as_bytes(), self.channels, matches!(Y::EMPTY, Values::I8(_)));
        Codes::new(y, epilogue.clamped()?, &encoder, greatest, vectors)
    }

    /// # Safety
    /// No other call that runs at once has an element of `sums`.
    pub unsafe fn finish(&self, sums: Sums) {
        let Strides { image, channel: plane, .. } = self.strides;
        if plane == 1 {
            let Range { start, end } = sums.columns;
            let n = self.channels;
            // SAFETY: the caller's promise.
            let output = move |row| unsafe { self.y.part(row * n + start..row * n + end) };
            return self.finisher.block(sums, output);
        }
        let mut square = [[Y::default(); SIDE]; SIDE];
        let mut first = sums.rows.start;
        while first < sums.rows.end {
            let rows = first..sums.rows.end.min(first + SIDE.min(plane - first % plane));
            let start = first / plane * image + first % plane;
            for columns in chunks(sums.columns.clone(), SIDE) {
                let planes = columns.clone().map(|channel| start + channel * plane);
                // SAFETY: the caller's promise.
                let planes =
                    planes.map(|at| unsafe { self.y.part(at..at + rows.len()) }).enumerate();
                for (column, pixels) in planes.clone().filter(|_| self.reads_old) {
                    square.iter_mut().zip(pixels).for_each(|(row, old)| row[column] = *old);
                }
                let at =
                    (first - sums.rows.start) * sums.stride + columns.start - sums.columns.start;
                let (values, width) = (&mut sums.values[at..], columns.len());
                let part = Sums { rows: rows.clone(), columns, stride: sums.stride, values };
                let lines = Disjoint::new(square.as_flattened_mut());
                self.finisher.block(part, |row| {
                    // SAFETY: the finisher holds one row at a time.
                    unsafe { lines.part((row - first) * SIDE..(row - first) * SIDE + width) }
                });
                for (column, pixels) in planes {
                    pixels.iter_mut().zip(&square).for_each(|(new, row)| *new = row[column]);
                }
            }
            first = rows.end;
        }
    }
}
