//! Causal attention over cached keys and values, with rotary positions.

use nibblesmith::Context;

/// The floats in a vector. A head's channels fill whole vectors.
pub const LANES: usize = 16;
type Lanes = [f32; LANES];

#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    /// Each head of keys and values is shared by several heads of queries.
    pub keys: usize,
    pub width: usize,
}

/// One layer's keys and values. Keys are transposed, so that both steps of attention are a [`mix`].
#[derive(Default)]
pub struct Cache {
    /// `[position / LANES][channel][position % LANES]`
    keys: Vec<Vec<Lanes>>,
    /// `[channel / LANES][position][channel % LANES]`
    values: Vec<Vec<Lanes>>,
    length: usize,
}

impl Cache {
    /// The tokens that it holds.
    pub fn length(&self) -> usize {
        self.length
    }

    pub fn extend(&mut self, heads: Heads, keys: &[f32], values: &[f32]) {
        let channels = heads.keys * heads.width;
        self.values.resize(channels / LANES, Vec::new());
        for (key, value) in keys.chunks(channels).zip(values.chunks(channels)) {
            let (block, lane) = (self.length / LANES, self.length % LANES);
            self.keys.resize_with(block + 1, || vec![[0.0; LANES]; channels]);
            self.keys[block].iter_mut().zip(key).for_each(|(lanes, key)| lanes[lane] = *key);
            for (column, lanes) in self.values.iter_mut().zip(value.as_chunks().0) {
                column.push(*lanes);
            }
            self.length += 1;
        }
    }

    /// Replaces the queries of the latest tokens with what they find.
    pub fn attend(&self, context: &Context, heads: Heads, queries: &mut [f32]) {
        let first = self.length - queries.len() / (heads.queries * heads.width);
        context.for_each(queries.chunks_mut(heads.width).enumerate(), |(index, query)| {
            let (token, head) = (index / heads.queries, index % heads.queries);
            let channel = head / (heads.queries / heads.keys) * heads.width;
            self.attend_one(query, channel, first + token + 1);
        });
    }

    /// The query sees `visible` tokens, and its head's keys and values start at `channel`.
    fn attend_one(&self, query: &mut [f32], channel: usize, visible: usize) {
        let blocks = &self.keys[..visible.div_ceil(LANES)];
        let mut scores: Vec<Lanes> =
            blocks.iter().map(|keys| mix(query, &keys[channel..])).collect();
        let scores = &mut scores.as_flattened_mut()[..visible];

        let scale = (query.len() as f32).sqrt().recip();
        let highest = scores.iter().copied().fold(f32::MIN, f32::max);
        scores.iter_mut().for_each(|score| *score = ((*score - highest) * scale).exp());
        let share = scores.iter().sum::<f32>().recip();

        for (out, values) in query.as_chunks_mut().0.iter_mut().zip(&self.values[channel / LANES..])
        {
            *out = mix(scores, values).map(|sum| sum * share);
        }
    }
}

/// The sum of each weight times its row. The compiler keeps it in vector registers.
fn mix(weights: &[f32], rows: &[Lanes]) -> Lanes {
    let mut sums = [0.0; LANES];
    for (weight, row) in weights.iter().zip(rows) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
    }
    sums
}

/// Which channels of a head turn against each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Pairing {
    /// As in GGUF, whose converter permutes the rows of the query and key matrices for it.
    Neighbours,
    /// As in Transformers: each channel of the first half, with its like in the second.
    Halves,
}

pub struct Rotation {
    /// For each of some tokens, the sine and cosine by which each pair of a head's channels turns.
    pub turns: Vec<Vec<[f32; 2]>>,
}

impl Rotation {
    pub fn new(positions: std::ops::Range<usize>, width: usize, base: f32) -> Self {
        let speed = |channel: usize| base.powf(-(channel as f32) / width as f32);
        let speeds: Vec<f32> = (0..width).step_by(2).map(speed).collect();
        let turn = |at: usize, speed: &f32| (at as f32 * speed).sin_cos().into();
        let turns = |at| speeds.iter().map(|speed| turn(at, speed)).collect();
        Self { turns: positions.map(turns).collect() }
    }

    /// `rows` has the heads of each token.
    pub fn apply(&self, pairing: Pairing, rows: &mut [f32]) {
        let turn = |((a, b), [sin, cos]): ((&mut f32, &mut f32), &[f32; 2])| {
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        };
        for (row, turns) in rows.chunks_mut(rows.len() / self.turns.len()).zip(&self.turns) {
            for head in row.chunks_mut(2 * turns.len()) {
                match pairing {
                    Pairing::Neighbours => {
                        let pairs = head.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b));
                        pairs.zip(turns).for_each(turn);
                    }
                    Pairing::Halves => {
                        let (first, second) = head.split_at_mut(turns.len());
                        first.iter_mut().zip(second).zip(turns).for_each(turn);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Token `t` has the value `t`. Its key is huge in the first head, and 0 in the second.
    #[test]
    fn a_query_finds_the_best_earlier_key_of_its_own_head() {
        let (heads, mut cache) = (Heads { queries: 4, keys: 2, width: LANES }, Cache::default());
        for token in 0..20 {
            let key = [[100.0 * token as f32; LANES], [0.0; LANES]];
            cache.extend(heads, key.as_flattened(), &[token as f32; 2 * LANES]);
        }
        let mut queries = [[[1.0; LANES], [-1.0; LANES], [1.0; LANES], [-1.0; LANES]]; 5];
        cache.attend(&Context::new(), heads, queries.as_flattened_mut().as_flattened_mut());
        for (found, latest) in queries.iter().zip([15.0, 16.0, 17.0, 18.0, 19.0]) {
            for (found, expected) in found.iter().zip([latest, 0.0, latest / 2.0, latest / 2.0]) {
                assert!(found.iter().all(|value| (value - expected).abs() < 1e-5), "{found:?}");
            }
        }
    }
}
