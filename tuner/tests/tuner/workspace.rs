//! Workspaces as users have them: strict, with several members and features, and partly broken.

use std::path::Path;

use nibblesmith_dsl::lock::{FILE_NAME, Lock};

use crate::sandbox::{QUICK, Ran, Sandbox};
use crate::user_crate::user_crate;

#[test]
#[ignore = "long"]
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

/// A workspace in the folder `ws`, whose members `one` and `two` have these sources.
fn two_members(one: &str, two: &str) -> Sandbox {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let sandbox = Sandbox::new();
    sandbox.write("ws/Cargo.lock", std::fs::read(repository.join("Cargo.lock")).unwrap());
    let root = "profile.dev.debug = false\n[workspace]\nmembers = ['one', 'two']\nresolver = '3'";
    sandbox.write("ws/Cargo.toml", root);
    for (name, source) in [("one", one), ("two", two)] {
        let manifest = format!(
            "package = {{ name = '{name}', edition = '2024' }}\n\
             features = {{ default = ['usual'], usual = [], extra = [] }}\n\
             dependencies.nibblesmith.path = {repository:?}"
        );
        sandbox.write(&format!("ws/{name}/Cargo.toml"), manifest);
        sandbox.write(&format!("ws/{name}/src/lib.rs"), source);
    }
    sandbox
}

fn kernel(attributes: &str, name: &str, weights: &str) -> String {
    format!(
        "#[derive(nibblesmith::Kernel)] {attributes} #[kernel(weights = {weights}, activations = i8)] \
         pub struct {name};\n"
    )
    .replace("formats::", "nibblesmith::formats::")
}

#[test]
#[ignore = "long"]
fn cargos_flags_pick_the_kernels_and_the_others_keep_their_entries() {
    let usual = kernel("#[cfg(feature = \"usual\")]", "Usual", "formats::Q4_0");
    let extra = "#[cfg(feature = \"extra\")] #[tiling(m = [2], n = [32], k = [64])]";
    let list = kernel("", "List", "[formats::Q4_0, formats::Iq4Nl]");
    let sandbox = two_members(&(usual + &kernel(extra, "Extra", "formats::Q4_0")), &list);
    let run = |arguments: &str| {
        Ran::from(sandbox.tuner(arguments).current_dir(sandbox.path("ws")).output().unwrap())
    };
    let why =
        |flags: &str| run(&format!("why --json --shape 2x32x64 --isa portable --threads 1{flags}"));
    let kernels = |flags: &str| {
        let lines = why(flags).json();
        Vec::from_iter(lines.iter().map(|line| line["kernel"].as_str().unwrap())).join("; ")
    };
    let tune = |flags: &str| run(&format!("tune --shape 2x32x64 {QUICK} {flags}"));
    let notes = || {
        let lock = Lock::read(&sandbox.path("ws").join(FILE_NAME)).unwrap();
        let mut notes = Vec::from_iter(lock.devices.into_values().flatten().map(|it| it.note));
        notes.sort();
        notes
    };
    // The second time, cargo compiles nothing.
    for _ in 0..2 {
        assert_eq!(kernels(""), "List; List, Usual");
        assert_eq!(kernels(" -p one --all-features"), "Extra; Usual");
        assert_eq!(kernels(" -p one --no-default-features --features extra"), "Extra");
    }
    why(" --scheme q4_0 --features absent").fails(1, "absent");

    // A build would embed this file, but it may be another project's.
    let outer = "version 1\ndevice other Far\nabc 1x2x3 threads=9 theirs # Theirs\n";
    sandbox.write(FILE_NAME, outer);
    assert!(why("").json()[0]["reason"].as_str().unwrap().ends_with("lacks this kernel"));
    let ran = tune("-p one --no-default-features --features extra").succeeds();
    assert!(ran.stderr.contains("is outside this workspace"), "{}", ran.stderr);
    tune("-p two").succeeds();
    assert_eq!(notes(), ["Extra (tiling m=2 n=32 k=64)", "List", "List", "Theirs"]);
    sandbox.write("ws/two/src/lib.rs", kernel("", "Extra", "formats::Q4_0"));
    tune("-p two").succeeds();
    assert_eq!(notes()[..2], ["Extra", "Extra (tiling m=2 n=32 k=64)"]);
    sandbox.write("ws/two/src/lib.rs", &list);
    run("tune --check --all-features --threads 1").succeeds();
    for line in why(" -p two").json() {
        assert!(line["tuned"] == true && !line.to_string().contains("stale"), "{line}");
    }
    std::fs::remove_file(sandbox.path("ws").join(FILE_NAME)).unwrap();
    run("db lock --all-features").succeeds();
    assert_eq!((notes().len(), &*sandbox.read(FILE_NAME)), (4, outer));

    sandbox.write("ws/two/src/lib.rs", kernel("", "Renamed", "formats::Gptq"));
    let lines = why(" -p two").json();
    let schemes = lines.iter().map(|line| line["scheme"].as_str().unwrap());
    let schemes = std::collections::BTreeSet::from_iter(schemes);
    assert!(lines.len() > 4 && schemes.len() == lines.len(), "{schemes:?}");
    assert!(schemes.iter().all(|scheme| scheme.contains("width=")), "{schemes:?}");
    assert!(lines.iter().all(|line| line["kernel"] == "Renamed"));
    let table = run("why -p two --threads 1 --threads 2").succeeds().stdout;
    assert_eq!(table.lines().count(), 1 + 10 * lines.len(), "{table}");

    sandbox.write("ws/two/src/lib.rs", "not Rust");
    why("").fails(1, "-p leaves other members out");
    assert_eq!((kernels(" -p one"), kernels(" --scheme q4_0")), ("Usual".into(), "Usual".into()));
    sandbox.write("ws/two/Cargo.toml", "package = { name = 'two', edition = '2024' }");
    assert_eq!(kernels(""), "Usual");
}

#[test]
fn work_that_needs_no_crate_needs_no_readable_manifest() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run("why -p engine").fails(2, "need a Cargo workspace");
    sandbox.write("Cargo.toml", "[workspace]\nmembers = [");
    sandbox.write("member/Cargo.toml", "");
    sandbox.write("member/src/three_bit.rs", include_str!("fixtures/three_bit.rs"));
    let run = |arguments: &str| {
        Ran::from(sandbox.tuner(arguments).current_dir(sandbox.path("member")).output().unwrap())
    };
    let tune = format!("tune --scheme q4_0 --shape 1x32x64 {QUICK}");
    for arguments in [&tune, "db list", "db lock", "report", "explain my_three_bit"] {
        run(arguments).succeeds();
    }
    assert_eq!(sandbox.locked().len(), 1);
    for arguments in ["tune", "why --scheme linear"] {
        run(arguments).fails(1, "cargo cannot read this crate");
    }
}
