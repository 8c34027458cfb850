//! The generated tiles, and the layout of the weights that they read.

use std::ops::Range;

use nibblesmith_dsl::cpu::variant::Isa;

use crate::Result;
use crate::sys::memory::Buffer;
use crate::sys::plain::{Plain, bytes};
use crate::sys::vectors::Vectors;

nibblesmith_macros::conv_tiles!();

/// Rows of sums and of staged channels are multiples of this: whole vectors on every set.
pub(super) const WIDTH: usize = 16;

/// The rows of a full tile, unless it has [`Kind::Quads`].
pub(super) const HEIGHT: usize = 4;

/// One call of a tile routine. Distances count words of 32 bits.
#[repr(C)]
pub struct Job {
    /// Each row has `steps` words; for `depthwise`, it has `vectors` vectors at each offset.
    /// The rows of `integers` need not be aligned.
    x: *const u32,
    x_stride: usize,
    rows: usize,
    /// For `depthwise`, one for each step.
    offsets: *const usize,
    /// `steps` vectors for each of `vectors`; for bytes, after one with their totals.
    weights: *const u32,
    steps: usize,
    vectors: usize,
    /// Null, or one for each lane. A sum is then multiplied by `x_scale` and by its own, as `f32`.
    scales: *const f32,
    x_scale: f32,
    /// The zero point of activations that are bytes.
    zero_point: i32,
    /// Each row has room for `vectors` vectors, and is aligned for them.
    y: *mut u32,
    y_stride: usize,
}

type Routine = unsafe extern "C" fn(&Job);

/// The routines of one instruction set, which this processor has.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub(super) isa: Isa,
    pub(super) vectors: Vectors,
    integers: Routine,
    floats: Routine,
    depthwise: Routine,
    depthwise_codes: Routine,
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
                    $module::floats,
                    $module::depthwise,
                    $module::depthwise_codes,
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
    /// These are the routines of those names as generated for `isa`, and this processor can run them.
    pub unsafe fn of(
        isa: Isa,
        [integers, floats, depthwise, depthwise_codes]: [Routine; 4],
    ) -> Self {
        Self { isa, vectors: Vectors::of(isa), integers, floats, depthwise, depthwise_codes }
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
}

impl Kind {
    /// The rows of a full tile.
    pub fn height(self) -> usize {
        if self == Self::Quads { 6 } else { HEIGHT }
    }

    /// The weights in a word.
    pub fn per_word(self) -> usize {
        match self {
            Self::Quads | Self::DepthwiseQuads => 4,
            Self::Pairs => 2,
            Self::Float | Self::Depthwise => 1,
        }
    }

    /// The words of a channel that has `steps`. Quads come after their total.
    fn words(self, steps: usize) -> usize {
        steps + usize::from(self.per_word() == 4)
    }
}

/// A matrix of words with a row for each output channel, cut into micro-panels of one vector each.
#[derive(Clone)]
pub(super) struct MicroPanels {
    data: Buffer,
    routine: Routine,
    kind: Kind,
    lanes: usize,
    steps: usize,
    channels: usize,
}

/// Rows of activations that start `stride` words apart.
#[derive(Clone, Copy)]
pub(super) struct Staged<'a> {
    pub words: &'a [[u8; 4]],
    pub stride: usize,
    pub rows: usize,
    /// For the depthwise kinds, where in a row each step's channels start.
    pub offsets: &'a [usize],
}

impl<'a> Staged<'a> {
    /// Unless `values` are bytes, they start on a word.
    pub fn new<T: Plain>(values: &'a [T], stride: usize, rows: usize) -> Self {
        Self { words: bytes(values).as_chunks().0, stride, rows, offsets: &[] }
    }
}

/// What makes real values of the sums of codes.
#[derive(Clone, Copy)]
pub(super) struct Scales<'a> {
    /// The scale and the zero point of the activations, once they are unsigned.
    pub x_scale: f32,
    pub zero_point: i32,
    /// The scales of a product's channels, followed by [`WIDTH`] more.
    pub channels: &'a [f32],
}

impl MicroPanels {
    pub fn new(
        tiles: &Tiles,
        kind: Kind,
        [channels, steps]: [usize; 2],
        word: impl Fn(usize, usize) -> u32,
    ) -> Result<Self> {
        let lanes = tiles.isa.lanes();
        assert!([1, tiles.integer_kind().per_word()].contains(&kind.per_word()));
        let words = channels.next_multiple_of(lanes).saturating_mul(kind.words(steps));
        let mut data = Buffer::new(words.saturating_mul(size_of::<u32>()))?;
        let words = data.as_chunks_mut().0;
        for channel in 0..channels {
            let first = channel / lanes * lanes * kind.words(steps) + channel % lanes;
            let mut total = 0;
            for step in 0..steps {
                let word = word(channel, step).to_ne_bytes();
                words[first + kind.words(step) * lanes] = word;
                if kind.per_word() == 4 {
                    total += word.iter().map(|level| i32::from(*level as i8)).sum::<i32>();
                    words[first] = total.to_ne_bytes();
                }
            }
        }
        let routine = match kind {
            Kind::Pairs | Kind::Quads => tiles.integers,
            Kind::Float => tiles.floats,
            Kind::Depthwise => tiles.depthwise,
            Kind::DepthwiseQuads => tiles.depthwise_codes,
        };
        Ok(Self { data, routine, kind, lanes, steps, channels })
    }

    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    /// Writes the sums of `x` for `channels`, which start at a multiple of [`WIDTH`], to rows of
    /// `y` that start `y_stride` apart. Without scales, the sums of pairs are left as `i32`.
    pub fn multiply(
        &self,
        x: Staged,
        channels: Range<usize>,
        scales: Option<Scales>,
        y: &mut [f32],
        y_stride: usize,
    ) {
        let Self { lanes, steps, .. } = *self;
        let (width, last) = (channels.len().next_multiple_of(lanes), x.rows - 1);
        let reach = match self.kind {
            Kind::Depthwise | Kind::DepthwiseQuads => {
                x.offsets[..steps].iter().max().map_or(0, |offset| offset + width)
            }
            _ => steps,
        };
        assert!(channels.start.is_multiple_of(WIDTH) && channels.end <= self.channels);
        assert!(y.as_ptr().addr().is_multiple_of(4 * WIDTH) && y_stride.is_multiple_of(lanes));
        let takes_any_address = matches!(self.kind, Kind::Pairs | Kind::Quads);
        assert!(takes_any_address || x.words.as_ptr().cast::<u32>().is_aligned());
        let first = channels.start * self.kind.words(steps) * size_of::<u32>();
        let job = Job {
            x: x.words[..last * x.stride + reach].as_ptr().cast(),
            x_stride: x.stride,
            rows: x.rows,
            offsets: x.offsets.as_ptr(),
            weights: self.data[first..].as_ptr().cast(),
            steps,
            vectors: width / lanes,
            scales: scales
                .map_or(std::ptr::null(), |it| it.channels[channels.start..][..width].as_ptr()),
            x_scale: scales.map_or(1.0, |it| it.x_scale),
            zero_point: scales.map_or(0, |it| it.zero_point),
            y: y[..last * y_stride + width].as_mut_ptr().cast(),
            y_stride,
        };
        // SAFETY: every length was just checked, and a `Tiles` proves the instruction set.
        unsafe { (self.routine)(&job) };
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
