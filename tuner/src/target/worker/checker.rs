//! Compares a candidate with the reference, bit for bit, where kernels tend to go wrong.

use anyhow::Result;
use fastrand::Rng;
use nibblesmith_check::cpu::Problem;
use nibblesmith_check::weights::{Weights, ordered_matrix, random_transform, shuffled_columns};
use nibblesmith_check::within;
use nibblesmith_dsl::ir::signature::Signature;

use super::loader::Loader;
use super::protocol::CheckSetup;
use crate::problem::shape::Shape;
use crate::problem::size::Size;
use crate::target::candidate::Code;

pub struct Checker {
    loader: Loader,
    threads: Vec<usize>,
    cases: Vec<Case>,
}

struct Case {
    size: Size,
    /// Whether to run every count of rows that leaves a part of a tile, too.
    with_remainders: bool,
    problem: Problem,
}

impl Checker {
    pub fn new(setup: CheckSetup) -> Result<Self> {
        let loader = Loader::new(&setup.signature)?;
        let block = loader.signature().numerics().block;
        // Primes, so that every tile is both filled and left with a remainder.
        let ragged = [
            (Shape { m: 29, n: 83, k: 3 * block }, true),
            (Shape { m: 13, n: 1, k: block }, true),
            (Shape { m: 13, n: 67, k: (setup.deepest / block + 1) * block }, false),
        ];
        let ragged = ragged.map(|(shape, remainders)| (Size::Matmul(shape), remainders));
        let sizes = ragged.into_iter().chain(setup.sizes.iter().map(|size| (*size, false)));
        // Groups of 2, 3, 4 and more blocks, where the matrix chooses.
        let transformed = Case::transformed(loader.signature());
        let cases = sizes.zip((2..8).cycle()).map(|((size, remainders), repeat)| {
            Case::new(loader.signature(), size, remainders, repeat)
        });
        let cases = cases.chain([transformed]).collect::<Result<_>>()?;
        Ok(Self { cases, loader, threads: setup.threads })
    }

    pub fn check(&mut self, variant: &str, code: &Code) -> Result<()> {
        for &threads in &self.threads {
            let mut runner = self.loader.runner(variant, code, threads)?;
            for Case { size, with_remainders, problem } in &self.cases {
                let mut outcome = problem.check(&mut runner);
                if *with_remainders {
                    outcome = outcome.and_then(|()| problem.check_remainders(&mut runner));
                }
                outcome.map_err(within(format_args!("at {size} with threads={threads}")))?;
            }
        }
        Ok(())
    }
}

impl Case {
    fn new(
        signature: &Signature,
        size: Size,
        with_remainders: bool,
        repeat: usize,
    ) -> Result<Self> {
        let (numerics, Shape { m, n, k }) = (signature.numerics(), size.shape());
        let mut matrix = ordered_matrix(numerics, [n, k], repeat);
        if numerics.repeats && with_remainders && n > 1 {
            // As a tensor scheme has them under act-order, or with groups that are not whole blocks.
            matrix.columns = Some(shuffled_columns(k, numerics.block, &mut Rng::with_seed(0)));
        }
        let weights = Weights::mixed(signature, matrix);
        let problem = match size.conv() {
            Some(conv) => Problem::mixed_conv(&weights, conv.0),
            None => Problem::mixed_matmul(weights, m),
        }?;
        Ok(Self { size, with_remainders, problem })
    }

    /// A matrix with a transform on both sides, whose output's block is wider than any tile.
    fn transformed(signature: &Signature) -> Result<Self> {
        let (numerics, rng) = (signature.numerics(), &mut Rng::with_seed(0));
        let shape @ Shape { m, n, k } = Shape { m: 3, n: 128, k: 2 * numerics.block };
        let blocks = [(1 << k.trailing_zeros()).min(128), n];
        let mut matrix = ordered_matrix(numerics, [n, k], 2);
        matrix.transform = random_transform(signature.mode(), [n, k], blocks, rng);
        let problem = Problem::mixed_matmul(Weights::mixed(signature, matrix), m)?;
        Ok(Self { size: Size::Matmul(shape), with_remainders: false, problem })
    }
}
