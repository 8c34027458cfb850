//! Views of row-major matrices whose rows may have gaps between them.

use super::affine::internal::Quantizer;
use crate::sys::error::ensure;
use crate::{Element, Float, Result};

/// Rows to read, for [`Context::matmul`](crate::Context::matmul). A reference to a slice, vector
/// or array of floats converts into rows without gaps, and so does a
/// [`View`](crate::affine::View) of codes.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a, T = f32> {
    pub(crate) data: &'a [T],
    pub(crate) strides: Option<Strides>,
    /// What codes stand for, and their rows and columns. Floats have none.
    pub(crate) coding: Option<(&'a Quantizer, [usize; 2])>,
}

/// Rows to write, like [`Rows`]. The gaps between them are left as they are. Rows of codes come
/// from [`Affine::view_mut`](crate::affine::Affine::view_mut).
#[derive(Debug)]
pub struct RowsMut<'a, T = f32> {
    pub(crate) data: &'a mut [T],
    pub(crate) strides: Option<Strides>,
    /// What the codes stand for. Floats have no coding.
    pub(crate) coding: Option<Coding<'a>>,
}

/// What the codes of an output stand for, after a call and, if that differs, before it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Coding<'a> {
    pub new: &'a Quantizer,
    pub old: Option<&'a Quantizer>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Strides {
    pub rows: usize,
    pub stride: usize,
}

impl<'a, T: Float> Rows<'a, T> {
    /// `rows` rows that start `stride` values apart. The last needs no gap after it.
    pub fn strided(data: &'a [T], rows: usize, stride: usize) -> Self {
        Self { data, strides: Some(Strides { rows, stride }), coding: None }
    }
}

impl<'a, T: Float> RowsMut<'a, T> {
    /// `rows` rows that start `stride` values apart. The last needs no gap after it.
    pub fn strided(data: &'a mut [T], rows: usize, stride: usize) -> Self {
        Self { data, strides: Some(Strides { rows, stride }), coding: None }
    }
}

impl<'a, T: Float, S: AsRef<[T]> + ?Sized> From<&'a S> for Rows<'a, T> {
    fn from(data: &'a S) -> Self {
        Self { data: data.as_ref(), strides: None, coding: None }
    }
}

impl<'a, T: Float, S: AsMut<[T]> + ?Sized> From<&'a mut S> for RowsMut<'a, T> {
    fn from(data: &'a mut S) -> Self {
        Self { data: data.as_mut(), strides: None, coding: None }
    }
}

impl<'a, T: Element> Rows<'a, T> {
    /// How many rows of `k` there are, and their stride. Nothing counts rows without values or gaps,
    /// so those are `if_empty`.
    pub(crate) fn count(&self, k: usize, if_empty: usize) -> Result<(usize, usize)> {
        let (len, strides) = (self.data.len(), self.strides_of(k)?);
        let m = match strides {
            Some(Strides { rows, .. }) => rows,
            None if k == 0 => if_empty,
            None => whole_rows(("x", len), ("k", k))?,
        };
        Ok((m, checked_stride(("x", len), strides, ("m", m), ("k", k))?))
    }

    /// The strides that were given, or that the shape of codes implies.
    fn strides_of(&self, k: usize) -> Result<Option<Strides>> {
        let Some((_, [rows, width])) = self.coding else { return Ok(self.strides) };
        ensure!(width == k, "the shape of x ends in {width}, but k = {k}");
        let stride = checked_stride(("x", self.data.len()), None, ("m", rows), ("k", k))?;
        Ok(Some(Strides { rows, stride }))
    }
}

impl<T> RowsMut<'_, T> {
    /// Its stride, if it is `m` rows of `n` that do not overlap.
    pub(crate) fn stride(&self, [m, n]: [usize; 2]) -> Result<usize> {
        checked_stride(("y", self.data.len()), self.strides, ("m", m), ("n", n))
    }

    pub(crate) fn reborrow(&mut self) -> RowsMut<'_, T> {
        RowsMut { data: self.data, strides: self.strides, coding: self.coding }
    }
}

/// The checked geometry of a call: `x` holds `m` rows of `k`, and `y` as many of `n`, which
/// do not overlap.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub m: usize,
    pub x_stride: usize,
    pub y_stride: usize,
}

impl Geometry {
    pub fn new<X: Element, Y>(x: &Rows<X>, y: &RowsMut<Y>, shape: [usize; 2]) -> Result<Self> {
        Self::of((x.data.len(), x.strides_of(shape[1])?), (y.data.len(), y.strides), shape)
    }

    /// From the length and the strides of each side.
    pub fn of(
        (x_len, x_strides): (usize, Option<Strides>),
        (y_len, y_strides): (usize, Option<Strides>),
        [n, k]: [usize; 2],
    ) -> Result<Self> {
        let m = match (x_strides.or(y_strides), k, n) {
            (Some(Strides { rows, .. }), ..) => rows,
            (None, 0, 0) => 0,
            (None, 0, _) => whole_rows(("y", y_len), ("n", n))?,
            (None, ..) => whole_rows(("x", x_len), ("k", k))?,
        };
        let x_stride = checked_stride(("x", x_len), x_strides, ("m", m), ("k", k))?;
        let y_stride = checked_stride(("y", y_len), y_strides, ("m", m), ("n", n))?;
        Ok(Self { m, x_stride, y_stride })
    }
}

fn whole_rows((name, len): (&str, usize), (axis, width): (&str, usize)) -> Result<usize> {
    ensure!(
        len.is_multiple_of(width),
        "{name} has {len} values, which is not a multiple of {axis} = {width}"
    );
    Ok(len / width)
}

/// Checks that the old codes of an output are described only if they are read.
pub(crate) fn check_previous(is_described: bool, is_read: bool) -> Result<()> {
    ensure!(
        is_read || !is_described,
        "`previously` describes the old output, but no epilogue reads it; add `y[m][n]` to the \
         formula"
    );
    Ok(())
}

pub(crate) fn checked_stride(
    (name, len): (&str, usize),
    strides: Option<Strides>,
    (count, m): (&str, usize),
    (axis, width): (&str, usize),
) -> Result<usize> {
    let Some(Strides { rows, stride }) = strides else {
        let needed = m as u128 * width as u128;
        ensure!(
            len as u128 == needed,
            "{name} has {len} values, but {count} = {m} rows of {axis} = {width} are {needed}"
        );
        return Ok(width);
    };
    ensure!(rows == m, "{name} has {rows} rows, but {count} = {m}");
    ensure!(
        stride >= width,
        "the stride of {name} is {stride}, which is less than {axis} = {width}"
    );
    let needed =
        m.checked_sub(1).map_or(0, |before| before as u128 * stride as u128 + width as u128);
    ensure!(
        len as u128 >= needed,
        "{name} has {len} values, but {m} rows of {axis} = {width} with stride {stride} need {needed}"
    );
    Ok(stride)
}
