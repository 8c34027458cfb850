//! Copies the inputs under a kernel side by side, converting them and filling in the padding.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use nibblesmith_dsl::cpu::panel::LINE;
use nibblesmith_dsl::ir::conv::{Filter, Geometry, Strides, Walk, position};

use super::tiles::{Tiles, WIDTH};
use crate::Element;
use crate::values::affine::internal::Codec;
use crate::values::element::Values;

/// The input of a call.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub values: Values<'a>,
    /// Only codes need a codec.
    pub codec: Codec,
    pub strides: Strides,
    sizes: [usize; 3],
    gathers: Gathers,
}

/// [`Input::gather`] for one type of input.
type Gather<T> = fn(&Input, &Tiles, &Patch, Line, &mut [T], usize);

/// These loops take long to compile, so a program gets only those for the inputs that it passes.
#[derive(Clone, Copy)]
pub(super) struct Gathers {
    bytes: Gather<u8>,
    halves: Gather<i16>,
    floats: Gather<f32>,
}

/// Which inputs a patch has, and where they go in it.
#[derive(Clone, Copy)]
pub(super) struct Patch {
    pub taps: [usize; 3],
    pub dilation: [usize; 3],
    pub first_channel: usize,
    pub channels: usize,
    /// Channel `c` is the input's channel `c / repeat`.
    pub repeat: usize,
    /// The distance between taps, which are counted row-major, and between channels.
    pub tap_stride: usize,
    pub channel_stride: usize,
}

impl Patch {
    /// All of a group's inputs for one output: `[tap, channel]`, or else `[channel, tap]`.
    pub fn of(filter: &Filter, walks: &[Walk; 3], group: usize, channels_last: bool) -> Self {
        let (taps, channels) = (walks.map(|walk| walk.taps), filter.group_inputs);
        let (tap_stride, channel_stride) =
            if channels_last { (channels, 1) } else { (1, taps.iter().product()) };
        let (dilation, first_channel) = (walks.map(|walk| walk.dilation), group * channels);
        Self { taps, dilation, first_channel, channels, repeat: 1, tap_stride, channel_stride }
    }
}

/// Patches side by side along the width.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub image: usize,
    /// The input under the first one's first tap, which may be outside.
    pub origin: [i64; 3],
    pub count: usize,
    /// Inputs from one to the next.
    pub stride: usize,
}

/// Neighbouring outputs of one phase, along the width.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub image: usize,
    /// Counted in the phase's outputs.
    pub position: [usize; 3],
    pub count: usize,
}

impl Segment {
    /// The segment that starts at a phase's output `index`, counted over all images, and has at most
    /// `most` outputs.
    pub fn at(walks: &[Walk; 3], index: usize, most: usize) -> Self {
        let sizes = walks.map(|walk| walk.outputs);
        let pixels: usize = sizes.iter().product();
        let position = position(sizes, index % pixels);
        Self { image: index / pixels, position, count: most.min(sizes[2] - position[2]) }
    }

    /// The segments that `outputs` consist of, each after the number of outputs before it.
    pub fn all(walks: &[Walk; 3], outputs: Range<usize>) -> impl Iterator<Item = (usize, Self)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let (before, left) = (done, outputs.len() - done);
            let segment = (left > 0).then(|| Self::at(walks, outputs.start + done, left))?;
            done += segment.count;
            Some((before, segment))
        })
    }

    /// The patches of the segment's outputs.
    pub fn line(&self, walks: &[Walk; 3]) -> Line {
        let origin = [0, 1, 2]
            .map(|at| walks[at].origin + self.position[at] as i64 * walks[at].stride as i64);
        Line { image: self.image, origin, count: self.count, stride: walks[2].stride }
    }
}

/// What patches are made of.
pub(super) trait Lane: Copy {
    fn pick(gathers: &Gathers) -> Gather<Self>;

    fn gather<X: Element>(
        input: &Input,
        patch: &Patch,
        line: Line,
        out: &mut [Self],
        stride: usize,
    );
}

impl<'a> Input<'a> {
    pub fn new<X: Element>(geometry: &Geometry, values: &'a [X], codec: Codec) -> Self {
        let gathers = Gathers {
            bytes: gather_with_vectors::<X, u8>,
            halves: gather_with_vectors::<X, i16>,
            floats: gather_with_vectors::<X, f32>,
        };
        let (values, strides) = (X::values(values), geometry.input_strides());
        Self { values, codec, strides, sizes: geometry.input, gathers }
    }

    /// Writes the patches of `line` to `out`, `stride` apart. Up to [`WIDTH`] values after each
    /// are overwritten too, unless its channels are multiples of that.
    pub fn gather<T: Lane>(
        &self,
        tiles: &Tiles,
        patch: &Patch,
        line: Line,
        out: &mut [T],
        stride: usize,
    ) {
        T::pick(&self.gathers)(self, tiles, patch, line, out, stride);
    }

    #[inline(always)]
    fn copy<A: Copy, B: Copy>(
        &self,
        copier: Copier<A, B, impl Fn(&[A], &mut [B])>,
        patch: &Patch,
        line: Line,
        out: &mut [B],
        stride: usize,
    ) {
        let &Patch { taps, dilation, channels, tap_stride, .. } = patch;
        let Strides { pixel, channel, .. } = self.strides;
        let has_runs = channel == 1 && patch.channel_stride == 1 && patch.repeat == 1;
        // Where a row of taps lies in the input as it does in the patch, it is copied at once.
        let joined = has_runs && dilation[2] == 1 && pixel == channels && tap_stride == channels;
        let (width, step) = (self.sizes[2] as i64, line.stride.wrapping_mul(pixel));
        let mut at = 0;
        for depth in 0..taps[0] {
            for height in 0..taps[1] {
                let start = self.start(patch, &line, [depth, height]);
                let place = |column: i64| start.unwrap_or(0) + column as usize * pixel;
                let inside = |first, taps| match start {
                    Some(_) => within(first, line.stride, line.count, width - taps as i64 + 1),
                    None => 0..0,
                };
                let column = |first, index: usize| first + index as i64 * line.stride as i64;
                if joined {
                    let (first, len) = (line.origin[2], taps[2] * channels);
                    let whole = inside(first, taps[2]);
                    if !whole.is_empty() {
                        let (from, to) = (column(first, whole.start), at + whole.start * stride);
                        let from = place(from) + patch.first_channel;
                        copier.runs([from, step], &mut out[to..], stride, whole.len(), len);
                    }
                    for index in (0..whole.start).chain(whole.end..line.count) {
                        let (first, out) = (column(first, index), &mut out[at + index * stride..]);
                        let present = start.map_or(0..0, |_| within(first, 1, taps[2], width));
                        let (before, end) = (present.start * channels, present.end * channels);
                        out[..before].fill(copier.padding);
                        if !present.is_empty() {
                            let from = place(first + present.start as i64) + patch.first_channel;
                            copier.runs([from, 0], &mut out[before..], 0, 1, end - before);
                        }
                        out[end..len].fill(copier.padding);
                    }
                    at += len;
                    continue;
                }
                for tap in 0..taps[2] {
                    let first = line.origin[2] + (tap * dilation[2]) as i64;
                    let present = inside(first, 1);
                    if has_runs && !present.is_empty() {
                        let from = place(column(first, present.start)) + patch.first_channel;
                        let out = &mut out[at + present.start * stride..];
                        copier.runs([from, step], out, stride, present.len(), channels);
                    } else {
                        for index in present.clone() {
                            let from = &copier.values[place(column(first, index))..];
                            copier.scatter(from, channel, patch, &mut out[at + index * stride..]);
                        }
                    }
                    for index in (0..present.start).chain(present.end..line.count) {
                        let out = &mut out[at + index * stride..];
                        if patch.channel_stride == 1 {
                            out[..channels].fill(copier.padding);
                        } else {
                            let places = out.iter_mut().step_by(patch.channel_stride);
                            places.take(channels).for_each(|place| *place = copier.padding);
                        }
                    }
                    at += tap_stride;
                }
            }
        }
    }

    /// Where the input's line under a row of taps starts, unless it is padding.
    #[inline(always)]
    fn start(&self, patch: &Patch, line: &Line, tap: [usize; 2]) -> Option<usize> {
        let inside = |axis: usize| {
            let at = line.origin[axis] + (tap[axis] * patch.dilation[axis]) as i64;
            (0..self.sizes[axis] as i64).contains(&at).then_some(at as usize)
        };
        let pixel = (inside(0)? * self.sizes[1] + inside(1)?) * self.sizes[2];
        Some(self.strides.at(line.image, pixel, 0))
    }
}

fn gather_with_vectors<X: Element, T: Lane>(
    input: &Input,
    tiles: &Tiles,
    patch: &Patch,
    line: Line,
    out: &mut [T],
    stride: usize,
) {
    tiles.vectors.run(
        #[inline(always)]
        || T::gather::<X>(input, patch, line, out, stride),
    );
}

/// The `i` below `count` for which `first + i * stride` is in `0..end`.
#[inline(always)]
pub(super) fn within(first: i64, stride: usize, count: usize, end: i64) -> Range<usize> {
    let (stride, count) = (stride as u64, count as u64);
    // The first `i` that is not below `limit`. Most lines need no division.
    let reaching = |limit: i64| match limit - first {
        ..=0 => 0,
        gap if gap as u64 > (count - 1) * stride => count,
        gap if stride == 1 => gap as u64,
        gap => (gap as u64).div_ceil(stride),
    };
    let start = reaching(0);
    start as usize..reaching(end).max(start) as usize
}

struct Copier<'a, A, B, F> {
    values: &'a [A],
    padding: B,
    /// Converts between slices of equal length.
    convert: F,
}

impl<A: Copy, B: Copy, F: Fn(&[A], &mut [B])> Copier<'_, A, B, F> {
    /// Copies `count` runs of `len` values, in whole vectors wherever the input has them.
    #[inline(always)]
    fn runs(
        &self,
        [first, step]: [usize; 2],
        out: &mut [B],
        stride: usize,
        count: usize,
        len: usize,
    ) {
        let adjoin = step == len && stride == len;
        let (count, len) = if adjoin { (1, count * len) } else { (count, len) };
        if size_of::<B>() == 1 && len >= LINE {
            for index in 0..count {
                let (from, to) = (
                    &self.values[first + index * step..][..len],
                    &mut out[index * stride..][..len],
                );
                for (from, to) in from.chunks_exact(LINE).zip(to.chunks_exact_mut(LINE)) {
                    self.vector::<LINE>(from, to);
                }
                if !len.is_multiple_of(LINE) {
                    self.vector::<LINE>(&from[len - LINE..], &mut to[len - LINE..]);
                }
            }
            return;
        }
        let wide = len.next_multiple_of(WIDTH);
        let mut roomy = count;
        while roomy > 0 && first + (roomy - 1) * step + wide > self.values.len() {
            roomy -= 1;
            (self.convert)(
                &self.values[first + roomy * step..][..len],
                &mut out[roomy * stride..][..len],
            );
        }
        if wide == WIDTH {
            self.short_runs::<WIDTH>([first, step], out, stride, roomy);
        } else if wide == 2 * WIDTH {
            self.short_runs::<{ 2 * WIDTH }>([first, step], out, stride, roomy);
        } else {
            for index in 0..roomy {
                let from = self.values[first + index * step..][..wide].chunks_exact(WIDTH);
                for (from, to) in from.zip(out[index * stride..][..wide].chunks_exact_mut(WIDTH)) {
                    self.vector::<WIDTH>(from, to);
                }
            }
        }
    }

    /// Copies `count` runs of `N` values. A first layer spends much of its time here.
    #[inline(always)]
    fn short_runs<const N: usize>(
        &self,
        [first, step]: [usize; 2],
        out: &mut [B],
        stride: usize,
        count: usize,
    ) {
        let Some(last) = count.checked_sub(1) else { return };
        let (from, to) = (&self.values[first..][..last * step + N], &mut out[..last * stride + N]);
        for index in 0..count {
            let (start, at) = (index * step, index * stride);
            // SAFETY: the slices end with the last run.
            let (from, to) =
                unsafe { (from.get_unchecked(start..start + N), to.get_unchecked_mut(at..at + N)) };
            self.vector::<N>(from, to);
        }
    }

    #[inline(always)]
    fn vector<const N: usize>(&self, from: &[A], to: &mut [B]) {
        // The copy shows the compiler that the two do not overlap.
        let from: [A; N] = from.try_into().expect("a whole vector");
        (self.convert)(&from, &mut to[..N]);
        end_of_vector();
    }

    /// Copies the channels of one pixel, which lie `step` apart, one by one.
    #[inline(always)]
    fn scatter(&self, from: &[A], step: usize, patch: &Patch, out: &mut [B]) {
        let Patch { first_channel, channels, repeat, channel_stride, .. } = *patch;
        let (mut at, mut left) = (first_channel / repeat * step, repeat - first_channel % repeat);
        for index in 0..channels {
            (self.convert)(&from[at..][..1], &mut out[index * channel_stride..][..1]);
            (at, left) = if left == 1 { (at + step, repeat) } else { (at, left - 1) };
        }
    }
}

/// Ends an iteration of a loop that handles one vector. LLVM would else vectorize across iterations,
/// loading value by value.
#[inline(always)]
pub(super) fn end_of_vector() {
    std::hint::black_box(());
}

#[inline(always)]
fn each<A: Copy, B>(convert: impl Fn(A) -> B) -> impl Fn(&[A], &mut [B]) {
    #[inline(always)]
    move |from, to| to.iter_mut().zip(from).for_each(|(to, from)| *to = convert(*from))
}

/// Implements [`Lane`] from its field of [`Gathers`], the padding, and the conversion of each
/// type of input that it takes.
macro_rules! lane {
    ($lane:ty, $field:ident, |$codec:ident| $padding:expr, $($variant:ident => $convert:expr),*) => {
        impl Lane for $lane {
            fn pick(gathers: &Gathers) -> Gather<Self> {
                gathers.$field
            }

            #[inline(always)]
            fn gather<X: Element>(input: &Input, patch: &Patch, line: Line, out: &mut [Self], stride: usize) {
                let $codec = input.codec;
                $(if const { matches!(X::EMPTY, Values::$variant(_)) } && let Values::$variant(values) = input.values {
                    let copier = Copier { values, padding: $padding, convert: $convert };
                    return input.copy(copier, patch, line, out, stride);
                })*
                unreachable!("a call checks that its activations suit the kernel");
            }
        }
    };
}

// Codes, made unsigned.
lane!(u8, bytes, |codec| codec.unsigned().zero_byte(), U8 => each(|x| x), I8 => each(|x| x as u8 ^ 0x80));
// Codes less their zero point.
lane!(i16, halves, |codec| 0, U8 => each(move |x: u8| i16::from(x) - codec.zero_point as i16), I8 => each(move |x: i8| i16::from(x) - codec.zero_point as i16));
// Codes less their zero point, or floats.
lane!(f32, floats, |codec| 0.0,
    U8 => each(move |x: u8| f32::from(x) - codec.zero_point as f32),
    I8 => each(move |x: i8| f32::from(x) - codec.zero_point as f32),
    F32 => each(|x| x),
    F16 => <[f16]>::convert_to_f32_slice,
    Bf16 => each(|x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16))
);
