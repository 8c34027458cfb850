//! Levels that a checkpoint would bring along, for quantizing without one.

use std::sync::LazyLock;

use nibblesmith::formats::Bnb4;

pub const USUAL: &str = "nf4";

static TABLES: LazyLock<[(&str, Vec<u8>); 2]> = LazyLock::new(|| {
    let bytes = |levels: &[f32]| levels.iter().flat_map(|level| level.to_le_bytes()).collect();
    [("nf4", bytes(Bnb4::NF4)), ("fp4", bytes(Bnb4::FP4))]
});

/// Its 16 floats.
pub fn named(name: &str) -> Option<&'static [u8]> {
    TABLES.iter().find(|table| table.0 == name).map(|table| &table.1[..])
}

pub fn name_of(bytes: &[u8]) -> Option<&'static str> {
    TABLES.iter().find(|table| table.1 == bytes).map(|table| table.0)
}
