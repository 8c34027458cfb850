//! Levels that a checkpoint would bring along, for quantizing without one.

use std::sync::LazyLock;

pub const USUAL: &str = "nf4";

/// Quantiles of the normal distribution, from the QLoRA paper.
const NF4: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.5250731,
    -0.3949175,
    -0.2844414,
    -0.1847734,
    -0.09105004,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.3379152,
    0.4407098,
    0.562617,
    0.7229568,
    1.0,
];
/// The magnitudes of bitsandbytes' FP4, in twelfths.
const FP4: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

static TABLES: LazyLock<[(&str, Vec<u8>); 2]> = LazyLock::new(|| {
    let fp4 = [12.0, -12.0].into_iter().flat_map(|whole| FP4.map(|level| level / whole));
    [("nf4", NF4.map(f32::to_le_bytes).concat()), ("fp4", fp4.flat_map(f32::to_le_bytes).collect())]
});

/// Its 16 floats.
pub fn named(name: &str) -> Option<&'static [u8]> {
    TABLES.iter().find(|table| table.0 == name).map(|table| &table.1[..])
}

pub fn name_of(bytes: &[u8]) -> Option<&'static str> {
    TABLES.iter().find(|table| table.1 == bytes).map(|table| table.0)
}
