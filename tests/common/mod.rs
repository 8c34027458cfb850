//! The comparison of CPU kernels with the reference.

pub mod inputs;

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;

use fastrand::Rng;
pub use inputs::Fill;
use inputs::Inputs;
use nibblesmith::Context;
use nibblesmith::internal::{self, Panels, Routines, Words};
use nibblesmith_dsl::cpu::variant::{Isa, Variant};
use nibblesmith_dsl::ir::reference;
use nibblesmith_dsl::ir::signature::Signature;

/// Says once, past the test runner's capture, that hardware is missing.
pub fn report_skip(isa: Isa, instead: &str) {
    static REPORTED: Mutex<BTreeSet<Isa>> = Mutex::new(BTreeSet::new());
    if REPORTED.lock().unwrap().insert(isa) {
        let line = format!("skipped on hardware: this processor lacks {isa}{instead}\n");
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
}

pub struct Problem {
    description: String,
    panels: Panels,
    x: Vec<f32>,
    expected: Vec<f32>,
}

impl Problem {
    #[allow(dead_code, reason = "each test uses a part")]
    pub fn new(signature: &Signature, [m, n, k]: [usize; 3], fill: Fill, rng: &mut Rng) -> Self {
        Self::of(Inputs::new(signature, [m, n, k], fill, rng))
    }

    pub fn of(inputs: Inputs) -> Self {
        let Inputs { signature, matrix, shape: [m, ..], .. } = &inputs;
        let read = |row, block, lane, words: &mut [Words]| inputs.read(row, block, lane, words);
        Self {
            description: inputs.to_string(),
            panels: Panels::pack_matrix(signature, matrix.clone(), read).unwrap(),
            expected: reference::matmul_of(signature, matrix, *m, &inputs.x, read),
            // A copy, which the caller may have guarded.
            x: inputs.x.clone(),
        }
    }

    /// # Safety
    /// That of `internal::run`.
    pub unsafe fn check(&self, variant: Variant, routines: &Routines, threads: usize) {
        // Not NaN, which some of the right answers are.
        let mut y = vec![f32::MIN; self.expected.len()];
        let mut context = Context::with_threads(threads).unwrap();
        // SAFETY: the caller's promise.
        unsafe { internal::run(&mut context, &self.panels, variant, routines, &self.x, &mut y) }
            .unwrap();
        for (at, (got, expected)) in y.into_iter().zip(&self.expected).enumerate() {
            assert!(
                reference::same(got, *expected),
                "{variant}, {threads} threads, {}: y[{at}] is {got}, not {expected}",
                self.description
            );
        }
    }
}
