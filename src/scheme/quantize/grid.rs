//! The nearest level of each weight: the loops in which the quantizer spends its time.

use std::cell::RefCell;

use nibblesmith_dsl::ir::encoding::Encoding;
use nibblesmith_dsl::ir::numerics::QUAD;

use super::codebooks::{CodebookSearch, Scratch};
use super::lanes::{
    Floats, LANES, Lanes, ROUNDER, Words, each, for_lanes, greater, lesser, ratio, select,
};
use crate::sys::vectors::Vectors;

/// Up to this many levels, comparing all lanes with each is faster than a search in each lane.
const MAX_SCANNED: usize = 32;

const ONES: Floats = Lanes([1.0; LANES]);

pub(super) struct Grid {
    vectors: Vectors,
    /// If there are codebooks, they say which levels neighbours can have.
    pub codebooks: Option<CodebookSearch>,
    /// In rising order.
    pub levels: Vec<f32>,
    /// Each level with its code in place of its lowest byte, so that one look-up gives both.
    /// The 16 bits that remain of the level are enough to judge the loss by.
    coded_levels: Vec<f32>,
    /// Half of the widest gap between levels, unless codebooks keep weights from their nearest.
    pub half_gap: Option<f32>,
    /// Halfway between each level and the next.
    borders: Vec<f32>,
    /// Whether levels and codes are both consecutive integers.
    pub is_linear: bool,
    /// Whether the opposite of each level is one too.
    is_symmetric: bool,
}

/// Some consecutive weights of each block.
#[derive(Clone, Copy)]
pub(super) struct Group<'a> {
    pub weights: &'a [Floats],
    pub importance: Option<&'a [Floats]>,
    pub scratch: &'a RefCell<Scratch>,
}

/// The weights that a group can hold: `scale * level + offset`.
#[derive(Clone, Copy, Default)]
pub(super) struct Line {
    pub scale: Floats,
    pub offset: Floats,
}

/// Sums over a run, each term times its importance. A weight is `scale * (level + miss) + offset`,
/// so they depend on no weight's magnitude, and the error needs no subtraction.
#[derive(Clone, Copy, Default)]
pub(super) struct Moments {
    pub miss_squared: Floats,
    pub miss_level: Floats,
    pub level_squared: Floats,
    /// Only with an offset.
    pub miss: Floats,
    /// Only with an offset.
    pub level: Floats,
}

impl Line {
    #[inline(always)]
    fn at(&self, levels: &Floats) -> Floats {
        each!(l => self.scale[l] * levels[l] + self.offset[l])
    }

    /// One over the scale, but finite.
    #[inline(always)]
    fn inverse(&self) -> Floats {
        each!(l => lesser(greater(ratio(1.0, self.scale[l]), f32::MIN), f32::MAX))
    }
}

impl Moments {
    #[inline(always)]
    fn add<const OFFSET: bool>(&mut self, exact: &Floats, levels: &Floats, importance: &Floats) {
        for_lanes!(l => {
            let (level, miss, counts) = (levels[l], exact[l] - levels[l], importance[l]);
            self.miss_squared[l] += counts * miss * miss;
            self.miss_level[l] += counts * miss * level;
            self.level_squared[l] += counts * level * level;
            if OFFSET {
                self.miss[l] += counts * miss;
                self.level[l] += counts * level;
            }
        });
    }
}

impl Grid {
    pub fn new(encoding: &mut Encoding, vectors: Vectors) -> Self {
        let (codebooks, table) = (CodebookSearch::new(encoding), &encoding.levels);
        let levels = table.values.clone();
        let codes: Vec<f32> = table.patterns.iter().map(|&code| code as f32).collect();
        let counts_up = |list: &[f32]| list.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
        let is_small_integer = levels[0].fract() == 0.0 && levels[0].abs() < 65536.0;
        let coded =
            |(level, code): (&f32, &u32)| f32::from_bits(level.to_bits() & !0xff | code & 0xff);
        let half_gaps = levels.windows(2).map(|pair| 0.5 * pair[1] - 0.5 * pair[0]);
        Self {
            vectors,
            coded_levels: levels.iter().zip(&table.patterns).map(coded).collect(),
            half_gap: codebooks.is_none().then(|| half_gaps.fold(0.0, f32::max)),
            borders: levels.windows(2).map(|pair| 0.5 * pair[0] + 0.5 * pair[1]).collect(),
            is_linear: codebooks.is_none()
                && is_small_integer
                && counts_up(&levels)
                && counts_up(&codes),
            is_symmetric: levels.iter().zip(levels.iter().rev()).all(|(low, high)| *low == -high),
            codebooks,
            levels,
        }
    }

    /// The least and the greatest level.
    #[inline(always)]
    pub fn ends(&self) -> [f32; 2] {
        [self.levels[0], self.levels[self.levels.len() - 1]]
    }

    /// `inverse` is one over the scale.
    #[inline(always)]
    pub fn moments(&self, run: Group, inverse: &Floats, offset: Option<&Floats>) -> Moments {
        if let Some(codebooks) = &self.codebooks {
            return self.sum_rows(codebooks, run, inverse, offset.unwrap_or(&Floats::splat(0.0)));
        }
        match (self.is_linear, offset) {
            (true, None) => self.sum::<true, false>(run, inverse, inverse),
            (true, Some(offset)) => self.sum::<true, true>(run, inverse, offset),
            (false, None) => self.sum::<false, false>(run, inverse, inverse),
            (false, Some(offset)) => self.sum::<false, true>(run, inverse, offset),
        }
    }

    #[inline(never)]
    fn sum_rows(
        &self,
        codebooks: &CodebookSearch,
        run: Group,
        inverse: &Floats,
        offset: &Floats,
    ) -> Moments {
        let (mut sums, scratch) = (Moments::default(), &mut *run.scratch.borrow_mut());
        self.vectors.run_up_to_avx2(
            #[inline(always)]
            || {
                for first in (0..run.weights.len()).step_by(codebooks.span) {
                    self.search_span(codebooks, run, first, [inverse, offset], scratch);
                    for (at, level) in (first..).zip(&scratch.levels) {
                        let counts = run.importance.map_or(Floats::splat(1.0), |all| all[at]);
                        let exact = each!(l => (run.weights[at][l] - offset[l]) * inverse[l]);
                        sums.add::<true>(&exact, level, &counts);
                    }
                }
            },
        );
        sums
    }

    #[inline(always)]
    fn search_span(
        &self,
        codebooks: &CodebookSearch,
        run: Group,
        first: usize,
        [inverse, offset]: [&Floats; 2],
        scratch: &mut Scratch,
    ) {
        scratch.levels.resize(codebooks.span, Floats::default());
        for (exact, x) in scratch.levels.iter_mut().zip(&run.weights[first..]) {
            *exact = each!(l => (x[l] - offset[l]) * inverse[l]);
        }
        codebooks.search(self.vectors, run.importance.map(|all| &all[first..]), scratch);
    }

    #[inline(never)]
    fn sum<const LINEAR: bool, const OFFSET: bool>(
        &self,
        run: Group,
        inverse: &Floats,
        offset: &Floats,
    ) -> Moments {
        self.vectors.run_up_to_avx2(
            #[inline(always)]
            || match run.importance {
                None => {
                    self.add_up::<LINEAR, OFFSET, false>(run.weights, run.weights, inverse, offset)
                }
                Some(importance) => {
                    self.add_up::<LINEAR, OFFSET, true>(run.weights, importance, inverse, offset)
                }
            },
        )
    }

    #[inline(always)]
    fn add_up<const LINEAR: bool, const OFFSET: bool, const WEIGHTED: bool>(
        &self,
        weights: &[Floats],
        importance: &[Floats],
        inverse: &Floats,
        offset: &Floats,
    ) -> Moments {
        let (mut sums, ends) = (Moments::default(), self.ends());
        // The sums are the same for a weight's magnitude, which needs only half of the levels.
        let is_folded = !LINEAR && !OFFSET && self.is_symmetric;
        let (first, mask) = if is_folded { (self.levels.len() / 2, !0 >> 1) } else { (0, !0) };
        for (x, importance) in weights.iter().zip(importance) {
            let exact = each!(l => if OFFSET { x[l] - offset[l] } else { x[l] } * inverse[l]);
            let exact = each!(l => f32::from_bits(exact[l].to_bits() & mask));
            let levels = match LINEAR {
                true => each!(l => rounded(exact[l], ends) - ROUNDER),
                false => look_up(&self.borders[first..], &exact, &self.levels[first..]),
            };
            sums.add::<OFFSET>(&exact, &levels, if WEIGHTED { importance } else { &ONES });
        }
        sums
    }

    /// Writes the codes of each four weights to the bytes of a word, or each codebook index to one.
    /// On the way it folds `step(state, weight, decoded)` over the run; `step` must be inlined.
    #[inline(always)]
    pub fn codes<T>(
        &self,
        run: Group,
        line: &Line,
        words: &mut [Words],
        state: T,
        step: impl FnMut(T, &Floats, &Floats) -> T,
    ) -> T {
        self.vectors.run_up_to_avx2(
            #[inline(always)]
            || match &self.codebooks {
                Some(codebooks) => self.pick_rows(codebooks, run, line, words, state, step),
                None if self.is_linear => {
                    self.round::<true, T>(run.weights, line, words, state, step)
                }
                None => self.round::<false, T>(run.weights, line, words, state, step),
            },
        )
    }

    #[inline(always)]
    fn pick_rows<T>(
        &self,
        codebooks: &CodebookSearch,
        run: Group,
        line: &Line,
        mut words: &mut [Words],
        mut state: T,
        mut step: impl FnMut(T, &Floats, &Floats) -> T,
    ) -> T {
        let scratch = &mut *run.scratch.borrow_mut();
        for first in (0..run.weights.len()).step_by(codebooks.span) {
            self.search_span(codebooks, run, first, [&line.inverse(), &line.offset], scratch);
            words = codebooks.indices(scratch, words);
            for (x, levels) in run.weights[first..].iter().zip(&scratch.levels) {
                state = step(state, x, &line.at(levels));
            }
        }
        state
    }

    #[inline(always)]
    fn round<const LINEAR: bool, T>(
        &self,
        weights: &[Floats],
        line: &Line,
        quads: &mut [Words],
        mut state: T,
        mut step: impl FnMut(T, &Floats, &Floats) -> T,
    ) -> T {
        let (ends, inverse, line) = (self.ends(), line.inverse(), *line);
        let code_of_zero = self.coded_levels[0].to_bits().wrapping_sub(ends[0] as i32 as u32);
        for (weights, quad) in weights.as_chunks::<QUAD>().0.iter().zip(quads) {
            let mut word = Words::splat(0);
            for x in weights {
                let exact = each!(l => (x[l] - line.offset[l]) * inverse[l]);
                // Only the lowest byte of a code counts.
                let (codes, levels) = if LINEAR {
                    let nearest = each!(l => rounded(exact[l], ends));
                    let codes = each!(l => nearest[l].to_bits().wrapping_add(code_of_zero));
                    (codes, each!(l => nearest[l] - ROUNDER))
                } else {
                    let nearest = look_up(&self.borders, &exact, &self.coded_levels);
                    let codes = each!(l => nearest[l].to_bits());
                    (codes, each!(l => f32::from_bits(codes[l] & !0xff)))
                };
                word = each!(l => word[l] >> 8 | codes[l] << 24);
                state = step(state, x, &line.at(&levels));
            }
            *quad = word;
        }
        state
    }
}

/// The entry of `results` for the level that is nearest in each lane.
#[inline(always)]
fn look_up(borders: &[f32], exact: &Floats, results: &[f32]) -> Floats {
    if results.len() > MAX_SCANNED {
        return search(borders, *exact, results);
    }
    let mut nearest = Floats::splat(results[0]);
    for (&border, &result) in borders.iter().zip(&results[1..]) {
        nearest = each!(l => select(exact[l] > border, result, nearest[l]));
    }
    nearest
}

#[inline(never)]
fn search(borders: &[f32], exact: Floats, results: &[f32]) -> Floats {
    each!(l => results[borders.partition_point(|&border| exact[l] > border)])
}

/// The nearest integer between the ends, plus [`ROUNDER`].
#[inline(always)]
fn rounded(exact: f32, [least, most]: [f32; 2]) -> f32 {
    lesser(greater(exact, least), most) + ROUNDER
}
