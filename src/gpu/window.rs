//! A convolution's geometry as kernels take it.

use nibblesmith_dsl::ir::conv::{Filter, Geometry, positions};

use super::matrix::check_sizes;
use super::parameters::parameters;
use crate::Result;

/// The most weights of one output. An entry of the [`table`] then leaves its top bit clear.
pub const MAX_TAPS: usize = 1 << 27;

/// For each column of the weights, its channel, and below that its tap along each axis.
pub fn table(filter: &Filter) -> Vec<u32> {
    let (bits, mut table) = (tap_bits(filter), vec![0; filter.matrix()[1]]);
    for tap in positions(filter.axes.map(|axis| axis.taps)) {
        for channel in 0..filter.group_inputs {
            let entry = (0..3).fold(channel, |entry, axis| entry << bits[axis] | tap[axis]);
            table[filter.column(channel, tap)] = entry as u32;
        }
    }
    table
}

fn tap_bits(filter: &Filter) -> [usize; 3] {
    filter.axes.map(|axis| axis.taps.next_power_of_two().ilog2() as usize)
}

/// Checks that kernels can count within an image, and along each axis, in 32 bits.
pub fn check(geometry: &Geometry) -> Result<()> {
    let Filter { axes, transposed, .. } = geometry.filter;
    let longer = if transposed { geometry.output } else { geometry.input };
    let padded = |at: usize| axes[at].padding.into_iter().fold(longer[at], usize::saturating_add);
    check_sizes([
        ("the number of output pixels", geometry.product()[0]),
        ("the size of an input image", geometry.input_strides().image),
        ("the size of an output image", geometry.output_strides().image),
        ("the longest axis with its padding", padded(0).max(padded(1)).max(padded(2))),
    ])
}

parameters! {
    /// A convolution. Along each axis, tap t of output o meets the input (o * step + origin + t * reach)
    /// / divisor, if that is whole and its numerator is below the limit. What is negative wraps.
    /// Four words are for depth, height and width, and one is unused.
    struct Window {
        outputs: [u32; 4],
        taps: [u32; 4],
        /// The bits of a tap in an entry of the table of columns.
        tap_bits: [u32; 4],
        step: [u32; 4],
        origin: [u32; 4],
        reach: [u32; 4],
        divisor: [u32; 4],
        limit: [u32; 4],
        x_strides: [u32; 4],
        /// The other strides of x, and those of y.
        x_image: u32,
        x_channel: u32,
        y_image: u32,
        y_pixel: u32,
        y_channel: u32,
        /// The pixels of one output image.
        pixels: u32,
        group_inputs: u32,
        group_outputs: u32,
    }
}

impl Window {
    /// For a [checked](check) geometry.
    pub fn new(geometry: &Geometry) -> Self {
        fn by_axis(value: impl Fn(usize) -> usize) -> [u32; 4] {
            [value(0), value(1), value(2), 0].map(|value| value as u32)
        }
        let (filter, from, to) =
            (&geometry.filter, geometry.input_strides(), geometry.output_strides());
        let (axes, input) = (&filter.axes, &geometry.input);
        // A transposed convolution divides by its stride, and its taps reach backwards.
        let either =
            |forward: usize, transposed| if filter.transposed { transposed } else { forward };
        let divisor = |at: usize| either(1, axes[at].stride);
        Self {
            outputs: by_axis(|at| geometry.output[at]),
            taps: by_axis(|at| axes[at].taps),
            tap_bits: by_axis(|at| tap_bits(filter)[at]),
            step: by_axis(|at| either(axes[at].stride, 1)),
            origin: by_axis(|at| either(axes[at].padding[0].wrapping_neg(), axes[at].padding[0])),
            reach: by_axis(|at| either(axes[at].dilation, axes[at].dilation.wrapping_neg())),
            divisor: by_axis(divisor),
            limit: by_axis(|at| input[at].checked_sub(1).map_or(0, |last| last * divisor(at) + 1)),
            x_strides: by_axis(|at| input[at + 1..].iter().product::<usize>() * from.pixel),
            x_image: from.image as u32,
            x_channel: from.channel as u32,
            y_image: to.image as u32,
            y_pixel: to.pixel as u32,
            y_channel: to.channel as u32,
            pixels: geometry.output.iter().product::<usize>() as u32,
            group_inputs: filter.group_inputs as u32,
            group_outputs: filter.group_outputs() as u32,
        }
    }
}
