//! The definition of a convolution's result, before any epilogue. Every CPU kernel equals it bit
//! for bit. `x` and the result lie as the geometry says.

use super::{Geometry, Integers, positions};

/// With float activations: one fused multiply-add for each weight, in the order of its row. A
/// transposed convolution takes the taps of each channel, or the channels of each tap, in that
/// order too, but the taps from last to first.
pub fn floats(geometry: &Geometry, x: &[f32], weights: &[f32]) -> Vec<f32> {
    let add = |sum: f32, weight: usize, input: Option<usize>| {
        crate::ir::reference::fma(weights[weight], input.map_or(0.0, |at| x[at]), sum)
    };
    contract(geometry, add, |sum, _| sum)
}

/// With quantized activations, of which `x` holds each code less the zero point.
pub fn integers(geometry: &Geometry, x: &[i32], scale: f32, weights: &Integers) -> Vec<f32> {
    let add = |sum: i32, weight: usize, input: Option<usize>| {
        sum + input.map_or(0, |at| x[at] * i32::from(weights.levels[weight]))
    };
    contract(geometry, add, |sum, channel| sum as f32 * scale * weights.scales[channel])
}

/// `add(sum, index of a weight, index of its input)` for each term, then `end(sum, channel)`.
fn contract<T: Default>(
    geometry: &Geometry,
    add: impl Fn(T, usize, Option<usize>) -> T,
    end: impl Fn(T, usize) -> f32,
) -> Vec<f32> {
    let filter = &geometry.filter;
    let (from, to, [_, k]) = (geometry.input_strides(), geometry.output_strides(), filter.matrix());
    let mut taps: Vec<[usize; 3]> = positions(filter.axes.map(|axis| axis.taps)).collect();
    if filter.transposed {
        taps.reverse();
    }
    let channels = 0..filter.group_inputs;
    let mut terms: Vec<(usize, usize)> =
        channels.flat_map(|channel| (0..taps.len()).map(move |tap| (channel, tap))).collect();
    if filter.channels_last {
        crate::sort_by_key(&mut terms, |&(channel, tap)| (tap, channel));
    }

    let mut y = vec![0.0; geometry.output_len()];
    for image in 0..geometry.batch {
        for (pixel, position) in positions(geometry.output).enumerate() {
            let sources: Vec<_> = taps.iter().map(|tap| geometry.source(position, *tap)).collect();
            for row in 0..filter.outputs {
                let first = row / filter.group_outputs() * filter.group_inputs;
                let sum = terms.iter().fold(T::default(), |sum, &(channel, tap)| {
                    let input = sources[tap].map(|pixel| from.at(image, pixel, first + channel));
                    add(sum, row * k + filter.column(channel, taps[tap]), input)
                });
                y[to.at(image, pixel, row)] = end(sum, row);
            }
        }
    }
    y
}
