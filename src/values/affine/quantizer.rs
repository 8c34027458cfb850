//! An [`Affine`](super::Affine) whose storage is a value, so that its code is compiled once.

use std::iter::repeat_n;
use std::sync::OnceLock;

use super::granularity::Tiling;
use super::storage::Format;
use super::{Convention, Granularity, Precision, Scaling};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Quantizer {
    pub format: Format,
    pub granularity: Granularity,
    pub convention: Convention,
    /// The least and the greatest code.
    pub range: [i64; 2],
    pub allows_negative_scales: bool,
    pub scales: Vec<f64>,
    pub zero_points: Option<Vec<i64>>,
    /// The first zero point that the storage cannot hold, and its index.
    pub stray_zero_point: Option<(i128, usize)>,
    /// Why the scales, and why the zero points, could not be copied in.
    pub refusals: [Option<Error>; 2],
    /// Whoever changes another field clears this.
    pub prepared: Prepared,
}

/// The parameters in the form that kernels read, made by the first call that needs them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Prepared {
    pub single: Tables<f32>,
    pub double: Tables<f64>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tables<T> {
    scales: OnceLock<Vec<T>>,
    reciprocals: OnceLock<Vec<T>>,
    zeros: OnceLock<Vec<T>>,
}

/// The scale, or its reciprocal, and the zero point of each block.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a, T> {
    pub scales: &'a [T],
    pub zeros: &'a [T],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Quantize,
    Dequantize,
}

/// A type that kernels compute in.
pub(crate) trait Float: Copy + Default + Send + Sync {
    fn from_f64(value: f64) -> Self;

    /// The least and the greatest value of this type within `limits`.
    fn within(limits: [i64; 2]) -> [Self; 2];
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Float for $type {
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            fn within([least, greatest]: [i64; 2]) -> [Self; 2] {
                let (low, high) = (least as Self, greatest as Self);
                [
                    if (low as i64) < least { low.next_up() } else { low },
                    if (high as i64) > greatest { high.next_down() } else { high },
                ]
            }
        }
    )*};
}

floats!(f32, f64);

impl Quantizer {
    pub fn new(format: Format, granularity: Granularity) -> Self {
        Self {
            format,
            granularity,
            convention: Convention::default(),
            range: format.limits,
            allows_negative_scales: false,
            scales: Vec::new(),
            zero_points: None,
            stray_zero_point: None,
            refusals: [None, None],
            prepared: Prepared::default(),
        }
    }

    /// Checks all that does not concern the parameters.
    pub fn tiling(&self, shape: &[usize]) -> Result<Tiling> {
        self.check_memory()?;
        self.check_range()?;
        Tiling::new(&self.granularity, shape)
    }

    /// Checks that a product can use it, without allocating after the first time.
    pub fn check_per_tensor(&self, direction: Direction) -> Result<()> {
        self.check_memory()?;
        let (granularity, arithmetic) = (&self.granularity, self.convention.arithmetic);
        let scales = self.scales.len();
        let zero_points = self.zero_points.as_ref().map_or(1, Vec::len);
        ensure!(
            *granularity == Granularity::Tensor,
            "it is {granularity:?}, but a kernel takes one scale for the whole tensor"
        );
        ensure!(scales == 1, "there are {scales} scales, but Tensor needs 1");
        ensure!(zero_points == 1, "there are {zero_points} zero points, but Tensor needs 1");
        ensure!(
            arithmetic == Precision::F32,
            "its arithmetic is in {arithmetic}, but a kernel computes in f32"
        );
        self.check_range()?;
        self.table(&self.prepared.single, direction).map(drop)
    }

    pub fn check_memory(&self) -> Result<()> {
        self.refusals.iter().flatten().next().cloned().map_or(Ok(()), Err)
    }

    fn check_range(&self) -> Result<()> {
        let ([low, high], Format { name, limits: [least, greatest], .. }) =
            (self.range, self.format);
        ensure!(
            least <= low && low < high && high <= greatest,
            "the range {low}..={high} must be two or more of the codes of {name}, \
             {least}..={greatest}"
        );
        Ok(())
    }

    /// The scale and the zero point, checked, of a tensor that has just one of each.
    pub fn only_parameters(
        &self,
        tiling: &Tiling,
        shape: &[usize],
        direction: Direction,
    ) -> Result<(f64, i64)> {
        ensure!(
            tiling.parameters == 1,
            "{:?} on the shape {shape:?} has {} scales, which must be passed in a device buffer",
            self.granularity,
            tiling.parameters
        );
        self.check_own_counts(tiling, shape)?;
        self.table(&self.prepared.double, direction)?;
        Ok((self.scales[0], self.zero_points.as_ref().map_or(0, |zeros| zeros[0])))
    }

    pub fn check_own_counts(&self, tiling: &Tiling, shape: &[usize]) -> Result<()> {
        self.check_counts(self.scales.len(), self.zero_points.as_ref().map(Vec::len), tiling, shape)
    }

    pub fn check_counts(
        &self,
        scales: usize,
        zero_points: Option<usize>,
        tiling: &Tiling,
        shape: &[usize],
    ) -> Result<()> {
        for (what, found) in [("scales", scales), ("zero points", zero_points.unwrap_or(scales))] {
            ensure!(
                found == tiling.parameters,
                "there are {found} {what}, but {:?} on the shape {shape:?} needs {}, shaped {:?}",
                self.granularity,
                tiling.parameters,
                self.granularity.parameter_shape(shape)?
            );
        }
        Ok(())
    }

    pub fn table<'a, T: Float>(
        &self,
        tables: &'a Tables<T>,
        direction: Direction,
    ) -> Result<Table<'a, T>> {
        if let Some((zero_point, at)) = self.stray_zero_point {
            let Format { name, limits: [least, greatest], .. } = self.format;
            return Err(Error::new(format!(
                "zero point {at} is {zero_point}, outside the codes of {name}, {least}..={greatest}"
            )));
        }
        let inverts =
            direction == Direction::Quantize && self.convention.scaling == Scaling::Reciprocal;
        let scales = if inverts { &tables.reciprocals } else { &tables.scales };
        let (scales, what) = (made_once(scales, || self.factors(inverts))?, "the zero points");
        let zeros = made_once(&tables.zeros, || match &self.zero_points {
            Some(zeros) => {
                memory::collect(zeros.iter().map(|zero| T::from_f64(*zero as f64)), what)
            }
            None => memory::collect(repeat_n(T::default(), scales.len()), what),
        })?;
        Ok(Table { scales, zeros })
    }

    /// The scales in the type of the arithmetic, or their reciprocals.
    fn factors<T: Float>(&self, inverts: bool) -> Result<Vec<T>> {
        let arithmetic = self.convention.arithmetic;
        let wide = arithmetic.at_least_f32();
        let mut factors = memory::reserved(self.scales.len(), "the scales")?;
        for (at, &given) in self.scales.iter().enumerate() {
            let scale = arithmetic.round(given);
            ensure!(given.is_finite() && given != 0.0, "scale {at} is {given}");
            ensure!(
                given > 0.0 || self.allows_negative_scales,
                "scale {at} is {given:?}; a negative one needs `allow_negative_scales`"
            );
            ensure!(
                scale.is_finite() && scale != 0.0,
                "scale {at} is {given:?}, which is {scale} in {arithmetic}"
            );
            // Rounding a quotient twice is harmless, since f64 has over twice the digits.
            let factor = if inverts { wide.round(1.0 / scale) } else { scale };
            ensure!(factor.is_finite(), "scale {at} is {given:?}, whose reciprocal is no {wide}");
            factors.push(T::from_f64(factor));
        }
        Ok(factors)
    }
}

/// Keeps no error, since memory that was refused may be granted later.
fn made_once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

pub(crate) fn check_values(found: usize, tiling: &Tiling, shape: &[usize]) -> Result<()> {
    let needed = tiling.elements;
    ensure!(found == needed, "there are {found} values, but the shape {shape:?} has {needed}");
    Ok(())
}
