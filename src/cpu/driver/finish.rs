//! The last stage: a block of sums passes through the epilogue into the output.

use std::marker::PhantomData;
use std::ops::Range;

use nibblesmith_dsl::cpu::variant::Isa;

use super::chunks;
use crate::cpu::affine::Encoder;
use crate::sys::plain::bytes_mut;
use crate::sys::pool::Disjoint;
use crate::sys::vectors::Vectors;
use crate::values::affine::internal::Codec;
use crate::values::epilogue::runtime::{Block, MAX_SEGMENT};
use crate::values::rows::check_previous;
use crate::{Element, Epilogue, Result, RowsMut};

/// The most sums that are finished at once, so that each step finds them in the first-level cache.
const BATCH: usize = 1024;

/// Part of a product, in real units. Whoever finishes it may overwrite it.
pub(crate) struct Sums<'a> {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// How far apart the rows of `values` start.
    pub stride: usize,
    pub values: &'a mut [f32],
}

/// The rows that a product goes to. Only this stage is compiled for each type and epilogue.
pub(crate) struct Output<'a, Y, E> {
    finisher: Finisher<'a, Y, E>,
    y: Disjoint<'a, Y>,
    stride: usize,
}

impl<'a, Y: Element, E: Epilogue> Output<'a, Y, E> {
    /// `y` has the rows of `shape`, which start `stride` apart. This processor has `isa`.
    pub fn new(
        stride: usize,
        y: RowsMut<'a, Y>,
        epilogue: &'a E,
        shape: [usize; 2],
        isa: Isa,
    ) -> Result<Self> {
        let finisher = Finisher::new(&y, epilogue, shape, isa)?;
        Ok(Self { finisher, y: Disjoint::new(y.data), stride })
    }

    /// # Safety
    /// No block that is being written overlaps this one.
    pub unsafe fn write(&self, sums: Sums) {
        let (Range { start, end }, stride) = (sums.columns.clone(), self.stride);
        // SAFETY: the caller's promise, and the rows of `y` do not overlap.
        let row = |row| unsafe { self.y.part(row * stride + start..row * stride + end) };
        self.finisher.block(sums, row);
    }
}

/// An epilogue and an output type, checked.
pub(crate) struct Finisher<'a, Y, E: ?Sized> {
    epilogue: &'a E,
    n: usize,
    /// [`Block::plane`].
    pub plane: usize,
    vectors: Vectors,
    /// If the output is codes: how they are written, and how the old ones are read.
    encoder: Option<Encoder>,
    old: Codec,
    output: PhantomData<fn(Y)>,
}

impl<'a, Y: Element, E: Epilogue + ?Sized> Finisher<'a, Y, E> {
    /// For an output of `m` rows and `n` columns, whose length is the caller's to check. This
    /// processor has `isa`.
    pub fn new(y: &RowsMut<Y>, epilogue: &'a E, [m, n]: [usize; 2], isa: Isa) -> Result<Self> {
        epilogue.check(m, n)?;
        let (mut encoder, mut old) = (None, Codec::UNIT);
        // The constant keeps the affine loops out of programs whose outputs are floats.
        if const { size_of::<Y>() == 1 }
            && let Some(coding) = y.coding
        {
            check_previous(coding.old.is_some(), epilogue.reads_output())?;
            encoder = Some(Encoder::new(coding.new, "y", isa)?);
            old = Codec::new(coding.old.unwrap_or(coding.new), "the old y")?;
        }
        Ok(Self {
            epilogue,
            n,
            plane: 1,
            vectors: Vectors::of(isa),
            encoder,
            old,
            output: PhantomData,
        })
    }

    /// `output(row)` is where that row's `sums.columns` go. No two of its results are held at once.
    /// If the block's later rows follow without gaps, it may go on with them.
    pub fn block<'y>(&self, sums: Sums, output: impl FnMut(usize) -> &'y mut [Y]) {
        self.vectors.run(
            #[inline(always)]
            || self.batches(sums, output),
        );
    }

    #[inline(always)]
    fn batches<'y>(&self, sums: Sums, mut output: impl FnMut(usize) -> &'y mut [Y]) {
        let Sums { rows: all_rows, columns: all_columns, stride, values } = sums;
        let is_code = size_of::<Y>() == 1;
        let mut old = self.epilogue.reads_output().then_some([0.0; BATCH]);
        let mut codes = is_code.then_some([0; BATCH]);
        // Rows are converted together, gaps and all, unless they are too long for that to pay.
        let batch_rows = if stride <= MAX_SEGMENT { BATCH / stride.max(1) } else { 1 };
        for rows in chunks(all_rows.clone(), batch_rows) {
            for segment in chunks(0..all_columns.len(), MAX_SEGMENT) {
                let start = (rows.start - all_rows.start) * stride + segment.start;
                let values = &mut values[start..][..(rows.len() - 1) * stride + segment.len()];
                let starts = || rows.clone().zip((0..).map(|index| index * stride));
                if let Some(old) = &mut old {
                    for (row, at) in starts() {
                        let old = &mut old[at..][..segment.len()];
                        Y::values(output(row)).widen(segment.start, self.old, old);
                    }
                }
                self.epilogue.apply(Block {
                    rows: rows.clone(),
                    columns: all_columns.start + segment.start..all_columns.start + segment.end,
                    n: self.n,
                    plane: self.plane,
                    stride,
                    values,
                    old: old.as_ref().map_or(&[], |old| old),
                });
                let adjoining = output(rows.start).get_mut(..values.len());
                if let Some(y) = adjoining
                    .filter(|_| stride == segment.len() && segment.len() == all_columns.len())
                {
                    match &self.encoder {
                        Some(encoder) if is_code => encoder.encode(values, bytes_mut(y)),
                        _ => Y::narrow(values, y),
                    }
                } else if let Some((codes, encoder)) = codes.as_mut().zip(self.encoder.as_ref()) {
                    let pair = |(row, at): (usize, usize)| {
                        (
                            &values[at..][..segment.len()],
                            bytes_mut(&mut output(row)[segment.clone()]),
                        )
                    };
                    if encoder.try_rows(starts().map(pair)) {
                        continue;
                    }
                    encoder.encode(values, codes);
                    for (row, at) in starts() {
                        let y = bytes_mut(&mut output(row)[segment.clone()]);
                        y.copy_from_slice(&codes[at..][..segment.len()]);
                    }
                } else {
                    for (row, at) in starts() {
                        Y::narrow(
                            &values[at..][..segment.len()],
                            &mut output(row)[segment.clone()],
                        );
                    }
                }
            }
        }
    }
}
