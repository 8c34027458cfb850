//! `--conv`, and a crate's convolutions and tensor schemes.

use nibblesmith_dsl::lock::FILE_NAME;

use crate::sandbox::{QUICK, Ran, Sandbox};
use crate::user_crate::user_crate;

/// The convolution that `fixtures/layers.rs` runs.
const CONV: &str = "1x32x5x5,24x32x3x3,stride=2,padding=1";
const DEPTHWISE: &str = "1x8x5x5,8x1x3x3";

#[test]
#[ignore = "long"]
fn a_crates_winners_reach_its_next_build_and_the_reports() {
    let sandbox = user_crate("layers", "", include_str!("fixtures/layers.rs"));
    let variants = || {
        let mut cargo = sandbox.command(env!("CARGO"), "run --quiet");
        let ran = Ran::from(cargo.env("NIBBLESMITH_ISA", "portable").output().unwrap()).succeeds();
        Vec::from_iter(ran.stdout.lines().map(String::from))
    };
    let sizes = format!("--conv {CONV} --conv {DEPTHWISE} --shape 1x32x100");
    let lines = sandbox.run(&format!("tune --json {sizes} {QUICK}")).json();
    let [conv, depthwise, linear] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!([&conv["conv"], &depthwise["variant"]], [CONV, "portable_fixed"]);
    let winners = [conv, linear].map(|line| line["variant"].as_str().unwrap());
    assert_eq!(variants(), winners.map(|variant| format!("{variant} true")));
    assert_eq!(sandbox.locked().len(), 2);
    sandbox.run(&format!("tune --check {sizes}")).succeeds();
    let why = sandbox.run(&format!("why --json --isa portable --threads 1 --conv {CONV}")).json();
    assert_eq!(why[0]["entries"][0]["verdict"], "chosen");

    let lock = sandbox.read(FILE_NAME);
    std::fs::remove_file(sandbox.path(FILE_NAME)).unwrap();
    sandbox.run("db lock").succeeds();
    let entries = |text: &str| {
        Vec::from_iter(text.lines().map(|it| it.split('#').next().unwrap().to_owned()))
    };
    assert_eq!(entries(&sandbox.read(FILE_NAME)), entries(&lock));
    assert!(sandbox.run("db list").succeeds().stdout.contains(CONV));
    assert!(sandbox.read(".nibblesmith/default-vs-tuned.svg").contains(CONV));
    sandbox.run("report").succeeds();
    let page = sandbox.read(".nibblesmith/report/index.html");
    assert!(page.contains(DEPTHWISE) && page.contains("portable_fixed"));
}

#[test]
fn a_geometry_that_cannot_be_is_wrong_usage() {
    let sandbox = Sandbox::without_rustc();
    for (flags, message) in [
        ("1x64x56x56", "write INPUT,WEIGHTS"),
        ("1x64x2x2,8x64x3x3", "the kernel spans 3"),
        ("1x10x8x8,8x4x3x3", "has 10 channels"),
        ("1x4x8x8,8x4x3x3,stride=0", "the stride [0, 0]"),
        ("1x4x8x8,8x4x3x3,paddin=1", "did you mean `padding`?"),
        ("9999x4x9999x9999,8x4x3x3", "beyond 16777216"),
        ("1x4x8x8,8x4x3x3 --scheme q4_0", "K = 36 is not a multiple"),
        ("1x4x8x8,8x4x3x3 --activations i8", "`f32` or `quantized`"),
    ] {
        sandbox.run(&format!("tune --conv {flags}")).fails(2, message);
    }
}
