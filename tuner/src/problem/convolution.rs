//! A convolution as `--conv` and the database spell it.

use std::fmt::{self, Display};
use std::str::FromStr;

use nibblesmith_dsl::ir::conv::{Axis, Declaration, Filter, Geometry};
use serde::{Deserialize, Serialize};

use super::shape::{MAX_SIZE, Shape};
use crate::base::usage::did_you_mean;

/// Layers of ResNet-50, from its largest image to its smallest.
const USUAL: [&str; 4] = [
    "1x256x56x56,128x256x1x1,channels_last",
    "1x256x28x28,256x256x3x3,stride=2,padding=1,channels_last",
    "1x1024x14x14,256x1024x1x1,channels_last",
    "1x512x7x7,2048x512x1x1,channels_last",
];
const OPTIONS: [&str; 6] =
    ["stride", "padding", "dilation", "output_padding", "transposed", "channels_last"];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Convolution(pub Geometry);

impl Convolution {
    pub fn usual() -> [Self; 4] {
        USUAL.map(|text| text.parse().expect("they are valid"))
    }

    /// A small convolution in which tiles meet padding and remainders, with rows of whole blocks.
    pub fn ragged(block: usize) -> Self {
        let text = format!("2x{0}x7x6,19x{0}x3x3,stride=2x1,padding=1", block.max(32));
        text.parse().expect("it is valid")
    }

    /// The matmul with as many products: pixels, output channels, and the weights of one channel.
    pub fn shape(&self) -> Shape {
        Shape { n: self.0.filter.outputs, ..self.key() }
    }

    /// The shape of one group, by which a lock file has its winner.
    pub fn key(&self) -> Shape {
        let [m, n, k] = self.0.product();
        Shape { m, n, k }
    }
}

impl FromStr for Convolution {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [input, weights, ref options @ ..] = Vec::from_iter(text.split(',').map(str::trim))[..]
        else {
            return Err("write INPUT,WEIGHTS, such as 1x64x56x56,128x64x3x3,padding=1".into());
        };
        let (mut input, shape) = (numbers(input, 1)?, numbers(weights, 1)?);
        let rank = shape.len().saturating_sub(2);
        let mut declared = Declaration { shape, ..Declaration::default() };
        let each_axis = |text: &str| {
            let list = numbers(text, 0)?;
            Ok::<_, String>(Some(if let [all] = list[..] { vec![all; rank] } else { list }))
        };
        for option in options {
            let (key, value) =
                option.split_once('=').map_or((*option, None), |it| (it.0, Some(it.1)));
            match (&*key.to_lowercase().replace('-', "_"), value) {
                ("stride", Some(value)) => declared.stride = each_axis(value)?,
                ("dilation", Some(value)) => declared.dilation = each_axis(value)?,
                ("output_padding", Some(value)) => declared.output_padding = each_axis(value)?,
                ("padding", Some(value)) => {
                    let (before, after) = value.split_once('+').unwrap_or((value, value));
                    declared.padding = [each_axis(before)?, each_axis(after)?];
                }
                ("transposed", None) => declared.transposed = true,
                ("channels_last", None) => declared.channels_last = true,
                _ => {
                    return Err(format!(
                        "`{option}` is no option; they are stride=N, padding=N, dilation=N, \
                         output_padding=N, transposed and channels_last{}",
                        did_you_mean(key, OPTIONS)
                    ));
                }
            }
        }
        if let (&[_, channels, ..], &[_, group_inputs, ..]) = (&input[..], &declared.shape[..]) {
            declared.groups = Some((channels / group_inputs).max(1));
            if declared.channels_last {
                input[1..].rotate_left(1);
                declared.shape[1..].rotate_left(1);
            }
        }
        let geometry = Geometry::new(Filter::new(&declared)?, &input, declared.channels_last)?;
        let shape = Self(geometry).shape();
        if shape.sizes().into_iter().any(|size| size > MAX_SIZE) {
            return Err(format!("as a matmul it is {shape}, beyond {MAX_SIZE} a side"));
        }
        Ok(Self(geometry))
    }
}

impl Display for Convolution {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Geometry { filter, batch, input, channels_last, .. } = self.0;
        let first = 3 - filter.rank;
        let of_axes =
            |part: fn(&Axis) -> usize| Vec::from_iter(filter.axes[first..].iter().map(part));
        let input = [&[batch, filter.inputs()], &input[first..]].concat();
        let weights = [&[filter.outputs, filter.group_inputs], &of_axes(|it| it.taps)[..]].concat();
        write!(f, "{},{}", joined(&input), joined(&weights))?;
        let list = |part| {
            let all = of_axes(part);
            joined(if all.iter().all(|value| *value == all[0]) { &all[..1] } else { &all })
        };
        let (before, after) = (list(|axis| axis.padding[0]), list(|axis| axis.padding[1]));
        for (key, value, default) in [
            ("stride", list(|axis| axis.stride), "1"),
            ("padding", if before == after { before } else { format!("{before}+{after}") }, "0"),
            ("dilation", list(|axis| axis.dilation), "1"),
            ("output_padding", list(|axis| axis.output_padding), "0"),
        ] {
            if value != default {
                write!(f, ",{key}={value}")?;
            }
        }
        let flags = [(",transposed", filter.transposed), (",channels_last", channels_last)];
        flags.into_iter().filter(|flag| flag.1).try_for_each(|flag| f.write_str(flag.0))
    }
}

impl From<Convolution> for String {
    fn from(convolution: Convolution) -> Self {
        convolution.to_string()
    }
}

impl TryFrom<String> for Convolution {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

fn numbers(text: &str, least: usize) -> Result<Vec<usize>, String> {
    let number = |text: &str| {
        let number = text.parse().ok().filter(|number| (least..=MAX_SIZE).contains(number));
        number.ok_or_else(|| format!("a size is a number from {least} to {MAX_SIZE}, not `{text}`"))
    };
    text.split(['x', 'X']).map(number).collect()
}

fn joined(numbers: &[usize]) -> String {
    Vec::from_iter(numbers.iter().map(usize::to_string)).join("x")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_round_trips_and_gives_the_product() {
        for (text, shape, key) in [
            (USUAL[1], "196x256x2304", "196x256x2304"),
            ("2x8x10,6x4x3,padding=1+0,dilation=2", "14x6x12", "14x3x12"),
            ("1x4x3x3,8x4x2x2,stride=2x3,output_padding=1,transposed", "63x8x16", "63x8x16"),
        ] {
            let parsed: Convolution = text.parse().unwrap();
            let texts = [parsed.to_string(), parsed.shape().to_string(), parsed.key().to_string()];
            assert_eq!(texts, [text, shape, key]);
        }
    }
}
