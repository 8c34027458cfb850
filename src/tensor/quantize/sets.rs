//! The sets of weights that are quantized together, because they read the same scale, zero or
//! offset. Usually each is one group of one row.

use nibblesmith_dsl::encoding::{Encoding, Table, Values};
use nibblesmith_dsl::numerics::QUAD;
use nibblesmith_dsl::panel::PANEL;

use super::knobs::{Knobs, Roles};
use crate::Result;
use crate::quantize::Quantizer;
use crate::tensor::bound::Bound;
use crate::tensor::evaluate::Evaluator;
use crate::tensor::groups::{Groups, panel_rows};

/// The weights that are gathered at once.
const BATCH: usize = 1 << 20;

/// A larger set is fitted to a sample of this size.
const MAX_FITTED: usize = 1 << 15;

/// The patterns of a set's scale, zero and offset.
type Patterns = [u32; 3];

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
    knobs: &'a Knobs,
    weights: &'a [f32],
    importance: Option<&'a [f32]>,
}

impl<'g> Sets<'g> {
    pub fn new(bound: &Bound, groups: &'g Groups, roles: &Roles) -> Result<Self> {
        let (cells, columns) = (&groups.cells[..], groups.representatives());
        // A forest in which every item points to an earlier one, or to itself.
        let mut set_of: Vec<usize> = (0..bound.n * cells.len()).collect();
        for read in roles.shared.into_iter().flatten() {
            let mut first_readers = Vec::new();
            for rows in (0..bound.n.div_ceil(PANEL)).map(|panel| panel_rows(bound, panel)) {
                let evaluator = Evaluator::new(bound, rows.clone(), &columns);
                let located = evaluator.locate(read)?.swap_remove(0);
                // Values lie at least this far apart. In a stream they may straddle words.
                let is_stream = bound.form.reads[read].pieces[0].axis.is_some();
                let width = if is_stream { 1 } else { located.width as usize };
                first_readers.resize(8 * bound.bytes(located.member).len() / width + 1, usize::MAX);
                for (index, at) in evaluator.full(located.at)?.into_iter().enumerate() {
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

    /// The code of each weight, and the patterns of each set.
    pub fn quantize(
        &self,
        bound: &Bound,
        knobs: &Knobs,
        weights: &[f32],
        importance: Option<&[f32]>,
    ) -> Result<(Vec<u8>, Vec<Patterns>)> {
        let mut lengths = vec![0; self.set_of.len()];
        for (cell, &set) in self.cells.iter().cycle().zip(&self.set_of) {
            lengths[set] += cell.len();
        }
        let mut items: Vec<usize> = (0..self.set_of.len()).collect();
        items.sort_by_key(|&item| (lengths[self.set_of[item]], self.set_of[item]));
        let sets: Vec<&[usize]> =
            items.chunk_by(|&a, &b| self.set_of[a] == self.set_of[b]).collect();

        let batch = Batch { name: &bound.declaration.name, knobs, weights, importance };
        let (mut codes, mut patterns) = (vec![0; weights.len()], vec![[0; 3]; self.set_of.len()]);
        for alike in sets.chunk_by(|a, b| lengths[a[0]] == lengths[b[0]]) {
            let length = lengths[alike[0][0]];
            for sets in alike.chunks(if length > MAX_FITTED { 1 } else { BATCH / length }) {
                let places = self.places(sets);
                let chosen = match length > MAX_FITTED {
                    true => vec![batch.large(&places, &mut codes)?],
                    false => batch.run(knobs.values(), &places, length, &mut codes)?,
                };
                sets.iter().zip(chosen).for_each(|(set, chosen)| patterns[set[0]] = chosen);
            }
        }
        Ok((codes, patterns))
    }

    /// Where in the matrix each weight of `sets` lies.
    fn places(&self, sets: &[&[usize]]) -> Vec<usize> {
        let mut places = Vec::new();
        for item in sets.iter().copied().flatten() {
            let (start, cell) =
                (item / self.cells.len() * self.k, &self.cells[item % self.cells.len()]);
            places.extend(cell.iter().map(|&column| start + column as usize));
        }
        places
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

impl Knobs {
    fn values(&self) -> [Option<Values>; 3] {
        self.shared.each_ref().map(|knob| knob.as_ref().map(|knob| knob.values.clone()))
    }
}

impl Batch<'_> {
    /// Quantizes each `length` of the weights at `places` as one group, and sets their `codes`.
    fn run(
        &self,
        values: [Option<Values>; 3],
        places: &[usize],
        length: usize,
        codes: &mut [u8],
    ) -> Result<Vec<Patterns>> {
        let (padded, [scale, zero, offset]) = (length.next_multiple_of(QUAD), values);
        let (levels, scale) = (self.knobs.levels.clone(), scale.expect("every scheme has a scale"));
        let encoding = Encoding::of_group(padded, levels, self.knobs.gain, scale, zero, offset);
        let block_bytes = encoding.block_bytes;
        let (mut weights, mut importance) = (Vec::new(), Vec::new());
        for group in places.chunks(length) {
            // Padding repeats a weight, so that it widens no range.
            let end = weights.len() + padded;
            weights.extend(group.iter().map(|&at| self.weights[at]));
            weights.resize(end, self.weights[group[0]]);
            if let Some(all) = self.importance {
                importance.extend(group.iter().map(|&at| all[at % all.len()]));
                importance.resize(end, 0.0);
            }
        }
        let importance = self.importance.map(|_| &importance[..]);
        let bytes = Quantizer::of(self.name, encoding)?.quantize(
            &weights,
            [1, weights.len()],
            importance,
        )?;
        let unpack = |(group, block): (&[usize], &[u8])| {
            group.iter().zip(block).for_each(|(&at, &code)| codes[at] = code);
            std::array::from_fn(|role| u32::from_le_bytes(block[padded..].as_chunks().0[role]))
        };
        Ok(places.chunks(length).zip(bytes.chunks_exact(block_bytes)).map(unpack).collect())
    }

    /// Fits one set to a sample that has its extremes, and then rounds all of it.
    fn large(&self, places: &[usize], codes: &mut [u8]) -> Result<Patterns> {
        let order = |a: &&usize, b: &&usize| self.weights[**a].total_cmp(&self.weights[**b]);
        let extremes = places.iter().min_by(order).into_iter().chain(places.iter().max_by(order));
        // An odd step, so that it does not keep to a few columns.
        let sample = places.iter().step_by((places.len() / MAX_FITTED) | 1);
        let sample: Vec<usize> = extremes.chain(sample).copied().collect();
        let patterns = self.run(self.knobs.values(), &sample, sample.len(), codes)?[0];

        let mut fixed = self.knobs.values();
        for (values, pattern) in fixed.iter_mut().zip(patterns) {
            let Some(values) = values else { continue };
            let value = match values {
                Values::Table(table) => {
                    let mut entries = table.patterns.iter().zip(&table.values);
                    *entries.find(|entry| *entry.0 == pattern).expect("a listed pattern").1
                }
                Values::Float(format) => format.value(pattern),
                Values::Reciprocal(format) => 1.0 / format.value(pattern),
                Values::Integer(..) => pattern as i32 as f32,
            };
            *values = Values::Table(Table::new([(value, pattern)]));
        }
        for part in places.chunks(BATCH) {
            Batch { importance: None, ..*self }.run(fixed.clone(), part, 256, codes)?;
        }
        Ok(patterns)
    }
}
