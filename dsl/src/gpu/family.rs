//! What every kind of product kernel says about itself.

use std::fmt::Display;

use super::layout::Layout;
use super::{Element, Problem, Target};

/// The most blocks that share the K of one tile.
pub(super) const MAX_SPLIT: usize = 32;

/// What a tile multiplies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Arithmetic {
    /// Exact levels by `x` as it is, in the mode `i8` too.
    Floats,
    /// Exact levels by what the kernel's mode makes of `x`: codes in `i8`, and else floats.
    #[default]
    Mode,
    /// Scaled weights by `x` as it is. They are rounded to its type, which must have 16 bits.
    Scaled,
}

/// A tile of one kernel family. Each back end's `Tile` has a case for each of its families.
pub trait Family: Display {
    /// Whether `target` has the instructions that the family needs.
    fn runs_on(&self, target: &Target) -> bool;

    /// Whether the family's templates can spell this tile for `layout`.
    fn suits(&self, layout: &Layout) -> bool;

    /// What it multiplies, which decides its error bound.
    fn arithmetic(&self) -> Arithmetic {
        Arithmetic::Mode
    }

    /// Whether it multiplies the codes of a quantized `x`, and takes nothing else.
    fn takes_codes(&self) -> bool {
        false
    }

    /// Whether it can be the product of a convolution.
    fn convolves(&self) -> bool {
        true
    }

    /// The rows and columns of the output that one block, or workgroup, computes.
    fn shape(&self) -> [usize; 2];

    /// The threads in a block.
    fn threads(&self) -> usize;

    /// The shared memory that a target must offer a block, if `x` holds `input`.
    fn shared_bytes(&self, layout: &Layout, input: Element) -> usize;

    /// The greatest split-K: 1 if a block always takes all of K.
    fn max_split(&self) -> usize {
        MAX_SPLIT
    }

    /// The tiles that cover an output of `m` by `n`.
    fn count(&self, m: usize, n: usize) -> usize {
        let [rows, columns] = self.shape();
        m.div_ceil(rows).saturating_mul(n.div_ceil(columns))
    }

    /// Whether this tile gives the right answer within the limits of the problem's device.
    fn fits(&self, problem: &Problem) -> bool {
        self.runs_on(problem.target)
            && self.suits(problem.layout)
            && self.takes_codes() == problem.has_codes()
            && (self.arithmetic() != Arithmetic::Scaled || problem.input.bytes() == 2)
            && self.shared_bytes(problem.layout, problem.input) <= problem.target.shared_bytes
    }
}

/// Reads `m16_p2` as `[16, 2]`, given `['m', 'p']`.
pub(super) fn numbers<const N: usize>(text: &str, letters: [char; N]) -> Option<[usize; N]> {
    let mut words = text.split('_');
    let numbers = letters.map(|letter| words.next()?.strip_prefix(letter)?.parse().ok());
    let numbers: Vec<usize> = numbers.into_iter().collect::<Option<_>>()?;
    numbers.try_into().ok().filter(|_| words.next().is_none())
}
