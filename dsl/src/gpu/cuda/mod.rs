//! The CUDA kernel families, and which of them runs if nothing was tuned.

mod books;
mod feed;
mod gemv;
mod imma;
mod mma;
mod scaling;
mod wgmma;

use std::collections::HashSet;
use std::fmt::{self, Display};

pub use books::SharedBook;
pub use feed::{Dots, Feed};
pub use gemv::Gemv;
pub use imma::Imma;
pub use mma::{MMA_ROWS, Mma, Operands};
pub use scaling::Scaling;
pub use wgmma::Wgmma;

use super::layout::Layout;
use super::{Arithmetic, Contender, Family, Problem};
use crate::ir::signature::Mode;

/// The first compute capability with `cp.async`, and with `bf16` on tensor cores. Every CUDA
/// source needs it.
pub const OLDEST_CAPABILITY: u32 = 80;

/// The contenders that are defaults wherever they have a guess, the earlier first. List one here
/// once `verify` has passed on a GPU, and a sweep has shown it to be faster.
const DEFAULTS: &[Contender] = &[];

/// The body of each family that can serve `layout`. A tile is only constants in front of it, so a
/// lock file that is read at run time can choose any.
pub(super) fn bodies(layout: &Layout) -> Vec<String> {
    let for_codes = (layout.signature.mode() == Mode::Quantized).then_some(Imma::BODY);
    [Gemv::BODY, Mma::BODY, Mma::SCALED_BODY, Wgmma::BODY]
        .into_iter()
        .chain(for_codes)
        .map(String::from)
        .collect()
}

/// What is compiled: a kernel family, with its sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tile {
    /// For one or two rows of activations.
    Gemv(Gemv),
    /// For more rows, on tensor cores.
    Mma(Mma),
    /// For 16-bit activations on Hopper.
    Wgmma(Wgmma),
    /// For the codes of quantized activations, on integer tensor cores.
    Imma(Imma),
}

/// A tile and how it is launched. Written `matvec_m1_p1_w4` or `mma_m16_p2_w4_s4_k2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Config {
    /// The kernel.
    pub tile: Tile,
    /// Split-K: the most blocks that share the K of one tile.
    pub split: usize,
}

impl Tile {
    /// The tile, as its family describes it.
    pub fn family(&self) -> &dyn Family {
        match self {
            Self::Gemv(tile) => tile,
            Self::Mma(tile) => tile,
            Self::Wgmma(tile) => tile,
            Self::Imma(tile) => tile,
        }
    }

    /// Whether its `multiply` can read `x` itself.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Gemv(Gemv { feed, .. }) | Self::Mma(Mma { feed, .. }) if feed.is_direct)
    }

    /// Its kind, if it is a contender.
    pub(super) fn contender(self) -> Option<Contender> {
        let is_scaled = self.family().arithmetic() == Arithmetic::Scaled;
        match (self, self.is_direct(), is_scaled) {
            (Self::Gemv(_), true, _) => Some(Contender::DirectGemv),
            (Self::Mma(_), true, false) => Some(Contender::DirectMma),
            (Self::Mma(_), true, true) => Some(Contender::ScaledDirectMma),
            (Self::Mma(_), false, true) => Some(Contender::ScaledMma),
            (Self::Wgmma(_), ..) => Some(Contender::Wgmma),
            _ => None,
        }
    }

    /// The name of its family's body.
    pub fn body(self) -> &'static str {
        match self {
            Self::Gemv(_) => Gemv::BODY,
            Self::Mma(tile) if tile.is_scaled() => Mma::SCALED_BODY,
            Self::Mma(_) => Mma::BODY,
            Self::Wgmma(_) => Wgmma::BODY,
            Self::Imma(_) => Imma::BODY,
        }
    }
}

impl Config {
    /// The chunks that each block takes, and the blocks that this leaves for a tile.
    pub fn slices(self, chunks: usize) -> (usize, usize) {
        let each = chunks.div_ceil(self.split).max(1);
        (each, chunks.div_ceil(each).max(1))
    }

    pub(super) fn default_for(problem: &Problem, accepts: fn(&dyn Family) -> bool) -> Self {
        if problem.has_codes() {
            return Imma::default_for(problem);
        }
        let mut guesses = DEFAULTS.iter().filter_map(|&kind| Self::guess(kind, problem));
        guesses.find(|config| accepts(config.tile.family())).unwrap_or_else(|| {
            // From the tile of 16 rows on, converting and scaling integer sums costs more than
            // activations of 16 bits do.
            let takes_floats = problem.shape[0] > MMA_ROWS && problem.input.bytes() == 2;
            let floats = feed::on_floats(problem.layout);
            Self::timed_for(problem, if takes_floats { floats } else { Arithmetic::Mode })
        })
    }

    /// What should be fastest of this kind, if it suits the problem. Nothing has timed it.
    pub(super) fn guess(kind: Contender, problem: &Problem) -> Option<Self> {
        let m = problem.shape[0];
        match kind {
            Contender::DirectGemv if Gemv::is_for(problem) => Gemv::direct_for(problem),
            Contender::DirectMma if m <= 16 => {
                Mma::direct_for(problem, feed::on_floats(problem.layout))
            }
            Contender::ScaledDirectMma if m <= 16 => Mma::direct_for(problem, Arithmetic::Scaled),
            Contender::Wgmma => Wgmma::candidates(problem).first().copied(),
            Contender::ScaledMma if m > MMA_ROWS => Mma::scaled_for(problem),
            _ => None,
        }
    }

    /// The families' rules come from timing every candidate on an H200.
    fn timed_for(problem: &Problem, arithmetic: Arithmetic) -> Self {
        let is_narrow =
            Gemv::is_for(problem) && (problem.shape[0] == 1 || arithmetic == Arithmetic::Mode);
        let mma = if is_narrow { None } else { Mma::default_for(problem, arithmetic) };
        mma.unwrap_or_else(|| Gemv::default_for(problem, arithmetic))
    }

    /// The most promising of each kind and arithmetic come first.
    pub(super) fn candidates(problem: &Problem) -> Vec<Self> {
        if problem.has_codes() {
            return Imma::candidates(problem);
        }
        let rows = problem.shape[0].min(64).next_power_of_two();
        let mut exact = vec![Arithmetic::Mode, feed::on_floats(problem.layout)];
        exact.dedup();
        let mut configs =
            Vec::from_iter(Contender::ALL.iter().filter_map(|&kind| Self::guess(kind, problem)));
        configs.extend(exact.iter().map(|&arithmetic| Self::timed_for(problem, arithmetic)));
        for arithmetic in exact {
            configs.extend(Gemv::candidates(rows, arithmetic));
            configs.extend(Mma::candidates(problem, Feed::prepared(arithmetic)));
            configs.extend(Mma::candidates(problem, Feed::direct(arithmetic)));
        }
        configs.extend(Wgmma::candidates(problem));
        configs.extend(Mma::candidates(problem, Feed::prepared(Arithmetic::Scaled)));
        configs.extend(Mma::candidates(problem, Feed::direct(Arithmetic::Scaled)));
        let mut seen = HashSet::new();
        configs.retain(|config| seen.insert(*config));
        configs
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        [Gemv::parse, Mma::parse, Wgmma::parse, Imma::parse]
            .into_iter()
            .find_map(|parse| parse(text))
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.family().fmt(f)
    }
}

impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.tile.fmt(f)?;
        if self.tile.family().max_split() > 1 { write!(f, "_k{}", self.split) } else { Ok(()) }
    }
}
