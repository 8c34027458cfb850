//! The sets of weights that are quantized together, because they read the same scale, zero or
//! offset. Usually each is one group of one row.

use std::iter::repeat_n;

use nibblesmith_dsl::ir::encoding::{Encoding, Table, Values};
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::record::PANEL;

use super::parameters::{Parameters, Roles};
use super::steered::decoder;
use super::{LOCATING_BYTES, SEARCH};
use crate::Result;
use crate::scheme::quantize::{Estimate, Quantizer, Range};
use crate::scheme::tensor::bound::Bound;
use crate::scheme::tensor::evaluate::Evaluator;
use crate::scheme::tensor::groups::{Groups, panel_rows};
use crate::sys::memory;

/// The weights that are gathered at once.
const BATCH: usize = 1 << 20;

/// A larger set is fitted to a sample of this size.
const MAX_FITTED: usize = 1 << 15;

/// The patterns of a set's scale, zero and offset.
pub(super) type Patterns = [u32; 3];

/// An *item* is one cell of one row, and is numbered row by row.
pub(super) struct Sets<'g> {
    cells: &'g [Vec<u32>],
    k: usize,
    /// The set of each item, which is named after its first.
    set_of: Vec<usize>,
}

/// Weights on their way to the search.
struct Batch<'a> {
    name: &'a str,
    parameters: &'a Parameters,
    weights: &'a [f32],
    importance: Option<&'a [f32]>,
    /// The loss of those that have their codes.
    estimate: &'a mut Estimate,
}

impl<'g> Sets<'g> {
    pub fn new(bound: &Bound, groups: &'g Groups, roles: &Roles) -> Result<Self> {
        let (cells, columns) = (&groups.cells[..], groups.representatives());
        // A forest in which every item points to an earlier one, or to itself.
        let mut set_of = memory::collect(0..bound.n * cells.len(), SEARCH)?;
        for read in roles.shared.into_iter().flatten().chain(bound.form.choice) {
            let mut first_readers = Vec::new();
            for rows in (0..bound.n.div_ceil(PANEL)).map(|panel| panel_rows(bound, panel)) {
                memory::require(columns.len(), LOCATING_BYTES, SEARCH)?;
                let evaluator = Evaluator::new(bound, rows.clone(), &columns);
                let located = evaluator.locate(read)?.swap_remove(0);
                // Values lie at least this far apart. In a stream they may straddle words.
                let is_stream = bound.form.reads[read].pieces[0].axis.is_some();
                let width = if is_stream { 1 } else { located.width as usize };
                let places = 8 * bound.bytes(located.member).len() / width + 1;
                let located = evaluator.full(located.at)?;
                memory::resize(&mut first_readers, places, usize::MAX, SEARCH)?;
                for (index, at) in located.into_iter().enumerate() {
                    let item = (rows.start + index % rows.len()) * cells.len() + index / rows.len();
                    match &mut first_readers[at as usize / width] {
                        first @ &mut usize::MAX => *first = item,
                        first => join(&mut set_of, *first, item),
                    }
                }
            }
        }
        for item in 0..set_of.len() {
            set_of[item] = set_of[set_of[item]];
        }
        Ok(Self { cells, k: bound.k, set_of })
    }

    /// An index into the patterns that [`quantize`](Self::quantize) returns.
    pub fn of(&self, row: usize, cell: usize) -> usize {
        self.set_of[row * self.cells.len() + cell]
    }

    /// The code of each weight, and the patterns of each set. Their loss is added to `estimate`.
    pub fn quantize(
        &self,
        bound: &Bound,
        parameters: &Parameters,
        weights: &[f32],
        importance: Option<&[f32]>,
        estimate: &mut Estimate,
    ) -> Result<(Vec<u8>, Vec<Patterns>)> {
        let mut lengths = memory::collect(repeat_n(0, self.set_of.len()), SEARCH)?;
        for (cell, &set) in self.cells.iter().cycle().zip(&self.set_of) {
            lengths[set] += cell.len();
        }
        let mut items = memory::collect(0..self.set_of.len(), SEARCH)?;
        // A stable sort would allocate.
        items.sort_unstable_by_key(|&item| (lengths[self.set_of[item]], self.set_of[item], item));
        let sets = items.chunk_by(|&a, &b| self.set_of[a] == self.set_of[b]);
        let sets = memory::try_collect(sets.map(Ok), SEARCH)?;

        let mut batch =
            Batch { name: &bound.declaration.name, parameters, weights, importance, estimate };
        let mut codes = memory::zeroed(weights.len(), SEARCH)?;
        let mut patterns = memory::collect(repeat_n([0; 3], self.set_of.len()), SEARCH)?;
        for alike in sets.chunk_by(|a, b| lengths[a[0]] == lengths[b[0]]) {
            let length = lengths[alike[0][0]];
            for sets in alike.chunks(if length > MAX_FITTED { 1 } else { BATCH / length }) {
                let places = self.places(sets, length)?;
                let chosen = match length > MAX_FITTED {
                    true => vec![batch.large(&places, &mut codes)?],
                    false => batch.run(parameters.values(), &places, length, &mut codes)?,
                };
                sets.iter().zip(chosen).for_each(|(set, chosen)| patterns[set[0]] = chosen);
            }
        }
        Ok((codes, patterns))
    }

    /// Where in the matrix each weight of `sets` lies. Each set has `length`.
    fn places(&self, sets: &[&[usize]], length: usize) -> Result<Vec<usize>> {
        let mut places = memory::reserved(sets.len() * length, SEARCH)?;
        for item in sets.iter().copied().flatten() {
            let (start, cell) =
                (item / self.cells.len() * self.k, &self.cells[item % self.cells.len()]);
            places.extend(cell.iter().map(|&column| start + column as usize));
        }
        Ok(places)
    }
}

fn join(parents: &mut [usize], a: usize, b: usize) {
    let [a, b] = [a, b].map(|mut item| {
        while parents[item] != item {
            parents[item] = parents[parents[item]];
            item = parents[item];
        }
        item
    });
    parents[a.max(b)] = a.min(b);
}

impl Parameters {
    fn values(&self) -> [Option<Values>; 3] {
        self.shared
            .each_ref()
            .map(|parameter| parameter.as_ref().map(|parameter| parameter.values.clone()))
    }

    /// The weights that the scheme `name` can hold with these settings.
    pub fn range(&self, name: &str) -> Result<Range> {
        Ok(Quantizer::of(name, self.encoding(self.values(), QUAD))?.range())
    }

    /// That of one group, which chooses its scale, zero and offset from `values`.
    fn encoding(&self, values: [Option<Values>; 3], length: usize) -> Encoding {
        let [scale, zero, offset] = values;
        let scale = scale.expect("every scheme has a scale");
        Encoding::of_group(length, self.levels.clone(), self.gain, scale, zero, offset)
    }
}

impl Batch<'_> {
    /// Quantizes each `length` of the weights at `places` as one group, and sets their `codes`.
    fn run(
        &mut self,
        values: [Option<Values>; 3],
        places: &[usize],
        length: usize,
        codes: &mut [u8],
    ) -> Result<Vec<Patterns>> {
        let padded = length.next_multiple_of(QUAD);
        let count = places.len().div_ceil(length) * padded;
        let mut weights = memory::reserved(count, SEARCH)?;
        let mut importance = memory::reserved(self.importance.map_or(0, |_| count), SEARCH)?;
        for group in places.chunks(length) {
            // Padding repeats a weight, so that it widens no range.
            let end = weights.len() + padded;
            weights.extend(group.iter().map(|&at| self.weights[at]));
            weights.resize(end, self.weights[group[0]]);
            self.estimate.discount(self.weights[group[0]], padded - group.len());
            if let Some(all) = self.importance {
                importance.extend(group.iter().map(|&at| all[at % all.len()]));
                importance.resize(end, 0.0);
            }
        }
        let importance = self.importance.map(|_| &importance[..]);
        // An encoding has a list of moves for each four weights, and the search copies it.
        memory::require(padded, 64, SEARCH)?;
        let encoding = self.parameters.encoding(values, padded);
        let (block_bytes, quantizer) = (encoding.block_bytes, Quantizer::of(self.name, encoding)?);
        let (bytes, estimate) =
            quantizer.saturate_with_estimate(&weights, [1, count], importance)?;
        *self.estimate += estimate;
        let unpack = |(group, block): (&[usize], &[u8])| {
            group.iter().zip(block).for_each(|(&at, &code)| codes[at] = code);
            std::array::from_fn(|role| u32::from_le_bytes(block[padded..].as_chunks().0[role]))
        };
        memory::collect(
            places.chunks(length).zip(bytes.chunks_exact(block_bytes)).map(unpack),
            SEARCH,
        )
    }

    /// Fits one set to a sample that has its extremes, and then rounds all of it.
    fn large(&mut self, places: &[usize], codes: &mut [u8]) -> Result<Patterns> {
        let order = |a: &&usize, b: &&usize| self.weights[**a].total_cmp(&self.weights[**b]);
        let extremes = places.iter().min_by(order).into_iter().chain(places.iter().max_by(order));
        // An odd step, so that it does not keep to a few columns.
        let sample = places.iter().step_by((places.len() / MAX_FITTED) | 1);
        let sample = memory::try_collect(extremes.chain(sample).copied().map(Ok), SEARCH)?;
        // The sample is rounded again below, and must count only once.
        let mut trial = Batch { estimate: &mut Estimate::default(), ..*self };
        let patterns = trial.run(self.parameters.values(), &sample, sample.len(), codes)?[0];

        let mut fixed = self.parameters.values();
        for (values, pattern) in fixed.iter_mut().zip(patterns) {
            let Some(values) = values else { continue };
            let value = decoder(values)(pattern);
            *values = Values::Table(Table::new([(value, pattern)]));
        }
        for part in places.chunks(BATCH) {
            Batch { importance: None, estimate: self.estimate, ..*self }.run(
                fixed.clone(),
                part,
                256,
                codes,
            )?;
        }
        Ok(patterns)
    }
}
