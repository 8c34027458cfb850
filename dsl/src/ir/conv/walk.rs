//! A transposed convolution as ordinary ones.
//!
//! Along an axis, outputs that lie a stride apart form a *phase*. They all meet the same taps,
//! a *set*, and so are an ordinary convolution of stride 1. Any other convolution has one phase
//! and one set.

use super::{Filter, Geometry};
use crate::gcd;

/// One phase along one axis: its output `i` multiplies tap `t` of its set by the input at
/// `origin + i * stride + t * dilation`, which may be outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Walk {
    /// Outputs; at least one.
    pub outputs: usize,
    /// The position of the first in the whole output.
    pub first_output: usize,
    /// The distance between them there.
    pub output_step: usize,
    /// The input of the first output's first tap.
    pub origin: i64,
    /// Inputs from one output to the next.
    pub stride: usize,
    /// Inputs from one tap to the next.
    pub dilation: usize,
    /// The taps of its set. If there are none, the sums are zero.
    pub taps: usize,
    /// Which of [`Filter::sets`] it has.
    pub set: usize,
}

impl Filter {
    /// The number of sets along each axis.
    pub fn sets(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.period(axis).min(self.axes[axis].taps))
    }

    /// The taps of a set, in the order of the inputs that they meet.
    pub fn taps_of(&self, axis: usize, set: usize) -> Vec<usize> {
        let taps = (set..self.axes[axis].taps).step_by(self.period(axis));
        if self.transposed { taps.rev().collect() } else { taps.collect() }
    }

    /// The distance between the taps of a set.
    fn period(&self, axis: usize) -> usize {
        let axis = self.axes[axis];
        if self.transposed { axis.stride / gcd(axis.stride, axis.dilation) } else { 1 }
    }
}

impl Geometry {
    /// The number of phases along each axis.
    pub fn phases(&self) -> [usize; 3] {
        let Filter { axes, transposed, .. } = self.filter;
        [0, 1, 2].map(|at| if transposed { axes[at].stride.min(self.output[at]) } else { 1 })
    }

    /// One of the [`phases`](Self::phases), along each axis.
    pub fn walks(&self, phase: [usize; 3]) -> [Walk; 3] {
        [0, 1, 2].map(|axis| self.walk(axis, phase[axis]))
    }

    fn walk(&self, at: usize, phase: usize) -> Walk {
        let (axis, outputs) = (self.filter.axes[at], self.output[at]);
        let whole = Walk {
            outputs,
            first_output: 0,
            output_step: 1,
            origin: -(axis.padding[0] as i64),
            stride: axis.stride,
            dilation: axis.dilation,
            taps: axis.taps,
            set: 0,
        };
        if !self.filter.transposed {
            return whole;
        }
        // A multiple of the stride where the tap meets an input for the phase's first output.
        let spread = |tap: usize| phase as i64 - whole.origin - (tap * axis.dilation) as i64;
        let (stride, period) = (axis.stride as i64, self.filter.period(at));
        let set = (0..period.min(axis.taps)).find(|tap| spread(*tap) % stride == 0);
        let taps = set.map_or(0, |first| (axis.taps - first).div_ceil(period));
        Walk {
            outputs: (outputs - phase).div_ceil(axis.stride),
            first_output: phase,
            output_step: axis.stride,
            origin: set.map_or(0, |first| spread(first + (taps - 1) * period) / stride),
            stride: 1,
            dilation: axis.dilation / gcd(axis.stride, axis.dilation),
            taps,
            set: set.unwrap_or(0),
        }
    }
}
