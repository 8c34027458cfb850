//! The last stage: a block of sums passes through the epilogue into the output.

use std::marker::PhantomData;
use std::ops::Range;

use nibblesmith_dsl::cpu::variant::Isa;

use crate::cpu::affine::Encoder;
use crate::sys::plain::bytes_mut;
use crate::sys::pool::Disjoint;
use crate::sys::vectors::Vectors;
use crate::values::affine::internal::Codec;
use crate::values::epilogue::runtime::{LANES, Segment};
use crate::values::rows::check_previous;
use crate::{Element, Epilogue, Result, RowsMut};

const HALF: usize = LANES / 2;

/// Part of a product, in real units.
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
    pub epilogue: &'a E,
    n: usize,
    /// [`Segment::plane`].
    pub plane: usize,
    pub vectors: Vectors,
    /// If the output is codes: how they are written, and how the old ones are read.
    pub encoder: Encoder,
    old: Codec,
    output: PhantomData<fn(Y)>,
}

impl<'a, Y: Element, E: Epilogue + ?Sized> Finisher<'a, Y, E> {
    /// For an output of `m` rows and `n` columns, whose length is the caller's to check. This
    /// processor has `isa`.
    pub fn new(y: &RowsMut<Y>, epilogue: &'a E, [m, n]: [usize; 2], isa: Isa) -> Result<Self> {
        epilogue.check(m, n)?;
        let (mut encoder, mut old) = (Encoder::default(), Codec::UNIT);
        if let Some(coding) = y.coding {
            check_previous(coding.old.is_some(), epilogue.reads_output())?;
            encoder = Encoder::new(coding.new, "y")?;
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
    pub fn block<'y>(&self, sums: Sums, mut output: impl FnMut(usize) -> &'y mut [Y]) {
        self.vectors.run(
            #[inline(always)]
            || {
                // No store can change a copy, so its fields stay in registers.
                let (own, Sums { rows, columns, stride, values }) = (Self { ..*self }, sums);
                for (index, row) in rows.enumerate() {
                    let sums = &values[index * stride..][..columns.len()];
                    own.row(row, columns.start, sums, &mut output(row)[..sums.len()]);
                }
            },
        );
    }

    /// Segments of a constant length are loaded and stored as vectors.
    #[inline(always)]
    fn row(&self, row: usize, mut column: usize, sums: &[f32], y: &mut [Y]) {
        let ((whole, sums), (whole_y, y)) = (sums.as_chunks::<LANES>(), y.as_chunks_mut::<LANES>());
        for (sums, y) in whole.iter().zip(whole_y) {
            self.segment([row, column], sums, y);
            column += LANES;
            // Keeps LLVM's vectors within a segment. Across segments, it would gather every sum.
            std::hint::black_box(());
        }
        if sums.is_empty() {
            return;
        }
        let ((half, sums), (half_y, y)) = (sums.as_chunks::<HALF>(), y.as_chunks_mut::<HALF>());
        if let ([sums], [y]) = (half, half_y) {
            self.segment([row, column], sums, y);
            column += HALF;
        }
        if !sums.is_empty() {
            self.segment([row, column], sums, y);
        }
    }

    /// One pass from the sums to the output, with nothing stored in between.
    #[inline(always)]
    fn segment(&self, [row, column]: [usize; 2], sums: &[f32], y: &mut [Y]) {
        let (len, mut acc, mut old) = (sums.len(), [0.0; LANES], [0.0; LANES]);
        acc[..len].copy_from_slice(sums);
        if self.epilogue.reads_output() {
            Y::values(y).widen(0, self.old, &mut old[..len]);
        }
        let segment = Segment { row, column, len, n: self.n, plane: self.plane };
        let values = self.epilogue.apply(segment, acc, old);
        if const { size_of::<Y>() == 1 } {
            bytes_mut(y).copy_from_slice(&self.encoder.encode(values)[..len]);
        } else {
            Y::narrow(&values[..len], y);
        }
    }
}
