//! What the generated tiles are told.

/// One call of a tile routine. Distances in `x` and `y` count bytes.
#[repr(C)]
pub struct Job {
    /// Only the rows of `depthwise` need be aligned.
    pub(super) x: *const u8,
    pub(super) x_stride: usize,
    pub(super) height: usize,
    /// Rows lie a stride apart, except in two routines. For each row, `integers_in_runs` has here the
    /// strides to it in `x` and in `y`. `depthwise_3x3` has where its three lines of input start, or
    /// `usize::MAX` for padding.
    pub(super) rows: *const [usize; 3],
    /// Taps that adjoin in a row: where they start in it, the first one's index, and their number.
    /// There is at least one. All routines but `integers_in_runs` take their taps as one.
    pub(super) runs: *const [usize; 3],
    pub(super) run_count: usize,
    /// The steps of a row; for `integers_in_runs`, of a tap. Patches of bytes have at least one.
    pub(super) steps: usize,
    /// Where in a row each tap's channels start: one tap to a step for `depthwise`, and four for
    /// `depthwise_codes`.
    pub(super) offsets: *const usize,
    pub(super) slide: Slide,
    /// `w_stride` vectors for each vector of channels: one for each step, and then, for bytes, each
    /// tap's total, from the last tap to the first.
    pub(super) weights: *const u32,
    pub(super) w_stride: usize,
    pub(super) channels: usize,
    /// One for each lane. A sum is multiplied by `x_scale` and by its own, as `f32`. It may be null
    /// unless the activations are bytes, and sums are then stored as they are.
    pub(super) scales: *const f32,
    pub(super) x_scale: f32,
    /// The zero point of activations that are bytes.
    pub(super) zero_point: i32,
    /// Each row has room for the channels in whole vectors, and is aligned for them.
    pub(super) y: *mut u8,
    pub(super) y_stride: usize,
    /// Null, or else the activations are bytes, and a row of `y` is just a code for each channel.
    /// The channels are then a multiple of 4, and their bias starts at `first_channel`.
    pub(super) requantize: *const Requantize,
    pub(super) first_channel: usize,
}

/// How `depthwise_3x3` moves along a line, whose pixels lie `x_stride` apart.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Slide {
    /// The pixel under the first output's first tap. Those outside `0..inputs` are padding.
    pub(super) origin: i64,
    pub(super) inputs: usize,
    /// The rows of `y` that a line has.
    pub(super) outputs: usize,
    pub(super) stride: usize,
}

/// How a tile turns its sums into codes. No value on the way is NaN or beyond `i32`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Requantize {
    /// Null, or one for each output channel.
    pub(super) bias: *const f32,
    pub(super) divides: bool,
    pub(super) factor: f32,
    pub(super) before_rounding: f32,
    /// This makes the codes unsigned.
    pub(super) after_rounding: i16,
    /// Whether `limits` change anything.
    pub(super) is_limited: bool,
    /// The least unsigned code, the greatest, and the bits to flip when it is stored, in every byte.
    pub(super) limits: [i32; 3],
}
