//! The built-in formats, and the menus of their kernels that this program carries.

use nibblesmith::internal::{KernelSpec, Routines, Words};
use nibblesmith::{Kernel, Scheme, formats};
use nibblesmith_dsl::numerics::Numerics;
use nibblesmith_dsl::same_name;
use nibblesmith_dsl::signature::Signature;
use nibblesmith_dsl::variant::Tile;

pub struct Format {
    /// As ggml spells it.
    pub name: &'static str,
    pub block_bytes: usize,
    /// Writes the record of a block's bytes into a lane.
    pub read: fn(&[u8], usize, &mut [Words]),
    numerics: &'static str,
    /// Only the common formats have them, since each adds seconds to this program's build.
    kernels: fn() -> Vec<&'static KernelSpec>,
}

macro_rules! formats {
    ($($name:literal: $scheme:ident $(, $integer:ident, $float:ident)?;)*) => {
        $($(
            #[derive(Kernel)]
            #[kernel(weights = formats::$scheme, activations = i8)]
            struct $integer;

            #[derive(Kernel)]
            #[kernel(weights = formats::$scheme, activations = f32)]
            struct $float;
        )?)*

        pub const FORMATS: &[Format] = &[$(Format {
            name: $name,
            block_bytes: formats::$scheme::BLOCK_BYTES,
            read: formats::$scheme::read,
            numerics: formats::$scheme::NUMERICS,
            kernels: || vec![$($integer::spec(), $float::spec())?],
        }),*];
    };
}

formats! {
    "q4_0": Q4_0, Q40Integer, Q40Float;
    "q8_0": Q8_0, Q80Integer, Q80Float;
    "q4_k": Q4K, Q4KInteger, Q4KFloat;
    "q6_k": Q6K, Q6KInteger, Q6KFloat;
    "iq4_nl": Iq4Nl, Iq4NlInteger, Iq4NlFloat;
    "q1_0": Q1_0;
    "q2_0": Q2_0;
    "q4_1": Q4_1;
    "q5_0": Q5_0;
    "q5_1": Q5_1;
    "q8_1": Q8_1;
    "q2_k": Q2K;
    "q3_k": Q3K;
    "q5_k": Q5K;
    "q8_k": Q8K;
    "iq4_xs": Iq4Xs;
    "tq1_0": Tq1_0;
    "tq2_0": Tq2_0;
    "mxfp4": Mxfp4;
    "nvfp4": Nvfp4;
}

impl Format {
    /// Whether it is in the set that commands work on if nothing names another.
    pub fn is_common(&self) -> bool {
        !(self.kernels)().is_empty()
    }

    pub fn numerics(&self) -> Numerics {
        self.numerics.parse().expect("the derive wrote valid numerics")
    }
}

pub fn format(name: &str) -> Option<&'static Format> {
    FORMATS.iter().find(|format| same_name(format.name, name))
}

/// The tile's routines, if they were compiled into this program.
pub fn routines(signature: &Signature, tile: Tile) -> Option<Routines> {
    let mut kernels = FORMATS.iter().flat_map(|format| (format.kernels)());
    kernels.find(|kernel| kernel.signature() == signature)?.routines(tile)
}
