use std::io::Write;

/// Says, past the test runner's capture, that a test lacks its hardware or software. Where
/// `NIBBLESMITH_NO_SKIP` is set, as in CI, that fails the test.
pub fn skip(reason: impl std::fmt::Display) {
    let thread = std::thread::current();
    let line = format!("skipped {}: {reason}\n", thread.name().unwrap_or("a test"));
    assert!(std::env::var_os("NIBBLESMITH_NO_SKIP").is_none(), "{line}");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
