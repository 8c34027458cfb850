//! The generated tiles, and the layout of the weights that they read.

use std::ops::Range;

use nibblesmith_dsl::cpu::variant::Isa;

use super::codes::Codes;
#[cfg(target_arch = "x86_64")]
use super::job::Requantize;
use super::job::{Job, Slide};
use crate::Result;
use crate::sys::memory::Buffer;
use crate::sys::plain::{Plain, bytes};
use crate::sys::vectors::Vectors;

nibblesmith_macros::conv_tiles!();

/// Rows of sums and of staged channels are multiples of this: whole vectors on every set.
pub(super) const WIDTH: usize = 16;

/// The rows of a full tile, unless it has [`Kind::Quads`].
pub(super) const HEIGHT: usize = 4;

type Routine = unsafe extern "C" fn(&Job);

/// The routines of one instruction set, which this processor has.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub(super) isa: Isa,
    pub(super) vectors: Vectors,
    routines: [Routine; 6],
}

impl Tiles {
    /// The built-in routines. They and all their callers are generic or `#[inline]`, so that only
    /// a program with a convolution compiles them.
    ///
    /// # Errors
    /// If this processor lacks `isa`.
    #[inline]
    pub fn new(isa: Isa) -> Result<Self> {
        let missing = crate::sys::detect::missing_features(isa);
        crate::sys::error::ensure!(
            missing.is_empty(),
            Unsupported,
            "this processor lacks {}",
            missing.join(", ")
        );
        macro_rules! of {
            ($module:ident) => {
                [
                    $module::integers as Routine,
                    $module::integers_in_runs,
                    $module::floats,
                    $module::depthwise,
                    $module::depthwise_codes,
                    $module::depthwise_3x3,
                ]
            };
        }
        let routines = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => of!(avx2),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => of!(avxvnni),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => of!(avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni | Isa::Avx512Vbmi => of!(avx512vnni),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon | Isa::DotProd | Isa::I8mm => of!(neon),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Isa::Simd128 | Isa::RelaxedSimd => of!(simd128),
            _ => of!(portable),
        };
        // SAFETY: the features were just detected.
        Ok(unsafe { Self::of(isa, routines) })
    }

    /// # Safety
    /// These are the routines that [`new`](Self::new) lists, as generated for `isa`, and this
    /// processor can run them.
    pub unsafe fn of(isa: Isa, routines: [Routine; 6]) -> Self {
        Self { isa, vectors: Vectors::of(isa), routines }
    }

    /// What the routine `integers` multiplies.
    pub(super) fn integer_kind(&self) -> Kind {
        if self.isa.has_byte_dot() { Kind::Quads } else { Kind::Pairs }
    }
}

/// What a step's word holds, and which activations it meets.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Two `i16`, the first in the low half, for codes less their zero point.
    Pairs,
    /// Four `i8`, for unsigned codes. Sets with a byte product have these in place of pairs.
    Quads,
    Float,
    /// A float, for the activation in its own lane.
    Depthwise,
    /// Four `i8`, for the unsigned codes in their own lane. Only sets with a byte product have these.
    DepthwiseQuads,
    /// The same for a kernel of 3 x 3. A step is one of its columns, and a zero.
    DepthwiseColumns,
}

impl Kind {
    /// The rows of a full tile.
    pub fn height(self) -> usize {
        if self == Self::Quads { 6 } else { HEIGHT }
    }

    /// The weights in a word.
    pub fn per_word(self) -> usize {
        match self {
            Self::Quads | Self::DepthwiseQuads | Self::DepthwiseColumns => 4,
            Self::Pairs => 2,
            Self::Float | Self::Depthwise => 1,
        }
    }
}

/// A matrix of words with a row for each output channel, cut into micro-panels of one vector each.
#[derive(Clone)]
pub(super) struct MicroPanels {
    data: Buffer,
    routines: [Routine; 6],
    kind: Kind,
    lanes: usize,
    channels: usize,
    steps: usize,
    /// The totals of a channel: one for each tap if the kind has bytes, and else none.
    taps: usize,
    /// The words of a channel.
    stride: usize,
}

/// Rows of activations, which start at multiples of `stride` bytes.
#[derive(Clone, Copy)]
pub(super) struct Staged<'a> {
    bytes: &'a [u8],
    stride: usize,
    rows: Rows<'a>,
}

#[derive(Clone, Copy)]
enum Rows<'a> {
    Patches(usize),
    AtOffsets(usize, &'a [usize]),
    InRuns(&'a [[usize; 3]], &'a [[usize; 3]]),
    InLines(&'a [[usize; 3]], Slide),
}

impl<'a> Staged<'a> {
    /// Whole patches that start `stride` values apart.
    pub fn new<T: Plain>(values: &'a [T], stride: usize, rows: usize) -> Self {
        Self { bytes: bytes(values), stride: stride * size_of::<T>(), rows: Rows::Patches(rows) }
    }

    /// For a depthwise kind, with [`Job::offsets`].
    pub fn at_offsets(bytes: &'a [u8], stride: usize, rows: usize, offsets: &'a [usize]) -> Self {
        Self { bytes, stride, rows: Rows::AtOffsets(rows, offsets) }
    }

    /// For [`Kind::Quads`], with [`Job::rows`] that have the same [`Job::runs`], or none.
    pub fn in_runs(
        bytes: &'a [u8],
        stride: usize,
        rows: &'a [[usize; 3]],
        runs: &'a [[usize; 3]],
    ) -> Self {
        Self { bytes, stride, rows: Rows::InRuns(rows, runs) }
    }

    /// For [`Kind::DepthwiseColumns`], with [`Job::rows`].
    pub fn in_lines(bytes: &'a [u8], stride: usize, lines: &'a [[usize; 3]], slide: Slide) -> Self {
        Self { bytes, stride, rows: Rows::InLines(lines, slide) }
    }
}

/// Where the results for some rows and some of a matrix's channels go.
pub(super) struct Target<'a> {
    /// Output pixels.
    pub rows: Range<usize>,
    /// They start at a multiple of [`WIDTH`].
    pub channels: Range<usize>,
    /// The output channel that the matrix starts with.
    pub first_channel: usize,
    /// Without scales, the sums of pairs are left as `i32`.
    pub scales: Option<Scales<'a>>,
    /// The output itself, of which no other target that is in use has these elements.
    pub codes: Option<&'a Codes<'a>>,
    /// Or else room for sums, whose rows start `stride` apart.
    pub sums: &'a mut [f32],
    pub stride: usize,
}

impl Target<'_> {
    /// Its output channels.
    pub fn columns(&self) -> Range<usize> {
        self.first_channel + self.channels.start..self.first_channel + self.channels.end
    }
}

/// What makes real values of the sums of codes.
#[derive(Clone, Copy)]
pub(super) struct Scales<'a> {
    /// The scale and the zero point of the activations, once they are unsigned.
    pub x_scale: f32,
    pub zero_point: i32,
    /// The scales of all output channels, followed by [`WIDTH`] more.
    pub channels: &'a [f32],
}

impl MicroPanels {
    /// `taps` divides the `steps`. It is 1 unless rows will be [in runs](Staged::in_runs).
    pub fn new(
        tiles: &Tiles,
        kind: Kind,
        [channels, steps, taps]: [usize; 3],
        word: impl Fn(usize, usize) -> u32,
    ) -> Result<Self> {
        let lanes = tiles.isa.lanes();
        assert!([1, tiles.integer_kind().per_word()].contains(&kind.per_word()));
        assert!(steps.is_multiple_of(taps));
        let taps = if kind.per_word() == 4 { taps } else { 0 };
        let stride = steps + taps;
        let words = channels.next_multiple_of(lanes).saturating_mul(stride);
        let mut data = Buffer::new(words.saturating_mul(size_of::<u32>()))?;
        let words = data.as_chunks_mut().0;
        for channel in 0..channels {
            let at = |index: usize| (channel / lanes * stride + index) * lanes + channel % lanes;
            for step in 0..steps {
                words[at(step)] = word(channel, step).to_ne_bytes();
            }
            for tap in 0..taps {
                let own = tap * steps / taps..(tap + 1) * steps / taps;
                let levels =
                    own.flat_map(|step| words[at(step)]).map(|level| i32::from(level as i8));
                words[at(stride - 1 - tap)] = levels.sum::<i32>().to_ne_bytes();
            }
        }
        Ok(Self { data, routines: tiles.routines, kind, lanes, channels, steps, taps, stride })
    }

    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    /// Writes the results for the rows of `x`.
    pub fn multiply(&self, x: Staged, target: &mut Target) {
        let (Self { kind, lanes, .. }, channels) = (self, target.channels.clone());
        let (width, has_bytes) = (channels.len().next_multiple_of(*lanes), kind.per_word() == 4);
        assert!(channels.start.is_multiple_of(WIDTH) && channels.end <= self.channels);
        assert!(if has_bytes { target.scales.is_some() } else { target.codes.is_none() });
        let (all_taps, first_channel) =
            ([[0, 0, self.taps]], target.first_channel + channels.start);
        let scales = target.scales.map(|it| &it.channels[first_channel..][..width]);
        let mut job = Job {
            x: x.bytes.as_ptr(),
            x_stride: x.stride,
            height: 0,
            rows: std::ptr::null(),
            runs: all_taps.as_ptr(),
            run_count: 1,
            steps: self.steps,
            offsets: std::ptr::null(),
            slide: Slide::default(),
            weights: self.data[channels.start * self.stride * size_of::<u32>()..].as_ptr().cast(),
            w_stride: self.stride,
            channels: channels.len(),
            scales: scales.map_or(std::ptr::null(), <[f32]>::as_ptr),
            x_scale: target.scales.map_or(1.0, |it| it.x_scale),
            zero_point: target.scales.map_or(0, |it| it.zero_point),
            y: std::ptr::null_mut(),
            y_stride: 0,
            requantize: std::ptr::null(),
            first_channel,
        };
        let (routine, read, last_y) = self.set_rows(&mut job, x.rows);
        assert!(read <= x.bytes.len() && last_y < target.rows.len());
        if let Some(codes) = target.codes {
            assert!(channels.len().is_multiple_of(4));
            assert!(first_channel + channels.len() <= codes.channels);
            let first = target.rows.start * codes.channels + first_channel;
            job.y = codes.y.pointer(first..first + last_y * codes.channels + channels.len());
            (job.y_stride, job.requantize) = (codes.channels, &codes.requantize);
        } else {
            let sums = &mut target.sums[..last_y * target.stride + width];
            assert!(sums.as_ptr().addr().is_multiple_of(4 * WIDTH));
            assert!(target.stride.is_multiple_of(*lanes));
            (job.y, job.y_stride) = (sums.as_mut_ptr().cast(), target.stride * size_of::<f32>());
        }
        // SAFETY: every length was just checked, and a `Tiles` proves the instruction set.
        unsafe { routine(&job) };
    }

    /// Returns the routine for these rows, how many bytes of `x` it reaches, and its last row of `y`.
    fn set_rows(&self, job: &mut Job, rows: Rows) -> (Routine, usize, usize) {
        let [integers, integers_in_runs, floats, depthwise, depthwise_codes, depthwise_3x3] =
            self.routines;
        let (stride, codes) = (job.x_stride, job.channels.next_multiple_of(4));
        match (rows, self.kind) {
            (Rows::Patches(rows), Kind::Pairs | Kind::Quads | Kind::Float) => {
                job.height = rows;
                if self.steps == 0 && self.kind == Kind::Quads {
                    return (integers, job.without_taps(), rows - 1);
                }
                let routine = if self.kind == Kind::Float { floats } else { integers };
                (routine, (rows - 1) * stride + self.steps * size_of::<u32>(), rows - 1)
            }
            (Rows::AtOffsets(rows, offsets), Kind::Depthwise | Kind::DepthwiseQuads) => {
                let offsets = &offsets[..self.steps * self.kind.per_word()];
                (job.height, job.offsets) = (rows, offsets.as_ptr());
                let (routine, pixel) = if self.kind == Kind::DepthwiseQuads {
                    (depthwise_codes, codes)
                } else {
                    let starts = offsets.iter().fold(job.x.addr() | stride, |all, it| all | it);
                    assert!(starts.is_multiple_of(size_of::<f32>()));
                    (depthwise, job.channels.next_multiple_of(self.lanes) * size_of::<f32>())
                };
                let reach = offsets.iter().max().map_or(0, |offset| offset + pixel);
                (routine, (rows - 1) * stride + reach, rows - 1)
            }
            (Rows::InRuns(rows, runs), Kind::Quads) => {
                let [x, y] = rows.iter().fold([0; 2], |[x, y], row| [x.max(row[0]), y.max(row[1])]);
                (job.height, job.rows, job.steps) =
                    (rows.len(), rows.as_ptr(), self.steps / self.taps);
                assert!(job.steps > 0);
                assert!(runs.iter().all(|&[_, first, len]| len > 0 && first + len <= self.taps));
                let end =
                    |[offset, _, len]: &[usize; 3]| offset + len * job.steps * size_of::<u32>();
                let Some(reach) = runs.iter().map(end).max() else {
                    return (integers_in_runs, job.without_taps(), y);
                };
                (job.runs, job.run_count) = (runs.as_ptr(), runs.len());
                (integers_in_runs, x * stride + reach, y)
            }
            (Rows::InLines(lines, slide), Kind::DepthwiseColumns) => {
                assert!(self.steps == 3 && matches!(slide.stride, 1 | 2));
                (job.height, job.rows, job.slide) = (lines.len(), lines.as_ptr(), slide);
                let starts = lines.as_flattened().iter().filter(|start| **start != usize::MAX);
                let last = starts.max().zip(slide.inputs.checked_sub(1));
                let read = last.map_or(0, |(start, pixel)| start + pixel * stride + codes);
                (depthwise_3x3, read, lines.len() * slide.outputs - 1)
            }
            _ => unreachable!("each method stages the rows that its weights take"),
        }
    }
}

impl Job {
    /// Makes each row of bytes one word of zeros, since their loops take at least one step. Returns
    /// how much of `x` is then read.
    fn without_taps(&mut self) -> usize {
        (self.x, self.x_stride, self.zero_point) = (const { &[0; 4] }.as_ptr(), 0, 0);
        (self.runs, self.run_count, self.steps) = (const { &[0, 0, 1] }, 1, 1);
        0
    }
}

/// The word of [`Kind::Pairs`] for `step`, of a row of `len` values.
pub(super) fn pair(step: usize, len: usize, value: impl Fn(usize) -> i16) -> u32 {
    let [first, second] =
        [2 * step, 2 * step + 1].map(|at| if at < len { value(at).to_ne_bytes() } else { [0; 2] });
    u32::from_ne_bytes([first[0], first[1], second[0], second[1]])
}

/// The word of [`Kind::Quads`] for `step`, of a row of `len` values.
pub(super) fn quad(step: usize, len: usize, value: impl Fn(usize) -> i8) -> u32 {
    let byte = |index| if 4 * step + index < len { value(4 * step + index) as u8 } else { 0 };
    u32::from_ne_bytes(std::array::from_fn(byte))
}
