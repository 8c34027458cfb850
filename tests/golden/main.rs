//! This crate against the output of other implementations: every case in `tests/golden`, or in
//! the folder that `NIBBLESMITH_GOLDEN` names. A case's family is the folder that it lies in.

mod affine;
mod affine_cases;
mod case;
mod checkpoints;
mod conv;
mod conv_cases;
mod exl3;
#[path = "../common/formats.rs"]
mod formats;
mod ggml;
mod iree;
mod linear;
mod onednn;
mod transform;

use std::io::Write;
use std::panic::catch_unwind;

use case::Case;

/// Panics if the case fails, and if it cannot be run.
fn check(family: &str, case: &Case) {
    match family {
        "affine" => affine::check(case),
        "checkpoints" => checkpoints::check(case),
        "exl3" => exl3::check(case),
        "ggml" | "ik" => ggml::check(case),
        "iree" => iree::check(case),
        "onednn" if case.op == "linear" => onednn::check(case, &linear::Linear),
        "onednn" if case.op.starts_with("conv") => conv::check(case),
        "transform" => transform::check(case),
        _ => panic!("nothing runs the family `{family}`"),
    }
}

#[test]
fn every_case_gives_the_expected_values() {
    let mut failed = Vec::new();
    for (family, mut paths) in case::families() {
        paths.sort();
        let total = paths.len();
        paths.retain(|path| {
            let outcome = catch_unwind(|| check(&family, &Case::read(path)));
            outcome.inspect_err(|_| eprintln!("in {}", path.display())).is_err()
        });
        // Past the test runner's capture.
        let line = format!("golden {family}: {} of {total} cases pass\n", total - paths.len());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
        failed.extend(paths);
    }
    assert!(failed.is_empty(), "these cases failed: {failed:#?}");
}
