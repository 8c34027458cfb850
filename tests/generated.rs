//! Keeps `generated/` current. `NIBBLESMITH_UPDATE=1 cargo test --test generated` rewrites it.

use std::path::Path;

use nibblesmith::Scheme;
use nibblesmith::formats::{Iq4Nl, Q4_0, Q4K, Q6K};
use nibblesmith_dsl::variant::Tile;

#[test]
fn the_samples_are_what_the_templates_give() {
    let samples = [
        ("q4_0_i8_avx2", Q4_0::NUMERICS, "i8/32", "avx2_1x16_direct avx2_4x16_expanded"),
        ("q4_k_i8_avx512vnni", Q4K::NUMERICS, "i8/256", "avx512vnni_2x32_direct"),
        ("q6_k_i8_avxvnni", Q6K::NUMERICS, "i8/256", "avxvnni_1x16_direct"),
        (
            "iq4_nl_f32_portable",
            Iq4Nl::NUMERICS,
            "f32",
            "portable_1x16_direct portable_4x16_expanded",
        ),
    ];
    for (name, numerics, mode, tiles) in samples {
        let signature = format!("{numerics} activations={mode}").parse().unwrap();
        let tiles: Vec<Tile> = tiles.split(' ').map(|tile| tile.parse().unwrap()).collect();
        let source = nibblesmith_templates::source(&signature, tiles[0].isa, &tiles);
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("generated/simd/{name}.rs"));
        if std::env::var_os("NIBBLESMITH_UPDATE").is_some() {
            std::fs::write(&path, &source).unwrap();
        }
        let current = std::fs::read_to_string(&path).is_ok_and(|stored| stored == source);
        assert!(current, "{name} is stale; run `NIBBLESMITH_UPDATE=1 cargo test --test generated`");
    }
}
