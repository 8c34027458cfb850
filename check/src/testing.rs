//! What the environment asks of a test, and what a test says when it cannot run.

use std::collections::BTreeSet;
use std::io::Write;
use std::ops::Range;
use std::sync::Mutex;

use nibblesmith_dsl::cpu::variant::Isa;

/// The seeds in `NIBBLESMITH_TEST_SEEDS`, or else `usual`.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("NIBBLESMITH_TEST_SEEDS") else { return usual };
    let (first, end) = seeds.split_once("..").expect("a range of seeds");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Says, past the test runner's capture, that a test lacks its hardware or software. Where
/// `NIBBLESMITH_NO_SKIP` is set, as in CI, that fails the test.
pub fn skip(reason: impl std::fmt::Display) {
    let thread = std::thread::current();
    let line = format!("skipped {}: {reason}\n", thread.name().unwrap_or("a test"));
    assert!(std::env::var_os("NIBBLESMITH_NO_SKIP").is_none(), "{line}");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Says once that the processor lacks an instruction set. No machine has all, so it never fails.
pub fn report_skip(isa: Isa, instead: &str) {
    static REPORTED: Mutex<BTreeSet<Isa>> = Mutex::new(BTreeSet::new());
    if REPORTED.lock().unwrap().insert(isa) {
        let line = format!("skipped on hardware: this processor lacks {isa}{instead}\n");
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
}
