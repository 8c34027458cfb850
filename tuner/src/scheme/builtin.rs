//! The built-in block formats, and the kernels that this program carries for machines without `rustc`.

use std::sync::LazyLock;

use nibblesmith::formats::{self, Iq4Nl, Q4_0, Q4K, Q6K, Q8_0};
use nibblesmith::internal::{BlockFormat, Quantizer, Routines};
use nibblesmith::{Kernel, Scheme, gguf};
use nibblesmith_dsl::cpu::variant::Tile;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::same_name;

/// The formats that commands work on if nothing names another. Only their default tiles are carried,
/// since each format adds seconds to this program's build.
pub const COMMON: [&str; 5] = ["q4_0", "q8_0", "q4_k", "q6_k", "iq4_nl"];

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q8_0, Q4K, Q6K, Iq4Nl], activations = i8)]
struct Integer;

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q8_0, Q4K, Q6K, Iq4Nl], activations = f32)]
struct Float;

pub struct Format {
    /// As ggml spells it.
    pub name: &'static str,
    pub blocks: BlockFormat,
    pub quantizer: fn() -> nibblesmith::Result<Quantizer<'static>>,
}

macro_rules! table {
    ([$($scheme:ident),* $(,)?]) => {
        pub static FORMATS: LazyLock<Vec<Format>> =
            LazyLock::new(|| vec![$(Format::of::<formats::$scheme>()),*]);
    };
}

nibblesmith::internal::ggml_schemes! { [table] }

impl Format {
    fn of<S: Scheme>() -> Self {
        let mut names = (0..u8::MAX.into()).filter_map(gguf::type_name);
        Self {
            name: names.find(|name| same_name(name, S::NAME)).unwrap_or(S::NAME),
            blocks: BlockFormat::of::<S>(),
            quantizer: || Quantizer::new(S::NAME, S::ENCODING, S::DERIVE),
        }
    }

    pub fn numerics(&self) -> Numerics {
        self.blocks.numerics.parse().expect("the derive wrote valid numerics")
    }
}

pub fn format(name: &str) -> Option<&'static Format> {
    FORMATS.iter().find(|format| same_name(format.name, name))
}

/// The tile's routines, if they were compiled into this program.
pub fn routines(signature: &Signature, tile: Tile) -> Option<Routines> {
    let mut kernels = Integer::specs().iter().chain(Float::specs());
    kernels.find(|kernel| kernel.signature() == signature)?.routines(tile)
}

/// Whether the default tiles of this kernel were compiled into this program.
pub fn carries(signature: &Signature) -> bool {
    Integer::specs().iter().chain(Float::specs()).any(|kernel| kernel.signature() == signature)
}
