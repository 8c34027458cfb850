//! A convolution's geometry as kernels take it. The templates' `Window` says what each word means.

use nibblesmith_dsl::ir::conv::{Filter, Geometry, positions};

use super::matmul::check_sizes;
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

/// The members of `Window` that both back ends have, for a [checked](check) geometry.
pub fn words(geometry: &Geometry) -> Vec<u32> {
    let (filter, from, to) =
        (&geometry.filter, geometry.input_strides(), geometry.output_strides());
    let (bits, mut words) = (tap_bits(filter), vec![0; 9 * 4]);
    for (at, axis) in filter.axes.iter().enumerate() {
        let [stride, before, dilation] = [axis.stride, axis.padding[0], axis.dilation];
        let [step, origin, reach, divisor] = match filter.transposed {
            true => [1, before, dilation.wrapping_neg(), stride],
            false => [stride, before.wrapping_neg(), dilation, 1],
        };
        let limit = geometry.input[at].checked_sub(1).map_or(0, |last| last * divisor + 1);
        let x_stride = geometry.input[at + 1..].iter().product::<usize>() * from.pixel;
        let (outputs, taps) = (geometry.output[at], axis.taps);
        let members = [outputs, taps, bits[at], step, origin, reach, divisor, limit, x_stride];
        for (member, value) in words.chunks_mut(4).zip(members) {
            member[at] = value as u32;
        }
    }
    let pixels = geometry.output.iter().product();
    let strides = [from.image, from.channel, to.image, to.pixel, to.channel];
    let sizes = [pixels, filter.group_inputs, filter.group_outputs()];
    words.extend(strides.into_iter().chain(sizes).map(|size| size as u32));
    words
}
