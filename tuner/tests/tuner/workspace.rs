//! A workspace that renames the dependency, has both editions, and denies all that it can.

use std::path::Path;

use crate::sandbox::{QUICK, Ran};
use crate::user_crate::user_crate;

#[test]
fn a_strict_workspace_with_a_renamed_dependency_derives_tunes_and_rebuilds() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let sandbox = user_crate("unused", "", "");
    sandbox.write(
        "Cargo.toml",
        format!(
            "profile.dev.debug = false\n[workspace]\nmembers = ['formats', 'engine']\nresolver = '3'\n\
             dependencies.quants = {{ package = 'nibblesmith', path = {repository:?} }}\n"
        ),
    );
    let manifest = |name: &str, edition: u32| {
        format!(
            "package = {{ name = '{name}', edition = '{edition}' }}\n\
             dependencies.quants.workspace = true\n"
        )
    };
    sandbox.write("formats/Cargo.toml", manifest("formats", 2024));
    let scheme = include_str!("fixtures/three_bit.rs").replace("nibblesmith", "quants");
    let strict = "#![forbid(unsafe_code)] #![deny(warnings)]";
    sandbox.write("formats/src/lib.rs", format!("{strict} {}", scheme.replace("MyThree", "Three")));
    let formats = "dependencies.formats.path = '../formats'";
    sandbox.write("engine/Cargo.toml", manifest("engine", 2021) + formats);
    sandbox.write("engine/src/main.rs", include_str!("fixtures/every_derive.rs"));

    let run = || {
        let mut cargo = sandbox.command(env!("CARGO"), "run --quiet");
        Ran::from(cargo.env("NIBBLESMITH_ISA", "portable").output().unwrap()).succeeds().stdout
    };
    assert_eq!(run(), "20 false\n");
    sandbox.run(&format!("tune --scheme three_bit --shape 1x16x32 {QUICK}")).succeeds();
    assert_eq!(run(), "20 true\n");
}
