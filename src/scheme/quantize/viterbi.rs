//! The ring of a trellis whose windows give the levels that are nearest to a tile's weights.
//!
//! Weights are taken from the last window of the ring to the first. Then a state is the one before,
//! shifted left, with new bits below. What it keeps of that one is its *overlap*. Viterbi's algorithm
//! finds, weight by weight, the cheapest way to each overlap.

use nibblesmith_dsl::ir::numerics::computed::BATCH;
use nibblesmith_dsl::ir::numerics::{Computed, Numerics};

use super::lanes::{LANES, Lanes, for_lanes};
use crate::Result;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::vectors::Vectors;

/// A ring must end in the overlap that it starts with. That is taken from a search of this many
/// weights on either side of the seam, beyond which a path has forgotten how it began.
const SEAM: usize = 48;

/// The cost of a start that is ruled out, and of one that is not. A path's last bits say how it was
/// reached, and must not make a subnormal.
const NEVER: f32 = 1e30;
const FREE: f32 = 1e-20;

const SEARCH: &str = "the search of a trellis";

pub(crate) struct Viterbi {
    vectors: Vectors,
    /// The level of each state.
    levels: Vec<f32>,
    /// The bits that each weight adds, and those of an overlap.
    width: usize,
    overlap_bits: usize,
}

/// A weight in units of the levels, and what its squared error counts for: at most 1.
#[derive(Clone, Copy, Default)]
pub(crate) struct Target {
    pub level: f32,
    pub importance: f32,
}

/// The memory of one thread.
pub(crate) struct Paths {
    /// The cost of each overlap, before and after a weight. Each has a vector to spare.
    costs: [Vec<f32>; 2],
    /// For each weight and each overlap after it, the other bits of the best state.
    choices: Vec<u8>,
    states: Vec<usize>,
}

impl Viterbi {
    /// For numerics whose decoding is `computed`, with `width` new bits for each weight.
    pub fn new(
        numerics: &Numerics,
        computed: &Computed,
        width: usize,
        vectors: Vectors,
    ) -> Result<Self> {
        let overlap_bits = computed.state_bits as usize - width;
        ensure!(
            1 << overlap_bits >= LANES && computed.state_bits >= BATCH.ilog2(),
            Unsupported,
            "it can be read but not written: the windows of its trellis overlap by {overlap_bits} bits, \
             and the quantizer needs {}",
            LANES.ilog2()
        );
        let mut levels = memory::reserved(1 << computed.state_bits, SEARCH)?;
        for first in (0..1 << computed.state_bits).step_by(BATCH) {
            let states: [u32; BATCH] = std::array::from_fn(|at| first + at as u32);
            levels.extend(computed.outputs(&states, 0).map(|code| numerics.level(code)));
        }
        Ok(Self { vectors, levels, width, overlap_bits })
    }

    /// The level of each state.
    pub fn levels(&self) -> &[f32] {
        &self.levels
    }

    /// Room to search rings of so many weights.
    pub fn paths(&self, weights: usize) -> Result<Paths> {
        let costs = || memory::zeroed((1 << self.overlap_bits) + LANES, SEARCH);
        let choices = memory::zeroed(weights << self.overlap_bits, SEARCH)?;
        Ok(Paths { costs: [costs()?, costs()?], choices, states: Vec::new() })
    }

    /// `targets` are in the order of their windows. Returns the state of each. Their lowest `width`
    /// bits, end to end, are the ring from the first window on.
    pub fn search(&self, targets: &[Target], paths: &mut Paths) -> Vec<usize> {
        let backwards = Vec::from_iter(targets.iter().rev().copied());
        let side = SEAM.min(backwards.len() / 2);
        let seam = [&backwards[backwards.len() - side..], &backwards[..side]].concat();
        self.best_path(&seam, None, paths);
        self.best_path(&backwards, Some(paths.states[side] >> self.width), paths);
        paths.states.iter().rev().copied().collect()
    }

    /// Leaves the state of each weight in `paths`. With `ends`, the path has that overlap at both.
    fn best_path(&self, targets: &[Target], ends: Option<usize>, paths: &mut Paths) {
        let (overlaps, Paths { costs: [before, after], choices, states }) =
            (1 << self.overlap_bits, paths);
        before.fill(if ends.is_some() { NEVER } else { FREE });
        before[ends.unwrap_or(0)] = FREE;
        for (&target, choices) in targets.iter().zip(choices.chunks_exact_mut(overlaps)) {
            self.vectors.run(
                #[inline(always)]
                || match self.width {
                    1 => self.advance::<1>(target, before, after, choices),
                    2 => self.advance::<2>(target, before, after, choices),
                    3 => self.advance::<3>(target, before, after, choices),
                    _ => self.advance::<4>(target, before, after, choices),
                },
            );
            std::mem::swap(before, after);
        }
        let cheapest = || (0..overlaps).min_by_key(|&overlap| before[overlap].to_bits());
        let mut overlap = ends.or_else(cheapest).unwrap_or(0);
        states.resize(targets.len(), 0);
        for (at, state) in states.iter_mut().enumerate().rev() {
            *state = usize::from(choices[at * overlaps + overlap]) << self.overlap_bits | overlap;
            overlap = *state >> self.width;
        }
    }

    /// One weight. Every `1 << SHARING` neighbouring lanes come from the same overlap.
    #[inline(always)]
    fn advance<const SHARING: usize>(
        &self,
        target: Target,
        before: &[f32],
        after: &mut [f32],
        choices: &mut [u8],
    ) {
        let (Target { level, importance }, mask) = (target, (1 << self.width) - 1);
        let outputs =
            after.as_chunks_mut::<LANES>().0.iter_mut().zip(choices.as_chunks_mut::<LANES>().0);
        for (vector, (after, choices)) in outputs.enumerate() {
            // Positive floats are in the order of their bits, the last of which hold the choice.
            let (mut least, mut choice) = (Lanes::splat(i32::MAX), 0);
            while choice <= mask {
                let first = (choice as usize) << self.overlap_bits | (vector * LANES);
                let levels: &[f32; LANES] =
                    self.levels[first..].first_chunk().expect("they are whole vectors");
                let before: &[f32; LANES] =
                    before[first >> self.width..].first_chunk().expect("one is spare");
                for_lanes!(l => {
                    let miss = levels[l] - level;
                    let cost = (before[l >> SHARING] + importance * miss * miss).to_bits() as i32 & !mask | choice;
                    least.0[l] = if cost < least.0[l] { cost } else { least.0[l] };
                });
                choice += 1;
            }
            for_lanes!(l => {
                after[l] = f32::from_bits(least.0[l] as u32);
                choices[l] = (least.0[l] & mask) as u8;
            });
        }
    }
}
