//! Inputs for kernels, and the comparison with the reference.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;

use fastrand::Rng;
use nibblesmith::Context;
use nibblesmith::internal::{self, Panels, Routines, Words};
use nibblesmith_dsl::record::RecordLayout;
use nibblesmith_dsl::reference;
use nibblesmith_dsl::signature::Signature;
use nibblesmith_dsl::variant::{Isa, Variant};

/// Says once, past the test runner's capture, that hardware is missing.
pub fn report_skip(isa: Isa, instead: &str) {
    static REPORTED: Mutex<BTreeSet<Isa>> = Mutex::new(BTreeSet::new());
    if REPORTED.lock().unwrap().insert(isa) {
        let line = format!("skipped on hardware: this processor lacks {isa}{instead}\n");
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    Random,
    /// Each block is all of one code, against activations of the largest magnitude.
    Extreme,
    /// Rows of activations that are zero, subnormal, huge, on ties, infinite and NaN.
    Degenerate,
}

impl Fill {
    pub const ALL: [Self; 3] = [Self::Random, Self::Extreme, Self::Degenerate];
}

pub struct Problem {
    description: String,
    panels: Panels,
    x: Vec<f32>,
    expected: Vec<f32>,
}

impl Problem {
    pub fn new(signature: &Signature, [m, n, k]: [usize; 3], fill: Fill, rng: &mut Rng) -> Self {
        let (numerics, seed) = (signature.numerics(), rng.u64(..));
        let layout = RecordLayout::new(numerics);
        let by_level =
            |a: &u32, b: &u32| numerics.level(*a as u8).total_cmp(&numerics.level(*b as u8));
        let codes = 0..1 << numerics.code_bits;
        let extremes = [codes.clone().min_by(by_level).unwrap(), codes.max_by(by_level).unwrap()];
        let read = |row: usize, block: usize, lane: usize, words: &mut [Words]| {
            let mut rng = Rng::with_seed(seed ^ (row << 16 | block) as u64);
            if fill != Fill::Extreme {
                return layout.synthesize(words, lane, |max| rng.u32(..=max));
            }
            layout.synthesize(words, lane, |max| if rng.bool() { max } else { 0 });
            words[..numerics.block / 4]
                .iter_mut()
                .for_each(|quad| quad[lane] = extremes[(row + block) % 2] * 0x0101_0101);
        };
        let first_kind = rng.usize(..7);
        let mut activation = |row: usize, i: usize| match (fill, (first_kind + row) % 7) {
            (Fill::Extreme, _) => [1.0, -1.0][row % 2],
            (Fill::Degenerate, 0) => 0.0,
            (Fill::Degenerate, 1) => f32::from_bits(rng.u32(..300)),
            (Fill::Degenerate, 2) => (rng.f32() - 0.5) * 1e30,
            (Fill::Degenerate, 3) => {
                if i.is_multiple_of(4) {
                    127.0
                } else {
                    rng.i8(-99..99) as f32 + 0.5
                }
            }
            (Fill::Degenerate, 4) if i == k / 2 => f32::NEG_INFINITY,
            (Fill::Degenerate, 5) if i == k - 1 => f32::NAN,
            _ => rng.f32() * 2.0 - 1.0,
        };
        let x: Vec<f32> = (0..m * k).map(|at| activation(at / k, at % k)).collect();
        Self {
            description: format!("{signature}, {m}x{n}x{k}, {fill:?}"),
            panels: Panels::pack(signature, [n, k], read).unwrap(),
            expected: reference::matmul(signature, [m, n, k], &x, read),
            x,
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
