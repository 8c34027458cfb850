//! The nearest rows of a scheme's codebooks.
//!
//! The codebooks are searched one after another, the most regular first, each as if the later ones
//! could give every weight its best entry. So signs are settled before the grid that they negate.
//!
//! Every row is tried, at about one operation each: rows have few different halves, whose costs are
//! worked out first, and among the rows with one first half only the best second half matters.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat_n;

use nibblesmith_dsl::gcd;
use nibblesmith_dsl::ir::encoding::{CodeWriter, CodebookWriter, Encoding, Parameter};
use nibblesmith_dsl::ir::numerics::Codebook;

use super::lanes::{Floats, Lanes, Words, each, for_lanes, greater, lesser, select};
use crate::Result;
use crate::sys::error::ensure;
use crate::sys::vectors::Vectors;

/// Added to each cost, so that a half's number in its last bits makes no subnormal.
const LEAST_COST: f32 = 1e-20;

pub(super) struct CodebookSearch {
    /// The least run of weights that is whole rows of every codebook.
    pub span: usize,
    /// About how many levels the bits of the indices would give a weight of its own.
    pub choices: f32,
    /// The least and the greatest level that all weights of a span can have at once, or else 0.
    pub flat: [f32; 2],
    stages: Vec<Stage>,
    /// The level of each combination of digits, that of the first stage counting most.
    levels: Vec<f32>,
    /// Weights further from 0 pick the same rows, and would only drown the others' costs.
    reach: f32,
}

/// One codebook. Its digits number the entries that occur in it.
struct Stage {
    codebook: usize,
    dimension: usize,
    entries: Vec<u8>,
    /// For both sides of a row, the digits of each half that occurs there.
    halves: [Vec<u8>; 2],
    /// The bits that number a half.
    mask: u32,
    /// Lists of first and second halves that make a row in every pairing.
    rectangles: Vec<[Vec<u32>; 2]>,
    /// For each first half, its second halves in rising order, and the indices of those rows.
    seconds: Vec<Vec<u32>>,
    indices: Vec<Vec<u32>>,
}

#[derive(Default)]
pub(super) struct Scratch {
    /// For each weight, the cost of each combination of the digits that are still open.
    costs: Vec<Floats>,
    /// For each weight of a half, the least cost of each digit.
    digits: Vec<Floats>,
    /// The cost of each half, with its number in the last bits.
    halves: [Vec<Lanes<i32>>; 2],
    /// The digits of each weight so far.
    combinations: Vec<Words>,
    /// The halves of each row of each stage.
    rows: Vec<[Words; 2]>,
    /// The level of each weight.
    pub levels: Vec<Floats>,
    /// For a computed codebook: the best indices of a span, and those of one lane that are being tried.
    pub indices: Vec<Words>,
    pub found: Vec<u32>,
}

/// Checks that the scheme `name` can be quantized to these codebooks.
pub(super) fn check(
    name: &str,
    codebooks: &[CodebookWriter],
    levels: &[f32],
    parameters: &[Parameter],
) -> Result<()> {
    ensure!(
        levels.iter().all(|level| level.is_finite()),
        "a codebook of {name} has a level that is not finite"
    );
    ensure!(
        codebooks.iter().all(|CodebookWriter { codebook, .. }| {
            parameters.iter().all(|parameter| parameter.group.is_multiple_of(codebook.dimension))
        }),
        "a factor of {name} changes within a row of its codebook"
    );
    Ok(())
}

impl CodebookSearch {
    /// `None` if the scheme stores its codes. Otherwise `encoding.codes` becomes the places of the
    /// indices, in the order of [`indices`](Self::indices).
    pub fn new(encoding: &mut Encoding) -> Option<Self> {
        let CodeWriter::Codebooks(codebooks, map) = &encoding.writer else { return None };
        let dimensions = codebooks.iter().map(|stored| stored.codebook.dimension);
        let span = dimensions.reduce(|a, b| a / gcd(a, b) * b)?;
        let mut stages: Vec<Stage> = codebooks.iter().enumerate().map(Stage::new).collect();
        nibblesmith_dsl::sort_by_key(&mut stages, |stage| stage.rectangles.len());

        let (mut codes, mut flat_codes) = (vec![0], vec![0]);
        for stage in &stages {
            let shift: u32 =
                codebooks[..stage.codebook].iter().map(|stored| stored.codebook.width).sum();
            let extended = |codes: &[u8], entries: &[u8]| -> Vec<u8> {
                let with_each = |&code| entries.iter().map(move |&entry| code | entry << shift);
                codes.iter().flat_map(with_each).collect()
            };
            codes = extended(&codes, &stage.entries);
            flat_codes = extended(&flat_codes, &flat_entries(&codebooks[stage.codebook].codebook));
        }
        let level = |&code: &u8| map[usize::from(code)];
        let levels: Vec<f32> = codes.iter().map(level).collect();
        let flat = [lesser, greater].map(|end| flat_codes.iter().map(level).fold(0.0, end));
        for first in (0..encoding.block).step_by(span) {
            for &Stage { codebook, dimension, .. } in &stages {
                let rows = first / dimension..(first + span) / dimension;
                encoding.codes.extend_from_slice(&codebooks[codebook].indices[rows]);
            }
        }
        let bits = codebooks.iter().map(|CodebookWriter { codebook, .. }| {
            codebook.index_bits as f32 / codebook.dimension as f32
        });
        let peak = encoding.levels.values.iter().fold(0.0, |peak, level| level.abs().max(peak));
        // Not `exp2`, whose last bit differs between platforms.
        let bits: f32 = bits.sum();
        let choices = (1 << bits as u32) as f32 * (1.0 + bits.fract());
        Some(Self { span, choices, flat, stages, levels, reach: 8.0 * peak })
    }

    /// Finds the rows for a span of weights, which `scratch.levels` holds in units of their scale.
    /// It leaves their levels there.
    #[inline(never)]
    pub fn search(&self, vectors: Vectors, importance: Option<&[Floats]>, scratch: &mut Scratch) {
        let all = self.levels.len();
        scratch.costs.resize(self.span * all, Floats::default());
        scratch.combinations.clear();
        scratch.combinations.resize(self.span, Words::default());
        scratch.rows.clear();
        vectors.run_up_to_avx2(
            #[inline(always)]
            || {
                for (weight, costs) in scratch.costs.chunks_exact_mut(all).enumerate() {
                    let exact = &scratch.levels[weight];
                    let exact = each!(l => lesser(greater(exact[l], -self.reach), self.reach));
                    let counts = importance.map_or(Floats::splat(1.0), |all| all[weight]);
                    for (cost, &level) in costs.iter_mut().zip(&self.levels) {
                        let miss = each!(l => exact[l] - level);
                        *cost =
                            each!(l => lesser(counts[l] * miss[l] * miss[l], 1e30) + LEAST_COST);
                    }
                }
                let mut later = all;
                for stage in &self.stages {
                    later /= stage.entries.len();
                    for first in (0..self.span).step_by(stage.dimension) {
                        stage.cost_halves(first, all, later, scratch);
                        let row = stage.nearest(&scratch.halves);
                        stage.settle(&row, first, all, later, scratch);
                        scratch.rows.push(row);
                    }
                }
                for (level, digits) in scratch.levels.iter_mut().zip(&scratch.combinations) {
                    *level = each!(l => self.levels[digits[l] as usize]);
                }
            },
        );
    }

    /// Writes the indices of the last search, and returns the rest of `out`.
    pub fn indices<'a>(&self, scratch: &Scratch, out: &'a mut [Words]) -> &'a mut [Words] {
        let stages =
            self.stages.iter().flat_map(|stage| repeat_n(stage, self.span / stage.dimension));
        let (indices, rest) = out.split_at_mut(scratch.rows.len());
        let rows = scratch.rows.iter().zip(stages);
        for (index, ([first, second], stage)) in indices.iter_mut().zip(rows) {
            *index = each!(l => stage.index(first[l] as usize, second[l]));
        }
        rest
    }
}

/// The entries that fill a whole row.
fn flat_entries(codebook: &Codebook) -> Vec<u8> {
    let rows = codebook.entries.chunks(codebook.dimension);
    let flat = rows.filter(|row| row.iter().all(|entry| *entry == row[0])).map(|row| row[0]);
    BTreeSet::from_iter(flat).into_iter().collect()
}

impl Stage {
    fn new((number, CodebookWriter { codebook, .. }): (usize, &CodebookWriter)) -> Self {
        let entries: Vec<u8> = (0..=u8::MAX >> (8 - codebook.width))
            .filter(|entry| codebook.entries.contains(entry))
            .collect();
        let digit = |entry: &u8| entries.partition_point(|other| other < entry) as u8;
        let (mut halves, mut numbers) =
            (<[Vec<u8>; 2]>::default(), <[BTreeMap<_, _>; 2]>::default());
        let mut rows = BTreeMap::new();
        for (index, row) in (0..).zip(codebook.entries.chunks(codebook.dimension)) {
            let pair = [0, 1].map(|side| {
                let half = &row[side * row.len() / 2..][..row.len() / 2];
                let next = numbers[side].len() as u32;
                *numbers[side].entry(half).or_insert_with(|| {
                    halves[side].extend(half.iter().map(digit));
                    next
                })
            });
            rows.entry(pair).or_insert(index);
        }
        let mut seconds = vec![Vec::new(); numbers[0].len()];
        let mut indices = seconds.clone();
        for ([first, second], index) in rows {
            seconds[first as usize].push(second);
            indices[first as usize].push(index);
        }
        let mut firsts = BTreeMap::<Vec<u32>, Vec<u32>>::new();
        for (first, list) in (0..).zip(&seconds) {
            firsts.entry(list.clone()).or_default().push(first);
        }
        Self {
            codebook: number,
            dimension: codebook.dimension,
            entries,
            halves,
            mask: numbers[0].len().max(numbers[1].len()).next_power_of_two() as u32 - 1,
            rectangles: firsts.into_iter().map(|(seconds, firsts)| [firsts, seconds]).collect(),
            seconds,
            indices,
        }
    }

    fn index(&self, first: usize, second: u32) -> u32 {
        self.indices[first][self.seconds[first].partition_point(|&other| other < second)]
    }

    /// For the row from weight `first` on. Each weight has room for `all` costs, and each of its
    /// digits here has `later` of them.
    #[inline(always)]
    fn cost_halves(&self, first: usize, all: usize, later: usize, scratch: &mut Scratch) {
        let (length, base) = (self.dimension / 2, self.entries.len());
        scratch.digits.resize(scratch.digits.len().max(length * base), Floats::default());
        for (side, (halves, out)) in self.halves.iter().zip(&mut scratch.halves).enumerate() {
            let weights = scratch.costs[(first + side * length) * all..].chunks_exact(all);
            for (digits, costs) in scratch.digits.chunks_exact_mut(base).zip(weights).take(length) {
                for (digit, costs) in digits.iter_mut().zip(costs.chunks_exact(later)) {
                    let mut least = costs[0];
                    for cost in &costs[1..] {
                        least = each!(l => lesser(cost[l], least[l]));
                    }
                    *digit = least;
                }
            }
            out.resize(out.len().max(self.mask as usize + 1), Lanes::default());
            // The usual lengths get unrolled loops.
            match length {
                2 => self.add_up(halves, 2, &scratch.digits, out),
                4 => self.add_up(halves, 4, &scratch.digits, out),
                _ => self.add_up(halves, length, &scratch.digits, out),
            }
        }
    }

    #[inline(always)]
    fn add_up(&self, halves: &[u8], length: usize, digits: &[Floats], out: &mut [Lanes<i32>]) {
        let (base, mask) = (self.entries.len(), self.mask);
        for ((number, half), out) in (0..).zip(halves.chunks_exact(length)).zip(out) {
            let mut sum = digits[usize::from(half[0])];
            for place in 1..length {
                let cost = &digits[place * base + usize::from(half[place])];
                sum = each!(l => sum[l] + cost[l]);
            }
            *out = each!(l => (sum[l].to_bits() & !mask | number) as i32);
        }
    }

    /// The halves of the cheapest row.
    #[inline(always)]
    fn nearest(&self, halves: &[Vec<Lanes<i32>>; 2]) -> [Words; 2] {
        let (mut least, mut best) = (Floats::splat(f32::INFINITY), [Words::default(); 2]);
        let halves = [&halves[0][..], &halves[1][..]];
        for [firsts, seconds] in &self.rectangles {
            let (first, second) = (cheapest(halves[0], firsts), cheapest(halves[1], seconds));
            for_lanes!(l => {
                let cost = f32::from_bits(first[l]) + f32::from_bits(second[l]);
                let is_better = cost < least[l];
                least[l] = lesser(cost, least[l]);
                best[0][l] = select(is_better, first[l], best[0][l]);
                best[1][l] = select(is_better, second[l], best[1][l]);
            });
        }
        [each!(l => best[0][l] & self.mask), each!(l => best[1][l] & self.mask)]
    }

    /// Gives the weights the digits of `row`, and keeps only the costs that go with them.
    #[inline(always)]
    fn settle(
        &self,
        row: &[Words; 2],
        first: usize,
        all: usize,
        later: usize,
        scratch: &mut Scratch,
    ) {
        let (length, base) = (self.dimension / 2, self.entries.len());
        for place in 0..self.dimension {
            let (numbers, digits) =
                (&row[place / length], &self.halves[place / length][place % length..]);
            let digit = each!(l => u32::from(digits[numbers[l] as usize * length]));
            let combination = &mut scratch.combinations[first + place];
            *combination = each!(l => combination[l] * base as u32 + digit[l]);
            if later == 1 {
                continue;
            }
            let (kept, others) = scratch.costs[(first + place) * all..].split_at_mut(later);
            for (other, costs) in (1..base as u32).zip(others.chunks_exact(later)) {
                for (kept, cost) in kept.iter_mut().zip(costs) {
                    *kept = each!(l => select(digit[l] == other, cost[l], kept[l]));
                }
            }
        }
    }
}

/// Positive floats are in the order of their bits.
#[inline(always)]
fn cheapest(costs: &[Lanes<i32>], among: &[u32]) -> Words {
    let mut least = Lanes::splat(i32::MAX);
    let (fours, rest) = among.as_chunks::<4>();
    for four in fours {
        let (a, b) = (&costs[four[0] as usize], &costs[four[1] as usize]);
        let (c, d) = (&costs[four[2] as usize], &costs[four[3] as usize]);
        least = each!(l => least[l].min(a[l].min(b[l]).min(c[l].min(d[l]))));
    }
    for &half in rest {
        least = each!(l => least[l].min(costs[half as usize][l]));
    }
    each!(l => least[l] as u32)
}
