//! The nearest rows of a computed codebook.
//!
//! Its rows are as good as random, so there is no structure to go by. They are all worked out once, and
//! sorted into a k-d tree, which any importance can search.

use std::sync::{Arc, Mutex, PoisonError};

use nibblesmith_dsl::ir::encoding::{CodeWriter, Encoding, IndexWriter};
use nibblesmith_dsl::ir::numerics::{States, Sum};

use super::codebooks::Scratch;
use super::fit::Bounds;
use super::grid::Group;
use super::lanes::{Floats, LANES, Words, each, for_lanes, greater, lesser, select};
use crate::sys::vectors::Vectors;

/// The rows in a leaf of the tree.
const LEAF: usize = 32;

/// The most weights in a row.
const MAX_WEIGHTS: usize = 16;

/// A cell is searched only if it could cost less than the best row so far, by a factor of this times the
/// square of a row's length. Few cells have a row at their nearest corner, the fewer the more dimensions
/// they have, so that loses little and saves most of the time.
const PRUNING: f32 = 0.375;

/// Levels are best spread this much wider than the weights.
const WIDENING: f32 = 1.15;

/// The codebooks that are kept for later calls. Each takes under a megabyte.
const KEPT: usize = 8;

pub(super) struct IndexSearch {
    /// The weights whose indices are chosen together, since they share bits.
    pub span: usize,
    /// Whether the opposite of each row can be written too.
    pub is_symmetric: bool,
    book: Arc<Book>,
}

struct Book {
    /// What it was made from.
    source: (IndexWriter, Vec<f32>),
    weights: usize,
    /// The level that stored signs mirror the others about.
    middle: Option<f32>,
    /// A tree has `(level - centre) / unit`, rounded to a byte.
    centre: f32,
    unit: f32,
    /// The mean of the levels, and of their squares.
    moments: [f32; 2],
    /// The codes of each index, with signs that are clear.
    codes: Vec<u8>,
    /// One for each value of the shared bits.
    trees: Vec<Tree>,
}

/// Node 1 is the root, and node `n` has the children `2n` and `2n + 1`. The leaves follow the last.
struct Tree {
    /// The weight that each node goes by, and the value at which its second child starts.
    splits: Vec<(u8, f32)>,
    /// For each leaf, each weight of its rows in turn.
    leaves: Vec<[i8; LEAF]>,
    indices: Vec<u16>,
}

/// One search of a tree.
struct Query<'a, const WEIGHTS: usize> {
    tree: &'a Tree,
    target: [f32; WEIGHTS],
    importance: [f32; WEIGHTS],
}

impl IndexSearch {
    /// `None` unless the scheme hashes its indices.
    pub fn new(encoding: &Encoding) -> Option<Self> {
        static BOOKS: Mutex<Vec<Arc<Book>>> = Mutex::new(Vec::new());
        let CodeWriter::Computed(writer, levels) = &encoding.writer else { return None };
        let mut books = BOOKS.lock().unwrap_or_else(PoisonError::into_inner);
        let known = books.iter().find(|book| book.source.0 == *writer && book.source.1 == *levels);
        let book = known.cloned().unwrap_or_else(|| {
            let book = Arc::new(Book::new(writer, levels));
            books.insert(0, book.clone());
            books.truncate(KEPT);
            book
        });
        Some(Self {
            span: book.weights * writer.sharing,
            is_symmetric: book.middle == Some(0.0),
            book,
        })
    }

    /// What `run` would reach if it were spread like the levels, which end at `ends`. Their tails are so
    /// thin that a scale must suit the spread of the weights, and not only their largest.
    pub fn reach(&self, run: Group, bounds: &Bounds, ends: [f32; 2], shifts: bool) -> Bounds {
        let [mean, square] = self.book.moments;
        let mean = if shifts { mean } else { 0.0 };
        let spread = greater(square - mean * mean, f32::MIN_POSITIVE).sqrt() / WIDENING;
        // In units of the largest magnitude, so that no square overflows.
        let peak = each!(l => greater(greater(bounds.high[l], -bounds.low[l]), f32::MIN_POSITIVE));
        let (mut sum, mut squares, count) =
            (Floats::default(), Floats::default(), run.weights.len());
        for x in run.weights {
            for_lanes!(l => {
                let x = x[l] / peak[l];
                sum[l] += x / count as f32;
                squares[l] += x * x / count as f32;
            });
        }
        let middle = each!(l => if shifts { sum[l] } else { 0.0 });
        let scale = each!(l => greater(squares[l] - middle[l] * middle[l], 0.0).sqrt() / spread);
        let [low, high] =
            ends.map(|end| each!(l => (middle[l] + scale[l] * (end - mean)) * peak[l]));
        Bounds { low, high }.union(bounds)
    }

    /// Finds the rows for a span of weights, which `scratch.levels` holds in units of their scale.
    /// It leaves their levels there, and in `scratch.indices` each index with its signs after it.
    #[inline(never)]
    pub fn search(&self, vectors: Vectors, importance: Option<&[Floats]>, scratch: &mut Scratch) {
        scratch.indices.resize(self.span / self.book.weights, Words::default());
        vectors.run(
            #[inline(always)]
            || match self.book.weights {
                4 => self.search_rows::<4>(importance, scratch),
                8 => self.search_rows::<8>(importance, scratch),
                _ => self.search_rows::<MAX_WEIGHTS>(importance, scratch),
            },
        );
    }

    #[inline(always)]
    fn search_rows<const WEIGHTS: usize>(
        &self,
        importance: Option<&[Floats]>,
        scratch: &mut Scratch,
    ) {
        let (book, Scratch { levels, indices, found, .. }) = (&*self.book, scratch);
        let (map, state_bits) = (&book.source.1, book.source.0.computed.state_bits);
        for lane in 0..LANES {
            let mut least = f32::INFINITY;
            for tree in &book.trees {
                let mut total = 0.0;
                found.clear();
                for (row, exact) in levels.as_chunks::<WEIGHTS>().0.iter().enumerate() {
                    let mut query =
                        Query { tree, target: [0.0; WEIGHTS], importance: [1.0; WEIGHTS] };
                    for at in 0..WEIGHTS {
                        query.target[at] = book.position(exact[at][lane]);
                        if let Some(all) = importance {
                            query.importance[at] = all[row * WEIGHTS + at][lane];
                        }
                    }
                    let (cost, index) = query.nearest();
                    found.push(index);
                    total += cost;
                    if total >= least {
                        break;
                    }
                }
                if total < least {
                    least = total;
                    indices.iter_mut().zip(&*found).for_each(|(out, &index)| out[lane] = index);
                }
            }
            for (index, levels) in indices.iter_mut().zip(levels.as_chunks_mut::<WEIGHTS>().0) {
                let codes = &book.codes[index[lane] as usize * WEIGHTS..][..WEIGHTS];
                for (at, (level, &code)) in (0..).zip(levels.iter_mut().zip(codes)) {
                    let own = map[usize::from(code)];
                    let mirror = book.middle.filter(|&middle| level[lane] < middle);
                    index[lane] |= u32::from(mirror.is_some()) << (state_bits + at);
                    level[lane] = mirror.map_or(own, |middle| middle - (own - middle));
                }
            }
        }
    }
}

impl Book {
    fn new(writer: &IndexWriter, map: &[f32]) -> Self {
        let computed = &writer.computed;
        let States::Indices(weights) = computed.states else { unreachable!("a block has indices") };
        let mirror = if let Sum::SignedCode(middle) = computed.sum { Some(middle) } else { None };
        let mut codes = Vec::with_capacity(weights << computed.state_bits);
        for index in 0..1 << computed.state_bits {
            let row = computed.outputs(&[index; MAX_WEIGHTS], 0).map(|code| code as u8);
            let unsigned =
                |&code: &u8| mirror.map_or(code, |middle| middle + code.abs_diff(middle));
            codes.extend(row[..weights].iter().map(unsigned));
        }
        let mut counts = [0u32; 256];
        codes.iter().for_each(|&code| counts[usize::from(code)] += 1);
        let used = || map.iter().zip(counts).filter(|(_, count)| *count > 0);
        let [least, most] =
            [f32::min, f32::max].map(|end| used().map(|it| *it.0).reduce(end).unwrap_or(0.0));
        let middle = mirror.map(|middle| map[usize::from(middle)]);
        let mean = |of: &dyn Fn(f32) -> f32| {
            used().map(|(&level, count)| of(level) * (count as f32 / codes.len() as f32)).sum()
        };
        let mirrored = |level: f32| middle.map_or(level, |middle| middle - (level - middle));
        let moments =
            [1, 2].map(|power| mean(&|it| 0.5 * (it.powi(power) + mirrored(it).powi(power))));
        // Integers that fit stay exact.
        let fits = most - least <= 254.0 && used().all(|(level, _)| level.fract() == 0.0);
        let (centre, unit) = match fits {
            true => ((0.5 * (least + most)).round(), 1.0),
            false => {
                (0.5 * least + 0.5 * most, greater(most / 254.0 - least / 254.0, f32::MIN_POSITIVE))
            }
        };
        let bytes = Vec::from_iter(map.iter().map(|level| ((level - centre) / unit).round() as i8));
        let rows = Vec::from_iter(codes.iter().map(|&code| bytes[usize::from(code)]));
        let all = 0..=(u32::MAX >> (32 - computed.state_bits)) as u16;
        let shared = writer.shared_bits as u16;
        let tree = |value: u16| {
            Tree::new(&rows, weights, all.clone().filter(|index| index & shared == value).collect())
        };
        let trees = all.clone().filter(|value| value & !shared == 0).map(tree).collect();
        let source = (writer.clone(), map.to_vec());
        Self { source, weights, middle, centre, unit, moments, codes, trees }
    }

    /// Where a level lies among the rows of a tree. One that is far out would only drown the others.
    #[inline(always)]
    fn position(&self, level: f32) -> f32 {
        let level = self.middle.map_or(level, |middle| middle + (level - middle).abs());
        lesser(greater((level - self.centre) / self.unit, -1024.0), 1024.0)
    }
}

impl Tree {
    /// Of the `indices` into `rows`, whose number is a power of two.
    fn new(rows: &[i8], weights: usize, mut indices: Vec<u16>) -> Self {
        while indices.len() < LEAF {
            indices.extend_from_within(..);
        }
        let value = |index: u16, weight: usize| rows[usize::from(index) * weights + weight];
        let mut splits = vec![(0, 0.0)];
        let mut sorted = indices.clone();
        for depth in 0..(indices.len() / LEAF).ilog2() as usize {
            // The weights are spread alike, so they take turns.
            let (weight, length) = (depth % weights, indices.len() >> depth);
            for (cell, out) in indices.chunks(length).zip(sorted.chunks_mut(length)) {
                let bucket = |index| (i32::from(value(index, weight)) + 128) as usize;
                let mut starts = [0; 257];
                cell.iter().for_each(|&index| starts[bucket(index) + 1] += 1);
                (1..starts.len()).for_each(|at| starts[at] += starts[at - 1]);
                for &index in cell {
                    out[starts[bucket(index)]] = index;
                    starts[bucket(index)] += 1;
                }
                let [below, above] = [length / 2 - 1, length / 2].map(|at| value(out[at], weight));
                splits.push((weight as u8, 0.5 * (f32::from(below) + f32::from(above))));
            }
            std::mem::swap(&mut indices, &mut sorted);
        }
        let leaf = |leaf: &[u16; LEAF]| {
            Vec::from_iter((0..weights).map(|weight| leaf.map(|index| value(index, weight))))
        };
        let leaves = indices.as_chunks().0.iter().flat_map(leaf).collect();
        Self { splits, leaves, indices }
    }
}

impl<const WEIGHTS: usize> Query<'_, WEIGHTS> {
    /// The cost and the index of a row that is the nearest, or nearly.
    #[inline(always)]
    fn nearest(&self) -> (f32, u32) {
        let pruning = PRUNING * (WEIGHTS * WEIGHTS) as f32;
        let Tree { splits, indices, .. } = self.tree;
        // The cells that are left for later: the node, its cost at least, and each weight's part of that.
        let (mut later, mut count) = ([(1, 0.0, [0.0; WEIGHTS]); 16], 1);
        let (mut least, mut best) = (f32::MAX, 0);
        while count > 0 {
            count -= 1;
            let (mut node, floor, parts) = later[count];
            if pruning * floor >= least {
                continue;
            }
            while let Some(&(weight, border)) = splits.get(node) {
                let weight = usize::from(weight) % WEIGHTS;
                let miss = self.target[weight] - border;
                node = 2 * node + usize::from(miss > 0.0);
                let part = self.importance[weight] * miss * miss;
                let far = floor - parts[weight] + part;
                later[count] = (node ^ 1, far, parts);
                later[count].2[weight] = part;
                count += usize::from(pruning * far < least);
            }
            let leaf = node - splits.len();
            let (cost, row) = self.nearest_in(leaf);
            best = select(cost < least, leaf * LEAF + row, best);
            least = lesser(cost, least);
        }
        (least, indices[best].into())
    }

    #[inline(always)]
    fn nearest_in(&self, leaf: usize) -> (f32, usize) {
        let mut costs = [0.0; LEAF];
        for (weight, values) in self.tree.leaves[leaf * WEIGHTS..][..WEIGHTS].iter().enumerate() {
            let (target, importance, mut row) = (self.target[weight], self.importance[weight], 0);
            while row < LEAF {
                let miss = values[row] as f32 - target;
                costs[row] += importance * miss * miss;
                row += 1;
            }
        }
        // Positive floats are in the order of their bits, the last of which number the row.
        let (mut least, mut row) = (i32::MAX, 0);
        while row < LEAF {
            let numbered = (costs[row].to_bits() as usize & !(LEAF - 1) | row) as i32;
            least = if numbered < least { numbered } else { least };
            row += 1;
        }
        (f32::from_bits(least as u32), least as usize % LEAF)
    }
}
