//! The checked geometry of a convolution, and the definition of its result.
//!
//! The weights are a matrix with a row for each output channel. Every convolution has three
//! spatial axes here: one with fewer gets leading axes of size 1.

mod geometry;
pub mod reference;
mod walk;
mod weights;

pub use geometry::{Geometry, Strides};
pub use walk::Walk;
pub use weights::{Integers, decode};

use super::signature::Signature;

/// The greatest stride, dilation, padding and extent of a kernel. Positions then fit `i64`.
const LIMIT: usize = i32::MAX as usize;

/// A convolution as its user states it. Each list has an entry for each spatial axis.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Declaration {
    /// `[out, in / groups, kernel…]`, or `[out, kernel…, in / groups]` if `channels_last`.
    pub shape: Vec<usize>,
    /// Whether the weights have their input channels last.
    pub channels_last: bool,
    /// Whether it is transposed.
    pub transposed: bool,
    /// The default is 1.
    pub groups: Option<usize>,
    /// The default is 1.
    pub stride: Option<Vec<usize>>,
    /// The default is 1.
    pub dilation: Option<Vec<usize>>,
    /// Before and after. The default is 0.
    pub padding: [Option<Vec<usize>>; 2],
    /// The default is 0.
    pub output_padding: Option<Vec<usize>>,
}

/// One spatial axis of a [`Filter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    /// The size of the kernel.
    pub taps: usize,
    /// Inputs from one output to the next; if transposed, outputs from one input to the next.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// Zeros before and after the input; if transposed, what is cut off the output.
    pub padding: [usize; 2],
    /// Added to the end of a transposed convolution's output.
    pub output_padding: usize,
}

impl Axis {
    const UNIT: Self = Self { taps: 1, stride: 1, dilation: 1, padding: [0; 2], output_padding: 0 };

    /// From the first tap to the last, both included.
    pub fn extent(&self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }
}

/// A valid convolution, before its input is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    /// The spatial axes that the user sees: the last 1, 2 or 3 of `axes`.
    pub rank: usize,
    /// Depth, height and width.
    pub axes: [Axis; 3],
    /// It divides `outputs`.
    pub groups: usize,
    /// The output channels of all groups.
    pub outputs: usize,
    /// The input channels of one group.
    pub group_inputs: usize,
    /// Whether a row of weights is `[kernel…, channel]`, rather than `[channel, kernel…]`.
    pub channels_last: bool,
    /// Whether each input is spread over outputs, rather than each output gathered from inputs.
    pub transposed: bool,
}

impl Filter {
    /// Checks a declaration.
    pub fn new(declared: &Declaration) -> Result<Self, String> {
        let &Declaration { ref shape, channels_last, transposed, .. } = declared;
        if !(3..=5).contains(&shape.len()) {
            return Err(format!("the weights' shape {shape:?} must have 3, 4 or 5 dimensions"));
        }
        if shape.contains(&0) {
            return Err(format!("the weights' shape {shape:?} has a size of 0"));
        }
        let (outputs, group_inputs, kernel) = split(shape, channels_last);
        let groups = declared.groups.unwrap_or(1);
        if groups == 0 || !outputs.is_multiple_of(groups) {
            return Err(format!("{groups} groups do not divide {outputs} output channels"));
        }
        addressable("the weights' shape", shape.iter().copied())?;

        let rank = kernel.len();
        let list = |name: &str, given: &Option<Vec<usize>>, least: usize| match given {
            None => Ok(vec![least; rank]),
            Some(list) if list.len() != rank => Err(format!(
                "the {name} {list:?} must have an entry for each axis of the kernel {kernel:?}"
            )),
            Some(list) if list.iter().all(|value| (least..=LIMIT).contains(value)) => {
                Ok(list.clone())
            }
            Some(list) => Err(format!("the {name} {list:?} must be from {least} to {LIMIT}")),
        };
        let stride = list("stride", &declared.stride, 1)?;
        let dilation = list("dilation", &declared.dilation, 1)?;
        let before = list("padding", &declared.padding[0], 0)?;
        let after = list("padding", &declared.padding[1], 0)?;
        let extra = list("output padding", &declared.output_padding, 0)?;
        let mut axes = [Axis::UNIT; 3];
        for (at, axis) in axes[3 - rank..].iter_mut().enumerate() {
            if (kernel[at] - 1).saturating_mul(dilation[at]) >= LIMIT {
                return Err(format!(
                    "the kernel {kernel:?} with the dilation {dilation:?} spans more than {LIMIT}"
                ));
            }
            if extra[at] > 0 && !transposed {
                return Err(format!("the output padding {extra:?} needs a transposed convolution"));
            }
            if extra[at] >= stride[at].max(dilation[at]) {
                return Err(format!(
                    "the output padding {extra:?} must be less than the stride {stride:?} or the \
                     dilation {dilation:?}"
                ));
            }
            *axis = Axis {
                taps: kernel[at],
                stride: stride[at],
                dilation: dilation[at],
                padding: [before[at], after[at]],
                output_padding: extra[at],
            };
        }
        Ok(Self { rank, axes, groups, outputs, group_inputs, channels_last, transposed })
    }

    /// The input channels of all groups.
    pub fn inputs(&self) -> usize {
        self.groups * self.group_inputs
    }

    /// The output channels of one group.
    pub fn group_outputs(&self) -> usize {
        self.outputs / self.groups
    }

    /// The positions in the kernel.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// The weights' `[n, k]`.
    pub fn matrix(&self) -> [usize; 2] {
        [self.outputs, self.group_inputs * self.taps()]
    }

    /// Where a row of weights has that of a group's input channel and a tap.
    pub fn column(&self, channel: usize, [depth, height, width]: [usize; 3]) -> usize {
        let tap = (depth * self.axes[1].taps + height) * self.axes[2].taps + width;
        if self.channels_last {
            tap * self.group_inputs + channel
        } else {
            channel * self.taps() + tap
        }
    }

    /// Whether there are several groups, of one input channel each.
    pub fn is_depthwise(&self) -> bool {
        self.group_inputs == 1 && self.groups > 1
    }
}

/// The key of a convolution kernel's measurements and lock entries.
pub fn fingerprint(signature: &Signature) -> String {
    format!("conv_{}", signature.fingerprint())
}

/// Every `[depth, height, width]` below `sizes`, the last changing fastest.
pub fn positions(sizes: [usize; 3]) -> impl DoubleEndedIterator<Item = [usize; 3]> + Clone {
    (0..sizes.iter().product()).map(move |index| position(sizes, index))
}

/// The one of [`positions`] at `index`.
pub fn position([_, height, width]: [usize; 3], index: usize) -> [usize; 3] {
    [index / width / height, index / width % height, index % width]
}

/// The first size of a shape, its channels and its spatial sizes.
fn split(shape: &[usize], channels_last: bool) -> (usize, usize, &[usize]) {
    let last = shape.len() - 1;
    if channels_last {
        (shape[0], shape[last], &shape[1..last])
    } else {
        (shape[0], shape[1], &shape[2..])
    }
}

/// Checks that a tensor of `f32` could have this shape, even if its sizes of 0 were 1.
fn addressable(name: &str, shape: impl Iterator<Item = usize> + Clone) -> Result<(), String> {
    let bytes = shape.clone().fold(size_of::<f32>(), |all, size| all.saturating_mul(size.max(1)));
    if bytes > isize::MAX as usize {
        let shape: Vec<usize> = shape.collect();
        return Err(format!("{name} {shape:?} has too many elements to address"));
    }
    Ok(())
}
