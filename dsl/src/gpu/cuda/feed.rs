//! How a `matvec` or an `mma` tile gets its activations.

use std::fmt::{self, Display};

use crate::gcd;
use crate::gpu::Arithmetic;
use crate::gpu::layout::{Layout, MAX_DOT_LENGTH};
use crate::gpu::levels::Table;

/// The words between a family's name and its sizes, as in `mma_float_direct_m8_p2_w4_s3`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Feed {
    /// Written `float`, `scaled`, or not at all.
    pub arithmetic: Arithmetic,
    /// Whether `multiply` reads `x` itself, so that a product is one launch. Written `direct`.
    pub is_direct: bool,
}

/// The unscaled dot products of a kernel whose scales multiply its sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dots {
    /// Whether activations are quantized to bytes.
    pub is_integer: bool,
    /// The weights of each. They share everything but the code.
    pub length: usize,
    /// The share of the levels' bias that is applied through the activations' sums.
    pub unabsorbed_bias: i32,
    /// Whether the activations of each come with their scale and their sum.
    pub has_scale_sums: bool,
}

impl Feed {
    pub(super) fn prepared(arithmetic: Arithmetic) -> Self {
        Self { arithmetic, is_direct: false }
    }

    pub(super) fn direct(arithmetic: Arithmetic) -> Self {
        Self { arithmetic, is_direct: true }
    }

    /// The feed that `text` starts with, and the rest of `text`.
    pub(super) fn parse(text: &str) -> (Self, &str) {
        let word = |word, arithmetic| Some((arithmetic, text.strip_prefix(word)?));
        let named = word("float_", Arithmetic::Floats).or(word("scaled_", Arithmetic::Scaled));
        let (arithmetic, text) = named.unwrap_or((Arithmetic::Mode, text));
        let rest = text.strip_prefix("direct_");
        (Self { arithmetic, is_direct: rest.is_some() }, rest.unwrap_or(text))
    }
}

/// The arithmetic that takes `x` as it is and the weights exactly, by the shorter of its names.
pub(super) fn on_floats(layout: &Layout) -> Arithmetic {
    if layout.is_integer() { Arithmetic::Floats } else { Arithmetic::Mode }
}

impl Dots {
    /// For a tile with this `arithmetic`.
    pub fn new(layout: &Layout, arithmetic: Arithmetic) -> Self {
        let (numerics, bias) = (layout.numerics(), layout.levels.bias);
        let is_integer = layout.is_integer() && arithmetic == Arithmetic::Mode;
        let length = if is_integer {
            layout.dot_length
        } else {
            gcd(numerics.finest_group(), MAX_DOT_LENGTH)
        };
        // Turning a narrow code into a float subtracts a constant anyway, and that takes the bias
        // in if `bf16` holds it.
        let narrow = layout.levels.table == Table::None && numerics.code_bits < 8;
        let unabsorbed_bias =
            if narrow && !is_integer && (-128..=0).contains(&bias) { 0 } else { bias };
        let has_scale_sums = is_integer
            || unabsorbed_bias != 0
            || numerics.zero.is_some()
            || numerics.float_zero.is_some()
            || numerics.offset.is_some();
        Self { is_integer, length, unabsorbed_bias, has_scale_sums }
    }

    /// The size of one row's prepared activations for a chunk: bytes, or else `float_bytes` a value.
    pub(super) fn prepared_row_bytes(self, layout: &Layout, float_bytes: usize) -> usize {
        let scale_sums = if self.has_scale_sums { layout.chunk / self.length } else { 0 };
        layout.chunk * if self.is_integer { 1 } else { float_bytes } + scale_sums * 8
    }
}

impl Display for Feed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self.arithmetic {
            Arithmetic::Floats => "float_",
            Arithmetic::Mode => "",
            Arithmetic::Scaled => "scaled_",
        })?;
        f.write_str(if self.is_direct { "direct_" } else { "" })
    }
}
