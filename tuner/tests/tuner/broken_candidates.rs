//! A stand-in for `rustc` spoils some candidates.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nibblesmith::Scheme;
use nibblesmith::formats::Q4_0;
use nibblesmith_dsl::cpu::variant::{Tile, Variant};
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_templates::library;

use crate::gpus::with_emulator;
use crate::sandbox::{QUICK, Ran, Sandbox, plant};

/// Fails a batch with a spoiled tile, and swaps the source when the tile comes back alone.
const RUSTC: &str = r#"#!/bin/sh
for original in *.original; do
    tile="${original%.original}"
    if cmp -s -- "$1" "$original"; then cp "$tile.spoiled" "$1"
    elif grep -qs "$tile" -- "$1"; then exit 1
    fi
done
exec rustc "$@"
"#;

fn signature(numerics: &str) -> Signature {
    format!("{numerics} activations=i8/32").parse().unwrap()
}

fn tile(name: &str) -> Tile {
    format!("{name}_k32").parse::<Variant>().unwrap().tile
}

/// The tile's library, with `statement` at the start of every routine.
fn starting_with(name: &str, statement: &str) -> String {
    let source = library(&signature(Q4_0::NUMERICS), &[tile(name)]);
    let mut parts: Vec<String> = source.split("extern \"C\" fn ").map(Into::into).collect();
    for routine in &mut parts[1..] {
        *routine = routine.replacen('{', &format!("{{ {statement};"), 1);
    }
    parts.join("extern \"C\" fn ")
}

fn off_by_one(name: &str) -> String {
    library(&signature(&Q4_0::NUMERICS.replace("linear:-8", "linear:-7")), &[tile(name)])
}

fn spoiling(tiles: &[(&str, String)]) -> Sandbox {
    let sandbox = Sandbox::new().with_rustc("spoiling-rustc");
    sandbox.write("spoiling-rustc", RUSTC);
    fs::set_permissions(sandbox.path("spoiling-rustc"), Permissions::from_mode(0o755)).unwrap();
    for (name, source) in tiles {
        sandbox
            .write(&format!("{name}.original"), library(&signature(Q4_0::NUMERICS), &[tile(name)]));
        sandbox.write(&format!("{name}.spoiled"), source);
    }
    sandbox
}

#[test]
fn each_kind_of_failure_is_recorded_and_the_run_goes_on() {
    let sandbox = spoiling(&[
        ("portable_1x16_direct", "not Rust".into()),
        (
            "portable_1x32_direct",
            starting_with("portable_1x32_direct", r#"panic!("out of {}", "luck")"#),
        ),
        ("portable_1x64_direct", starting_with("portable_1x64_direct", "loop {}")),
        ("portable_2x16_direct", off_by_one("portable_2x16_direct")),
        ("portable_2x32_direct", String::new()),
        ("portable_4x16_expanded", starting_with("portable_4x16_expanded", "return")),
    ]);
    let ran = sandbox
        .run(&format!("tune --json --scheme q4_0 --shape 4x32x64 {QUICK} --strategy exhaustive"));
    assert!(
        ran.stderr.contains("portable_2x16_direct_k1024 gave a wrong answer"),
        "{}",
        ran.stderr
    );
    let is_crash = |line: &&str| line.contains("portable_1x32_direct_k1024 crashed");
    assert!(ran.stderr.lines().find(is_crash).unwrap().ends_with("out of luck"), "{}", ran.stderr);
    let winner = &ran.json()[0];
    assert!(winner["variant"].as_str().unwrap().starts_with("portable_4x16_direct"), "{winner}");
    assert!(winner.get("default_us").is_none(), "the default failed");

    assert_eq!(
        sandbox
            .sql("SELECT DISTINCT substr(variant, 10, 4) || ' ' || kind FROM failures ORDER BY 1"),
        ["1x16 compile", "1x32 crash", "1x64 hang", "2x16 wrong", "2x32 load", "4x16 wrong"]
    );
    assert!(
        sandbox.sql("SELECT variant FROM measurements JOIN failures USING (variant)").is_empty()
    );
    assert_eq!(winner["variant"], sandbox.locked()[0].variant);
}

#[test]
fn the_shortest_search_gets_two_checked_candidates_and_the_next_run_one_more() {
    let sandbox = spoiling(&[
        ("portable_1x16_direct", "not Rust".into()),
        ("portable_2x16_direct", off_by_one("portable_2x16_direct")),
        ("portable_4x16_expanded", starting_with("portable_4x16_expanded", "return")),
    ]);
    let tune = format!("tune --scheme q4_0 --shape 4x32x64 {QUICK}").replace("20ms", "1ns");
    for count in [2, 3] {
        sandbox.run(&tune).succeeds();
        assert_eq!(sandbox.sql("SELECT DISTINCT variant FROM measurements").len(), count);
    }
    let default = "SELECT DISTINCT kind FROM failures JOIN cases ON variant = default_variant";
    assert_eq!(sandbox.sql(default), ["wrong"]);
    let timed = sandbox.sql("SELECT variant FROM measurements").concat();
    assert!(["1x16_direct", "2x16_direct", "4x16_expanded"].iter().all(|it| !timed.contains(it)));
}

/// Damages the one program that `bench` compiles in each way, and then plants a wrong one.
fn damaged_entries_are_rebuilt(bench: impl Fn() -> Ran, cache: &Path) {
    bench().succeeds();
    let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut entry = cache.to_owned();
    while entry.is_dir() {
        entry = list(&entry).find(|path| !path.ends_with("checksums")).unwrap();
    }
    let whole = fs::read(&entry).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&[], &whole[..whole.len() / 2], &flipped] {
        fs::write(&entry, damaged).unwrap();
        bench().succeeds();
        assert!(fs::read(&entry).unwrap() != damaged);
    }
    plant(&entry, "not a program");
    bench().fails(1, "did not load");
}

#[test]
fn a_damaged_library_is_rebuilt_even_in_a_folder_with_a_percent_sign() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("100%")).unwrap();
    let bench = || {
        let mut bench = sandbox.tuner(&format!("bench --scheme q5_0 --shape 1x16x32 {QUICK}"));
        bench.current_dir(sandbox.path("100%")).output().unwrap().into()
    };
    damaged_entries_are_rebuilt(bench, &sandbox.path("100%/.nibblesmith/cache"));
}

#[test]
fn a_damaged_cubin_is_rebuilt() {
    let Some(sandbox) = with_emulator(Sandbox::without_rustc()) else { return };
    let bench = "bench --backend cuda --scheme q4_0 --shape 1x32x256 --weight-mib 0 --budget 1ms";
    damaged_entries_are_rebuilt(|| sandbox.run(bench), &sandbox.path(".nibblesmith/cache"));
}

#[test]
fn a_compiler_that_does_not_end_is_stopped_with_the_budget_and_blames_no_candidate() {
    let sandbox = spoiling(&[]);
    sandbox.write("spoiling-rustc", "#!/bin/sh\n[ \"$1\" = -vV ] || exec sleep 3600\n");
    let mut tune =
        sandbox.tuner(&format!("tune --scheme q4_0 --shape 4x32x64 {QUICK}").replace("20ms", "2s"));
    let ran = Ran::from(tune.env_remove("NIBBLESMITH_TEST_NO_DEADLINE").output().unwrap());
    ran.fails(1, "too short to time any case");
    assert!(sandbox.sql("SELECT kind FROM failures").is_empty());
    assert!(!sandbox.path("nibblesmith.lock").exists());
}

#[test]
fn verify_fails_on_a_wrong_variant_and_counts_the_others() {
    let sandbox = spoiling(&[("portable_2x16_direct", off_by_one("portable_2x16_direct"))]);
    let ran =
        sandbox.run("verify --json --scheme q4_0 --activations i8 --isa portable --threads 1");
    ran.fails(1, "portable_2x16_direct_k4096 gave a wrong answer");
    let counts: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!((&counts["failed"], &counts["skipped"]), (&2.into(), &0.into()));
    assert!(counts["passed"].as_u64().unwrap() > 10);
}
