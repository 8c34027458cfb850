//! `tune --check` and `why`, on lock files written here.

use nibblesmith::Scheme;
use nibblesmith::formats::Q4_0;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::FILE_NAME;
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

const WHY: &str = "why --json --scheme q4_0 --shape 1x64x64 --isa portable --threads 1";

/// `HERE` stands for this device, and `Q4` for Q4_0's fingerprint.
fn lock(lines: &str) -> String {
    let signature: Signature = format!("{} activations=i8/32", Q4_0::NUMERICS).parse().unwrap();
    let here = nibblesmith::internal::device();
    format!("version 1\n{lines}\n")
        .replace("Q4", &signature.fingerprint())
        .replace("HERE", &format!("{} {}", here.microarchitecture, here.name))
}

fn verdicts(explanation: &Value) -> Vec<&str> {
    let entries = explanation["entries"].as_array().unwrap();
    entries.iter().map(|entry| entry["verdict"].as_str().unwrap()).collect()
}

#[test]
fn check_wants_a_current_winner_on_every_device_and_writes_nothing() {
    let sandbox = Sandbox::without_rustc();
    let stale = |flags: &str, reason: &str| {
        let ran = sandbox.run(&format!("tune --check --scheme q4_0{flags}"));
        ran.fails(1, "the lock file is stale");
        assert!(ran.stdout.contains(reason), "{}", ran.stdout);
    };
    stale("", "not tuned on any device");
    let entry = "Q4 1x64x64 threads=1 avx2_1x32_direct_k4096 # q4_0";
    let with = |other: &str| lock(&format!("device a-1 One\n{entry}\ndevice b-1 Two\n{other}"));
    sandbox.write(FILE_NAME, with(entry));
    let lines = sandbox.run("tune --check --json --scheme q4_0 --shape 1x64x64").json();
    assert_eq!(
        json!([lines.len(), lines[1]["device"], lines[1]["current"]]),
        json!([2, "Two", true])
    );
    for flags in [" --shape 2x64x64", " --scheme q8_0", " --threads 2", " --backend cuda"] {
        stale(flags, "not tuned");
    }
    sandbox.write(FILE_NAME, with(&entry.replace("Q4", "u4b32_i8_0badf00d")));
    stale("", "another generator");
    sandbox.write(FILE_NAME, with(&entry.replace("1x32", "99x32")));
    stale("", "no longer has that variant");
    assert!(!sandbox.path(".nibblesmith").exists());
}

#[test]
fn a_bare_check_wants_every_usual_size_only_after_a_run_that_did() {
    let sandbox = Sandbox::without_rustc();
    let write = |note: &str, rows: &[usize]| {
        let entry = |m| format!("Q4 {m}x4096x4096 threads=1 avx2_1x32_direct_k4096 # {note}\n");
        let entries = String::from_iter(rows.iter().map(entry));
        sandbox.write(FILE_NAME, lock(&format!("device a-1 One\n{entries}")));
    };
    write("q4_0", &[1, 512]);
    sandbox.run("tune --check --scheme q4_0").succeeds();
    sandbox.run("tune --check --scheme q4_0 --threads 1 --threads 2").fails(1, "in 1 of 2 places");
    write("q4_0 (usual sizes)", &[1, 4, 16, 64, 512]);
    sandbox.run("tune --check --scheme q4_0").succeeds();
    write("q4_0 (usual sizes)", &[1, 512]);
    let ran = sandbox.run("tune --check --scheme q4_0 --scheme q4_k");
    ran.fails(1, "in 8 of 10 places");
    assert_eq!(
        Vec::from_iter(ran.stdout.lines()),
        [
            "One: 2 of 10 are current",
            "  stale: not tuned",
            "    q4_0 i8  4x4096x4096 16x4096x4096 64x4096x4096",
            "    q4_k i8  1x4096x4096 4x4096x4096 16x4096x4096 64x4096x4096 512x4096x4096",
        ]
    );
}

#[test]
fn why_does_not_call_another_modes_entry_stale() {
    let sandbox = Sandbox::without_rustc();
    let entry = "Q4 1x64x64 threads=1 portable_1x32_direct_k64 # q4_0";
    sandbox.write(FILE_NAME, lock(&format!("device HERE\n{entry}")));
    assert_eq!(sandbox.run(&format!("{WHY} --activations f32")).json()[0]["entries"], json!([]));
}

#[test]
fn why_gives_each_entry_its_reason() {
    let sandbox = Sandbox::without_rustc();
    let untuned = sandbox.run(WHY).json().remove(0);
    assert_eq!(untuned["reason"], "the default, since there is no nibblesmith.lock");
    let entries = [
        ("Q4 1x64x64 threads=1 portable_1x32_direct_k64", "chosen"),
        ("Q4 1x640x64 threads=1 portable_1x16_direct_k64", "nearer"),
        ("Q4 512x64x64 threads=1 portable_4x16_direct_k64", "another default"),
        ("Q4 1x64x64 threads=1 portable_9x16_direct_k64", "illegal"),
        ("Q4 1x64x64 threads=1 avx2_1x16_direct_k64", "another instruction set"),
        ("Q4 1x64x64 threads=1 \"};evil(){", "does not know"),
        ("old 1x64x64 threads=1 portable_1x16_direct_k64 # q4_0", "stale"),
        ("device zzz Far\nQ4 1x64x64 threads=1 portable_1x16_direct_k64", "microarchitecture"),
    ];
    let text = lock(&format!("device HERE\n{}", entries.map(|(line, _)| line).join("\n")));
    // As an editor on Windows would save it.
    sandbox.write(FILE_NAME, format!("\u{feff}# ours\r\n{}", text.replace('\n', "\r\n")));
    let tuned = sandbox.run(WHY).json().remove(0);
    assert_eq!(tuned["variant"], "portable_1x32_direct_k64");
    assert_eq!(verdicts(&tuned).len(), entries.len());
    for (verdict, (line, expected)) in verdicts(&tuned).into_iter().zip(entries) {
        assert!(verdict.contains(expected), "{line}: {verdict}");
    }
}

#[test]
fn why_knows_that_a_lock_file_given_at_run_time_needs_compiled_tiles() {
    let sandbox = Sandbox::without_rustc().with_variable("NIBBLESMITH_LOCK", "given.lock");
    let entry =
        |tile| lock(&format!("device HERE\nQ4 1x64x64 threads=1 portable_{tile}_direct_k64"));
    sandbox.write(FILE_NAME, entry("1x32"));
    for (given, expected) in [
        ("1x16", ["chosen", "the lock file given at run time goes first"]),
        ("1x64", ["the build does not have its tile", "chosen"]),
    ] {
        sandbox.write("given.lock", entry(given));
        assert_eq!(verdicts(&sandbox.run(WHY).json()[0]), expected);
    }
}

#[test]
fn emit_prints_the_same_source_as_json() {
    let sandbox = Sandbox::without_rustc();
    for flags in ["--isa portable", "--backend wgsl --shape 1x32x64"] {
        let plain = sandbox.run(&format!("emit --scheme q4_0 {flags}")).succeeds().stdout;
        let object = sandbox.run(&format!("emit --json --scheme q4_0 {flags}")).json().remove(0);
        let source = object["source"].as_str().unwrap().trim_end();
        assert!(source.contains("fn ") && plain.contains(source));
    }
}
