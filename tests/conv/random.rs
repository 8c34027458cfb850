//! Random geometry and values.

use fastrand::Rng;
use nibblesmith::conv::{Conv, Nchw, Nhwc, Shape};
use nibblesmith_dsl::ir::conv::{Declaration, Filter, Geometry};

/// What a geometry is drawn to reach.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Shallow,
    Deep,
    Pointwise,
    Depthwise,
    ThreeByThree,
    Transposed,
    /// Input and output channels that are whole words of codes.
    Words,
    /// Depthwise, 3 x 3, with a stride of 1 or 2 along the width.
    Sliding,
}

impl Family {
    /// Those that can have rows of whole blocks, and reach each method.
    pub const ALL: [Self; 6] = [
        Self::Shallow,
        Self::Deep,
        Self::Pointwise,
        Self::Depthwise,
        Self::ThreeByThree,
        Self::Transposed,
    ];
}

#[derive(Debug)]
pub struct Drawn {
    pub conv: Conv,
    pub shape: Shape<Vec<usize>>,
    pub geometry: Geometry,
}

/// Tests are not optimized, so the products are few. `k` is a multiple of `block`.
pub fn draw(family: Family, block: usize, rng: &mut Rng) -> Drawn {
    let fits = |drawn: &Drawn| {
        let [_, _, k] = drawn.geometry.product();
        k.is_multiple_of(block)
            && drawn.geometry.output_len() * (k + 8) < 400_000
            && (family != Family::Deep || k > 256)
    };
    std::iter::repeat_with(|| attempt(family, rng)).flatten().find(fits).unwrap()
}

fn attempt(family: Family, rng: &mut Rng) -> Option<Drawn> {
    let rank =
        rng.usize(if matches!(family, Family::ThreeByThree | Family::Sliding) { 2 } else { 1 }..=3);
    let mut list = |choices: &[usize]| -> Vec<usize> {
        (0..rank).map(|_| *rng.choice(choices).unwrap()).collect()
    };
    let (mut kernel, mut stride) = (list(&[1, 2, 3, 3, 4, 8]), list(&[1, 1, 2, 2, 3, 5]));
    let (mut dilation, mut extra) = (list(&[1, 1, 1, 2, 3, 7]), list(&[0, 0, 1, 2]));
    let (mut before, mut after) = (list(&[0, 1, 1, 2, 5]), list(&[0, 1, 1, 2, 5]));
    let sizes = list(&[1, 2, 3, 4, 5, 7, 9, 14, 23, 70][..if rank == 1 { 10 } else { 9 }]);
    let mut pick = |choices: &[usize]| *rng.choice(choices).unwrap();
    let transposed =
        family == Family::Transposed || family == Family::Depthwise && pick(&[0, 1, 2]) == 0;
    let [groups, inputs, outputs] = match family {
        Family::Shallow | Family::Transposed => {
            [pick(&[1, 1, 2, 3]), pick(&[1, 2, 3, 5, 8, 16, 17]), pick(&[1, 3, 8, 17, 24, 33, 200])]
        }
        Family::Deep => [pick(&[1, 1, 2]), pick(&[16, 29, 64, 130]), pick(&[1, 7, 16, 35])],
        Family::Pointwise => [pick(&[1, 1, 2]), pick(&[16, 24, 270, 288]), pick(&[5, 24, 140])],
        Family::Depthwise => [pick(&[2, 5, 16, 32, 37, 200]), 1, pick(&[1, 1, 1, 2, 3])],
        Family::ThreeByThree => [1, pick(&[16, 17, 32, 35]), pick(&[16, 21, 70])],
        Family::Words => [pick(&[1, 1, 2]), pick(&[3, 16, 20]), pick(&[4, 24, 48, 68, 112])],
        Family::Sliding => [pick(&[4, 7, 32, 68, 116]), 1, pick(&[1, 1, 1, 1, 2])],
    };
    if family == Family::Pointwise {
        kernel.fill(1);
        if rng.bool() {
            (stride, before, after) = (vec![1; rank], vec![0; rank], vec![0; rank]);
        }
    } else if family == Family::ThreeByThree {
        kernel = [1, 3, 3][3 - rank..].into();
        stride[rank - 2..].fill(1);
        dilation.fill(1);
    } else if family == Family::Sliding {
        kernel = [1, 3, 3][3 - rank..].into();
        (stride[rank - 1], dilation[rank - 1]) = (rng.usize(1..=2), 1);
    }
    if !transposed {
        extra.fill(0);
    }
    let ordered = |first: usize, channels: usize, sizes: &[usize], last: bool| match last {
        true => [&[first], sizes, &[channels]].concat(),
        false => [&[first, channels], sizes].concat(),
    };
    let (weights_last, last) = (rng.bool(), rng.bool());
    let weights = ordered(groups * outputs, inputs, &kernel, weights_last);
    let input = ordered(rng.usize(1..=3), groups * inputs, &sizes, last);

    let conv = if weights_last { Conv::channels_last(&weights) } else { Conv::new(&weights) };
    let conv =
        conv.groups(groups).stride(&stride).dilation(&dilation).uneven_padding(&before, &after);
    let conv = if transposed { conv.transposed().output_padding(&extra) } else { conv };
    let declaration = Declaration {
        shape: weights,
        channels_last: weights_last,
        transposed,
        groups: Some(groups),
        stride: Some(stride),
        dilation: Some(dilation),
        padding: [Some(before), Some(after)],
        output_padding: Some(extra),
    };
    let geometry = Geometry::new(Filter::new(&declaration).ok()?, &input, last).ok()?;
    Some(Drawn { conv, shape: if last { Nhwc(input) } else { Nchw(input) }, geometry })
}

/// Random bytes, or only the ends of their range.
pub fn bytes(len: usize, rng: &mut Rng) -> Vec<u8> {
    let ends = [None, None, Some([0, 255]), Some([127, 128])][rng.usize(..4)];
    (0..len).map(|_| ends.map_or(rng.u8(..), |ends| ends[rng.usize(..2)])).collect()
}

pub fn floats(len: usize, rng: &mut Rng) -> Vec<f32> {
    (0..len).map(|_| 4.0 * rng.f32() - 2.0).collect()
}

#[track_caller]
pub fn assert_same(got: &[f32], expected: &[f32], what: impl std::fmt::Debug) {
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!(got.to_bits() == expected.to_bits(), "y[{at}] is {got}, not {expected}: {what:?}");
    }
}
