//! The built-in block formats.

use std::sync::LazyLock;

use nibblesmith::internal::{BlockFormat, Quantizer};
use nibblesmith::{Scheme, formats, gguf};
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::same_name;

pub struct Format {
    /// As GGUF files spell it.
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

nibblesmith::internal::block_schemes! { [table] }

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
