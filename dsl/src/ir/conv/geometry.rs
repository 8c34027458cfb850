//! A filter together with an input.

use super::{Filter, addressable, split};

/// The checked sizes of one call. No index into its input or output overflows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Geometry {
    /// The convolution.
    pub filter: Filter,
    /// Images; there may be none.
    pub batch: usize,
    /// The input's depth, height and width.
    pub input: [usize; 3],
    /// The output's, none of which is 0.
    pub output: [usize; 3],
    /// Whether the input and the output have their channels last.
    pub channels_last: bool,
}

/// The distances between neighbours in a tensor. An image's pixels are counted row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// From image to image.
    pub image: usize,
    /// From pixel to pixel.
    pub pixel: usize,
    /// From channel to channel.
    pub channel: usize,
}

impl Strides {
    /// The index of an element.
    pub fn at(&self, image: usize, pixel: usize, channel: usize) -> usize {
        image * self.image + pixel * self.pixel + channel * self.channel
    }
}

impl Geometry {
    /// Checks an input of `[batch, channels, spatial…]`, or `[batch, spatial…, channels]`.
    pub fn new(filter: Filter, shape: &[usize], channels_last: bool) -> Result<Self, String> {
        let Filter { rank, groups, group_inputs, .. } = filter;
        if shape.len() != rank + 2 {
            let needed = rank + 2;
            return Err(format!(
                "the input's shape {shape:?} must have {needed} dimensions, as the weights' has"
            ));
        }
        let (batch, channels, sizes) = split(shape, channels_last);
        if !channels.is_multiple_of(groups) {
            return Err(format!("{groups} groups do not divide {channels} input channels"));
        }
        if channels != filter.inputs() {
            let parts = format!(", {group_inputs} for each of {groups} groups");
            return Err(format!(
                "the input's shape {shape:?} has {channels} channels, but the weights need {}{}",
                filter.inputs(),
                if groups > 1 { &parts } else { "" }
            ));
        }
        addressable("the input's shape", shape.iter().copied())?;

        let (mut input, mut output) = ([1; 3], [1; 3]);
        for (index, &size) in sizes.iter().enumerate() {
            let (at, dimension) = (3 - rank + index, index + if channels_last { 1 } else { 2 });
            let too_many = |outputs| {
                format!(
                    "dimension {dimension} of the output would be {outputs}, too many to address"
                )
            };
            let outputs = outputs(&filter, at, size).map_err(|reason| {
                format!("in dimension {dimension} of the input's shape {shape:?}, {reason}")
            })?;
            (input[at], output[at]) = (size, outputs.try_into().map_err(|_| too_many(outputs))?);
        }
        let geometry = Self { filter, batch, input, output, channels_last };
        addressable("the output's shape", geometry.output_shape())?;
        Ok(geometry)
    }

    /// The output's shape, in the order of the input's.
    pub fn output_shape(&self) -> impl Iterator<Item = usize> + Clone {
        let channels = |last| (self.channels_last == last).then_some(self.filter.outputs);
        let spatial = self.output[3 - self.filter.rank..].iter().copied();
        [self.batch].into_iter().chain(channels(false)).chain(spatial).chain(channels(true))
    }

    /// The strides of the input.
    pub fn input_strides(&self) -> Strides {
        self.strides(self.input, self.filter.inputs())
    }

    /// The strides of the output, and of an epilogue's `t[m][n]`.
    pub fn output_strides(&self) -> Strides {
        self.strides(self.output, self.filter.outputs)
    }

    fn strides(&self, sizes: [usize; 3], channels: usize) -> Strides {
        let pixels: usize = sizes.iter().product();
        let (pixel, channel) = if self.channels_last { (channels, 1) } else { (1, pixels) };
        Strides { image: pixels * channels, pixel, channel }
    }

    /// The elements of the input.
    pub fn input_len(&self) -> usize {
        self.batch * self.input_strides().image
    }

    /// The elements of the output.
    pub fn output_len(&self) -> usize {
        self.batch * self.output_strides().image
    }

    /// The `[m, n, k]` of the product that each group is. `m` counts the output pixels of all
    /// images, as an epilogue's does.
    pub fn product(&self) -> [usize; 3] {
        let pixels: usize = self.output.iter().product();
        [self.batch * pixels, self.filter.group_outputs(), self.filter.matrix()[1]]
    }

    /// The input pixel that a tap multiplies for an output position, unless it meets a zero.
    pub fn source(&self, output: [usize; 3], tap: [usize; 3]) -> Option<usize> {
        (0..3).try_fold(0, |pixel, at| {
            let axis = self.filter.axes[at];
            let (output, reach) = (output[at] as u64, tap[at] as u64 * axis.dilation as u64);
            let (stride, before) = (axis.stride as u64, axis.padding[0] as u64);
            let input = if self.filter.transposed {
                let spread = (output + before).checked_sub(reach)?;
                spread.is_multiple_of(stride).then_some(spread / stride)?
            } else {
                (output * stride + reach).checked_sub(before)?
            };
            (input < self.input[at] as u64).then(|| pixel * self.input[at] + input as usize)
        })
    }
}

/// The size of the output along one axis.
fn outputs(filter: &Filter, at: usize, inputs: usize) -> Result<u128, String> {
    let axis = filter.axes[at];
    let [inputs, extent, stride, before, after, extra] =
        [inputs, axis.extent(), axis.stride, axis.padding[0], axis.padding[1], axis.output_padding]
            .map(|size| size as u128);
    if filter.transposed {
        let steps = inputs.checked_sub(1).ok_or("a transposed convolution needs a size above 0")?;
        let spread = steps * stride + extent + extra;
        spread.checked_sub(before + after).filter(|left| *left > 0).ok_or_else(|| {
            format!("the padding of {before} and {after} leaves none of {spread} outputs")
        })
    } else {
        let padded = before + inputs + after;
        let room = padded.checked_sub(extent).ok_or_else(|| {
            format!("the kernel spans {extent}, which is more than the padded size of {padded}")
        })?;
        Ok(room / stride + 1)
    }
}
