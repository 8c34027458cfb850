//! The nearest level of each weight: the loops in which the quantizer spends its time.

use std::cell::RefCell;

use nibblesmith_dsl::ir::encoding::Encoding;
use nibblesmith_dsl::ir::numerics::QUAD;

use super::codebooks::{CodebookSearch, Scratch};
use super::indices::IndexSearch;
use super::lanes::{Floats, LANES, Lanes, ROUNDER, Words, each, for_lanes, greater, lesser, ratio};
use super::parities::ParitySearch;
use super::steps::{Steps, level};
use crate::sys::vectors::Vectors;

const ONES: Floats = Lanes([1.0; LANES]);

pub(super) struct Grid {
    vectors: Vectors,
    /// If there are codebooks, they say which levels neighbours can have.
    pub codebooks: Option<CodebookSearch>,
    /// So do a computed codebook, and parities.
    pub indices: Option<IndexSearch>,
    parities: Option<ParitySearch>,
    /// In rising order.
    pub levels: Vec<f32>,
    steps: Steps,
    /// Half of the widest gap between levels, unless codebooks or parities keep weights from their nearest.
    pub half_gap: Option<f32>,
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
        let (levels, parities) = (table.values.clone(), ParitySearch::new(encoding));
        let indices = IndexSearch::new(encoding);
        let is_free = codebooks.is_none() && indices.is_none() && parities.is_none();
        let codes: Vec<f32> = table.patterns.iter().map(|&code| code as f32).collect();
        let counts_up = |list: &[f32]| list.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
        let is_small_integer = levels[0].fract() == 0.0 && levels[0].abs() < 65536.0;
        let half_gaps = levels.windows(2).map(|pair| 0.5 * pair[1] - 0.5 * pair[0]);
        Self {
            vectors,
            steps: Steps::new(table, |_| true),
            half_gap: is_free.then(|| half_gaps.fold(0.0, f32::max)),
            is_linear: is_free && is_small_integer && counts_up(&levels) && counts_up(&codes),
            is_symmetric: levels.iter().zip(levels.iter().rev()).all(|(low, high)| *low == -high),
            codebooks,
            indices,
            parities,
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
        if let Some(span) = self.span() {
            return self.sum_spans(span, run, inverse, offset.unwrap_or(&Floats::splat(0.0)));
        }
        match (self.is_linear, offset) {
            (true, None) => self.sum::<true, false>(run, inverse, inverse),
            (true, Some(offset)) => self.sum::<true, true>(run, inverse, offset),
            (false, None) => self.sum::<false, false>(run, inverse, inverse),
            (false, Some(offset)) => self.sum::<false, true>(run, inverse, offset),
        }
    }

    /// The weights that are rounded together, if there are several.
    #[inline(always)]
    pub fn span(&self) -> Option<usize> {
        let rows =
            self.codebooks.as_ref().map(|it| it.span).or(self.indices.as_ref().map(|it| it.span));
        rows.or(self.parities.as_ref().map(|it| it.span))
    }

    #[inline(never)]
    fn sum_spans(&self, span: usize, run: Group, inverse: &Floats, offset: &Floats) -> Moments {
        let (mut sums, scratch) = (Moments::default(), &mut *run.scratch.borrow_mut());
        self.vectors.run_up_to_avx2(
            #[inline(always)]
            || {
                for first in (0..run.weights.len()).step_by(span) {
                    self.search_span(span, run, first, [inverse, offset], scratch);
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

    /// Leaves the levels in `scratch`. Under parities they are coded, which moves them very little.
    #[inline(always)]
    fn search_span(
        &self,
        span: usize,
        run: Group,
        first: usize,
        [inverse, offset]: [&Floats; 2],
        scratch: &mut Scratch,
    ) {
        scratch.levels.resize(span, Floats::default());
        for (exact, x) in scratch.levels.iter_mut().zip(&run.weights[first..]) {
            *exact = each!(l => (x[l] - offset[l]) * inverse[l]);
        }
        let importance = run.importance.map(|all| &all[first..]);
        if let Some(codebooks) = &self.codebooks {
            codebooks.search(self.vectors, importance, scratch);
        } else if let Some(indices) = &self.indices {
            indices.search(self.vectors, importance, scratch);
        } else if let Some(parities) = &self.parities {
            parities.round(self.vectors, &self.steps, importance, &mut scratch.levels);
        }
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
                false => self.steps.nearest(first, &exact),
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
            || match self.span() {
                Some(span) => self.round_spans(span, run, line, words, state, step),
                None if self.is_linear => {
                    self.round::<true, T>(run.weights, line, words, state, step)
                }
                None => self.round::<false, T>(run.weights, line, words, state, step),
            },
        )
    }

    #[inline(always)]
    fn round_spans<T>(
        &self,
        span: usize,
        run: Group,
        line: &Line,
        mut words: &mut [Words],
        mut state: T,
        mut step: impl FnMut(T, &Floats, &Floats) -> T,
    ) -> T {
        let scratch = &mut *run.scratch.borrow_mut();
        for first in (0..run.weights.len()).step_by(span) {
            self.search_span(span, run, first, [&line.inverse(), &line.offset], scratch);
            words = match &self.codebooks {
                Some(codebooks) => codebooks.indices(scratch, words),
                None if self.indices.is_some() => {
                    let (own, rest) = words.split_at_mut(scratch.indices.len());
                    own.copy_from_slice(&scratch.indices);
                    rest
                }
                None => take_codes(&mut scratch.levels, words),
            };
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
        let code_of_zero = self.steps.coded_levels[0].to_bits().wrapping_sub(ends[0] as i32 as u32);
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
                    let nearest = self.steps.coded(&exact);
                    (each!(l => nearest[l].to_bits()), each!(l => level(nearest[l])))
                };
                word = each!(l => word[l] >> 8 | codes[l] << 24);
                state = step(state, x, &line.at(&levels));
            }
            *quad = word;
        }
        state
    }
}

/// Moves the codes out of coded levels, four to a word. Returns the rest of `quads`.
#[inline(never)]
fn take_codes<'a>(coded: &mut [Floats], quads: &'a mut [Words]) -> &'a mut [Words] {
    let (own, rest) = quads.split_at_mut(coded.len() / QUAD);
    for (quad, coded) in own.iter_mut().zip(coded.as_chunks_mut::<QUAD>().0) {
        for one in coded {
            *quad = each!(l => quad[l] >> 8 | one[l].to_bits() << 24);
            *one = each!(l => level(one[l]));
        }
    }
    rest
}

/// The nearest integer between the ends, plus [`ROUNDER`].
#[inline(always)]
fn rounded(exact: f32, [least, most]: [f32; 2]) -> f32 {
    lesser(greater(exact, least), most) + ROUNDER
}
