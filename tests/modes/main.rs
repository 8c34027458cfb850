//! The activation modes and the types of outputs, as a user calls them.
#![forbid(unsafe_code)]

mod bounds;
mod outputs;
mod quantized;

use fastrand::Rng;

/// Values that are spread evenly from -1 to 1.
fn uniform(len: usize, rng: &mut Rng) -> Vec<f32> {
    (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: nibblesmith::Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "`{message}` lacks `{words}`");
}
