//! Commands, flags and mistakes, outside any crate.

use std::fs;

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::lock::FILE_NAME;
use serde_json::json;

use crate::sandbox::{QUICK, Ran, Sandbox};

const SMALL: &str = "--scheme q4_0 --shape 1x32x64";

#[test]
fn bench_prints_an_object_for_each_case_and_writes_no_lock() {
    let sandbox = Sandbox::without_rustc();
    let lines = sandbox
        .run(&format!("bench --json --scheme Q4K --shape 3x20x256 {QUICK} --threads 2"))
        .json();
    assert_eq!(lines.len(), 2);
    for (mut line, threads) in lines.into_iter().zip([1, 2]) {
        let mut take = |key| line.as_object_mut().unwrap().remove(key).unwrap();
        let (best, median) =
            (take("best_us").as_f64().unwrap(), take("median_us").as_f64().unwrap());
        assert!(0.0 < best && best <= median);
        assert!(take("variant").as_str().unwrap().starts_with("portable_"));
        let rest = json!({
            "scheme": "q4_k", "activations": "i8", "m": 3, "n": 20, "k": 256,
            "threads": threads, "isa": "portable", "tuned": false,
            "busy_percent": 0.0, "busy": false,
        });
        assert_eq!(line, rest);
    }
    assert!(!sandbox.path(FILE_NAME).exists());
}

#[test]
fn without_rustc_the_built_in_set_is_tuned_on_its_default_tiles() {
    let sandbox = Sandbox::without_rustc();
    let ran = sandbox
        .run(&format!("tune --shape 1x32x256 --shape 8x32x256 --plots out {QUICK}"))
        .succeeds();
    assert!(ran.stderr.contains("rustc was not found"), "{}", ran.stderr);
    assert!(!ran.stderr.contains('\r'), "a pipe gets no progress bar");
    assert_eq!(sandbox.locked().len(), 10);
    for plot in ["out/throughput.svg", "out/default-vs-tuned.svg"] {
        let svg = sandbox.read(plot);
        assert!(svg.contains("GFLOP/s") && svg.contains("iq4_nl i8"), "{plot}");
    }
    let timed =
        &sandbox.run(&format!("bench --json --scheme q6_k --shape 1x32x256 {QUICK}")).json()[0];
    let entry = sandbox.locked().into_iter().find(|entry| entry.note == "q6_k").unwrap();
    assert_eq!((&timed["variant"], &timed["tuned"]), (&entry.variant.into(), &true.into()));
}

#[test]
fn tuning_updates_the_nearest_lock_file_and_keeps_other_devices() {
    let sandbox = Sandbox::without_rustc();
    let foreign =
        "device other-1 Another CPU\nu4b32_i8_0badf00d 1x32x64 threads=1 future_variant\n";
    sandbox.write(FILE_NAME, format!("version 1\n{foreign}"));
    fs::create_dir(sandbox.path("below")).unwrap();
    for _ in 0..2 {
        let mut tune = sandbox.tuner(&format!("tune {SMALL} {QUICK}"));
        Ran::from(tune.current_dir(sandbox.path("below")).output().unwrap()).succeeds();
    }
    assert!(sandbox.read(FILE_NAME).contains(foreign));
    assert_eq!(sandbox.locked().len(), 2);
}

#[test]
fn a_malformed_lock_file_is_named_and_left_alone() {
    let sandbox = Sandbox::without_rustc();
    let conflict = "version 1\n<<<<<<< HEAD\n";
    sandbox.write(FILE_NAME, conflict);
    for command in ["tune", "bench"] {
        sandbox.run(&format!("{command} {SMALL} {QUICK}")).fails(1, "nibblesmith.lock: line 2");
    }
    assert_eq!(sandbox.read(FILE_NAME), conflict);
}

#[test]
fn wrong_usage_exits_with_2_and_leaves_nothing_behind() {
    let sandbox = Sandbox::without_rustc();
    for (arguments, message) in [
        ("tunes", "tune"),
        ("tune --fast", "--fast"),
        ("tune --shape 1x32", "write MxNxK"),
        ("tune --shape 0x32x32", "from 1 to"),
        ("tune --shape 1x99999999999999999999x32", "from 1 to"),
        ("tune --shape 16777216x16777216x16777216", "this machine has"),
        ("verify --shape 16777216x16777216x16777216", "this machine has"),
        ("tune --shape 1x32x33", "K = 33 is not a multiple"),
        ("bench --scheme q4_0 --scheme q4_k --shape 1x32x64", "q4_k's block of 256"),
        ("bench --scheme q3_z", "q4_0, q4_1"),
        ("bench --threads 0", "--threads"),
        ("bench --isa sse", "the sets are"),
        ("bench --activations i4", "i8, f32"),
        ("bench --element f16", "--element does not apply to --backend cpu"),
        ("emit --device 0", "--device does not apply"),
        ("verify --checks 3", "--checks does not apply"),
        ("tune --backend cuda --isa avx2", "--isa does not apply to --backend cuda"),
        ("verify --backend wgsl --threads 2", "--threads does not apply"),
        ("emit --backend wgsl --ptx", "--ptx does not apply"),
        ("emit --backend wgsl --arch 90", "--arch does not apply"),
        ("bench --backend cuda --element f64", "f32, f16 and bf16"),
        ("bench --budget 0s", "above zero"),
        ("bench --budget 60", "a number and a unit"),
        ("bench --weight-mib 99999999999999999", "--weight-mib"),
        ("tune model.gguf --shape 1x32x32", "cannot be used with"),
    ] {
        sandbox.run(arguments).fails(2, message);
    }
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 0);
}

#[test]
fn what_is_unavailable_fails_for_the_reason_that_devices_gives() {
    let sandbox = Sandbox::without_rustc();
    let devices = sandbox.run("devices --json").json();
    assert!(devices.len() >= Isa::native().count() + 2);
    assert_eq!((&devices[0]["isa"], &devices[0]["available"]), (&"portable".into(), &true.into()));
    for device in devices.iter().filter(|device| device["available"] == false) {
        let flag = match device["isa"].as_str() {
            Some(isa) => format!("--isa {isa}"),
            None => {
                let index = device["index"].as_u64().unwrap_or(0);
                format!("--backend {} --device {index}", device["backend"].as_str().unwrap())
            }
        };
        sandbox.run(&format!("tune {flag}")).fails(1, device["reason"].as_str().unwrap());
    }
    let listing = sandbox.run("devices").succeeds().stdout;
    for reason in devices.iter().filter_map(|device| device["reason"].as_str()) {
        assert!(listing.contains(reason), "{listing}");
    }
}

#[test]
fn verify_accounts_for_every_set() {
    let lines = Sandbox::without_rustc()
        .run("verify --json --scheme q8_0 --activations i8 --threads 2")
        .json();
    assert_eq!(lines.len(), Isa::native().count());
    for line in lines {
        let isa = line["isa"].as_str().unwrap().parse().unwrap();
        let runs_here = nibblesmith::internal::missing_features(isa).is_empty();
        assert_eq!(line["passed"] != 0, runs_here, "{line}");
        assert!(line["failed"] == 0 && line["skipped"] != 0, "{line}");
    }
}

#[test]
fn emit_prints_what_it_would_write_for_any_set() {
    let sandbox = Sandbox::without_rustc();
    sandbox.write("mine.rs", include_str!("fixtures/three_bit.rs"));
    let printed = sandbox.run("emit --scheme mine.rs --isa avx512vnni").succeeds().stdout;
    assert!(printed.contains("_mm512_dpbusd_epi32"));
    sandbox.run("emit --scheme mine.rs --isa avx512vnni --out source").succeeds();
    assert_eq!(sandbox.read("source/mythreebit_i8_avx512vnni.rs").trim_end(), printed.trim_end());
}

#[test]
fn a_scheme_file_that_cannot_be_used_says_why() {
    let sandbox = Sandbox::without_rustc();
    let good = include_str!("fixtures/three_bit.rs");
    sandbox.write("good.rs", good);
    sandbox.write("typo.rs", good.replace("d * LEVELS", "e * LEVELS"));
    sandbox.write("empty.rs", "");
    sandbox.run("emit --scheme absent.rs").fails(1, "cannot use absent.rs");
    sandbox.run("emit --scheme typo.rs").fails(1, "typo.rs: line 4");
    sandbox.run("emit --scheme empty.rs").fails(1, "no struct with #[derive(Scheme)]");
    sandbox
        .run(&format!("bench --scheme good.rs {QUICK}"))
        .fails(1, "MyThreeBit is not compiled into");
}

#[test]
fn a_closed_pipe_is_no_error_and_loses_nothing() {
    let sandbox = Sandbox::without_rustc();
    let unheard = |arguments: &str| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        Ran::from(sandbox.tuner(arguments).stdout(writer).output().unwrap())
    };
    let [tune, bench] = ["tune", "bench --json"].map(|it| format!("{it} {SMALL} {QUICK}"));
    for arguments in [&tune, &bench, "why", "db export", "report", "explain q4_0", "--help"] {
        let ran = unheard(arguments).succeeds();
        assert!(!ran.stderr.contains("error"), "{arguments}: {}", ran.stderr);
    }
    assert_eq!((sandbox.locked().len(), sandbox.sql("SELECT id FROM cases").len()), (1, 2));
    unheard("tune --check --scheme q8_0").fails(1, "the lock file is stale");
}

#[test]
fn deep_nesting_is_refused_in_a_scheme_and_passed_over_elsewhere() {
    let sandbox = Sandbox::without_rustc();
    let good = include_str!("fixtures/three_bit.rs");
    let nest = |open: &str, core: &str, close: &str| open.repeat(3000) + core + &close.repeat(3000);
    let explain = |text: String| {
        sandbox.write("deep.rs", text);
        sandbox.run("explain deep.rs")
    };
    for ty in [nest("(", "u8", ")"), nest("&", "u8", ""), nest("A<fn() -> B, ", "u8", ">")] {
        explain(good.replace("d: f16", &format!("d: {ty}"))).fails(1, "nested too deeply");
        explain(format!("type Deep = {ty};\n{good}").replace("//!", "//")).succeeds();
    }
    explain(good.replace("d * ", &nest("(", "d", ")"))).fails(1, "nested too deeply");
    explain(good.replace("#[repr(C)]", &format!("#[doc = {}]", nest("-", "1", ""))))
        .fails(1, "nested too deeply");
    explain(nest("mod a {", good, "}")).succeeds();

    // The tuner finds these files by itself.
    sandbox.write("Cargo.toml", "[workspace]");
    sandbox.write("other.rs", format!("#[scheme] fn f() {{ {} }}", nest("[", "", "]")));
    sandbox.run("explain my_three_bit").succeeds();
    sandbox.write("m/model.safetensors", crate::safetensors::file(&[]));
    sandbox.write("m/config.json", nest("[", "", "]"));
    sandbox.run("explain m").fails(1, "recursion limit");
}
