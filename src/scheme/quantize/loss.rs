//! How much of a matrix its quantizing loses, and the error for one that loses nearly all.
//!
//! The search keeps a pessimistic [`Estimate`], which clears ordinary weights at almost no cost.
//! Only a matrix that it does not clear is decoded, for its exact [`Loss`].

use std::ops::AddAssign;

use super::fit::{Bounds, LastRound};
use super::grid::Line;
use super::lanes::{Floats, LANES, each, for_lanes, greater, lesser};
use super::plan::Plan;
use crate::Result;
use crate::sys::error::ensure;

/// The most that the RMS of the errors may be, as a share of that of the weights.
const MAX_ERROR: f64 = 0.9;

/// Weights of a smaller RMS may all become zeros.
const LEAST_RMS: f32 = 1e-6;

/// The share of the squared weights up to which estimated squared errors are harmless. It is less
/// than the square of [`MAX_ERROR`] by more than sums in `f32` can be off.
const HARMLESS: f32 = 0.79;

/// No less than the sum of the squared errors, and no more than that of the squared weights.
#[derive(Clone, Copy, Default)]
pub(crate) struct Estimate {
    errors: f64,
    squares: f64,
}

/// An [`Estimate`] in each lane.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    errors: Floats,
    squares: Floats,
}

/// The sums of the squared errors and the squared weights: plain, and times their importance.
#[derive(Clone, Copy, Default)]
pub(crate) struct Loss {
    errors: [f64; 2],
    squares: [f64; 2],
}

impl Estimate {
    /// The loss has to be measured.
    pub const UNKNOWN: Self = Self { errors: f64::INFINITY, squares: f64::INFINITY };

    /// Whether it proves that the loss is acceptable. Sums that have overflowed prove nothing.
    pub fn is_harmless(&self) -> bool {
        self.squares.is_finite() && self.errors <= f64::from(HARMLESS) * self.squares
    }

    /// Leaves out `count` copies of a weight that were only padding.
    pub fn discount(&mut self, weight: f32, count: usize) {
        self.squares -= count as f64 * f64::from(weight) * f64::from(weight);
    }
}

impl AddAssign for Estimate {
    fn add_assign(&mut self, other: Self) {
        self.errors += other.errors;
        self.squares += other.squares;
    }
}

impl Tally {
    /// From the bounds of a cell alone, if they prove its errors harmless, as they do where there
    /// are many levels. No weight misses by more than half a gap, or than it lies beyond the ends.
    #[inline(always)]
    pub fn from_bounds(plan: &Plan, Bounds { low, high }: &Bounds, line: &Line) -> Option<Self> {
        let (half_gap, [least, most]) = (plan.grid.half_gap?, plan.grid.ends());
        let mut tally = Self::default();
        for_lanes!(l => {
            let (scale, offset) = (line.scale[l], line.offset[l]);
            let (a, b) = (scale * least + offset, scale * most + offset);
            let beyond = greater(high[l] - greater(a, b), lesser(a, b) - low[l]);
            let miss = greater(beyond, scale.abs() * half_gap);
            let (low, high) = (low[l] + plan.bias, high[l] + plan.bias);
            tally.errors[l] = plan.cell as f32 * miss * miss;
            tally.squares[l] = low * low + high * high;
        });
        tally.if_harmless()
    }

    /// From the search's sums for a cell without a shift, if they prove its errors harmless. They
    /// give the errors of that round's levels under the stored scale; the nearest levels err no more.
    #[inline(always)]
    pub fn from_round(LastRound { moments, scale }: &LastRound, line: &Line) -> Option<Self> {
        let mut tally = Self::default();
        for_lanes!(l => {
            // The sum of the squares of `scale * miss + per_level * level`.
            let sum = |per_level: f32| {
                let cross = 2.0 * scale[l] * moments.miss_level[l];
                scale[l] * scale[l] * moments.miss_squared[l]
                    + per_level * (cross + per_level * moments.level_squared[l])
            };
            (tally.errors[l], tally.squares[l]) = (sum(scale[l] - line.scale[l]), sum(scale[l]));
        });
        tally.if_harmless()
    }

    #[inline(always)]
    fn if_harmless(self) -> Option<Self> {
        let mut is_harmless = true;
        for_lanes!(l => { is_harmless &= self.errors[l] <= HARMLESS * self.squares[l]; });
        is_harmless.then_some(self)
    }

    /// With one more weight in each lane. Both arguments lack the plan's `bias`.
    #[inline(always)]
    pub fn with(mut self, weights: &Floats, decoded: &Floats, bias: f32) -> Self {
        for_lanes!(l => {
            let (error, weight) = (weights[l] - decoded[l], weights[l] + bias);
            self.errors[l] += error * error;
            self.squares[l] += weight * weight;
        });
        self
    }

    #[inline(always)]
    pub fn add(&mut self, other: &Self) {
        self.errors = each!(l => self.errors[l] + other.errors[l]);
        self.squares = each!(l => self.squares[l] + other.squares[l]);
    }

    pub fn total(&self) -> Estimate {
        let sum = |lanes: &Floats| (0..LANES).map(|lane| f64::from(lanes[lane])).sum();
        Estimate { errors: sum(&self.errors), squares: sum(&self.squares) }
    }
}

impl Loss {
    /// Adds the weights of a matrix from index `start` on, as far as both they and `decoded` go.
    pub fn measure(
        &mut self,
        (weights, start): (&[f32], usize),
        decoded: impl IntoIterator<Item = f32>,
        importance: Option<&[f32]>,
    ) {
        for (at, decoded) in (start..weights.len()).zip(decoded) {
            let (weight, counts) =
                (f64::from(weights[at]), importance.map(|all| all[at % all.len()]));
            let error = weight - f64::from(decoded);
            for (sum, counts) in [1.0, counts.map_or(0.0, f64::from)].into_iter().enumerate() {
                self.errors[sum] += counts * error * error;
                self.squares[sum] += counts * weight * weight;
            }
        }
    }

    /// For a whole matrix of `count` weights. Importance may give up the columns that have none, so
    /// a small weighted error excuses a large plain one.
    pub fn check(&self, scheme: &str, count: usize) -> Result<()> {
        let [plain, weighted] = [0, 1].map(|sum| (self.errors[sum] / self.squares[sum]).sqrt());
        let rms = (self.squares[0] / count as f64).sqrt();
        // Without importance, `weighted` is NaN and excuses nothing.
        ensure!(
            (rms as f32) < LEAST_RMS || plain <= MAX_ERROR || weighted <= MAX_ERROR,
            "{scheme} cannot hold these weights, whose RMS is {rms:.1e}: their relative error would be \
             {plain:.2}, and at most {MAX_ERROR} is accepted; rescale them, or use a scheme with finer \
             scales or more levels"
        );
        Ok(())
    }
}

impl AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.errors = [0, 1].map(|sum| self.errors[sum] + other.errors[sum]);
        self.squares = [0, 1].map(|sum| self.squares[sum] + other.squares[sum]);
    }
}
