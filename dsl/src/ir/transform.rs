//! What a matrix does to its input before its weights, and to their sums after them.
//!
//! The functions here are the definition, bit for bit. Back ends have faster ones.

use std::ops::Range;
use std::sync::Arc;

/// The longest block of a Hadamard transform.
pub const MAX_BLOCK: usize = 1024;

/// `y = v * H(W * H(u * x))`. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transform {
    /// Before all else, the input is gathered: value `i` comes from column `order[i]`.
    pub order: Option<Arc<[u32]>>,
    /// `u`, and the `H` that follows it.
    pub input: Side,
    /// `v`, and the `H` that comes before it.
    pub output: Side,
}

/// A vector and a block Hadamard matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct Side {
    /// A factor for each value.
    pub vector: Option<Arc<[f32]>>,
    /// Each run of so many values is multiplied by the orthonormal Sylvester matrix. 1 leaves them.
    pub block: usize,
}

impl Default for Side {
    fn default() -> Self {
        Self { vector: None, block: 1 }
    }
}

impl Side {
    /// Whether it changes anything.
    pub fn is_some(&self) -> bool {
        self.vector.is_some() || self.block != 1
    }

    /// The magnitude of each entry of `H`.
    pub fn norm(&self) -> f32 {
        (self.block as f64).sqrt().recip() as f32
    }

    /// The vector's value at `index`, or 1.
    pub fn factor(&self, index: usize) -> f32 {
        self.vector.as_ref().map_or(1.0, |vector| vector[index])
    }

    /// The part for some values, which are whole blocks.
    pub fn part(&self, range: Range<usize>) -> Self {
        Self { vector: self.vector.as_ref().map(|vector| vector[range].into()), ..*self }
    }

    /// Multiplies `values` by `H`: butterflies from the longest stride to the shortest, then the norm.
    pub fn hadamard(&self, values: &mut [f32]) {
        for stride in (0..self.block.ilog2()).rev().map(|bit| 1 << bit) {
            for low in (0..values.len()).filter(|at| at & stride == 0) {
                let (a, b) = (values[low], values[low + stride]);
                (values[low], values[low + stride]) = (a + b, a - b);
            }
        }
        let norm = self.norm();
        values.iter_mut().for_each(|value| *value *= norm);
    }

    /// `vector * H(values)`.
    pub fn finish(&self, values: &mut [f32]) {
        self.hadamard(values);
        values.iter_mut().enumerate().for_each(|(at, value)| *value *= self.factor(at));
    }

    fn validate(&self, side: &str, (name, len): (char, usize)) -> Result<(), String> {
        let block = self.block;
        if !block.is_power_of_two() || block > MAX_BLOCK {
            return Err(format!(
                "the {side}'s Hadamard block is {block}, not a power of two up to {MAX_BLOCK}"
            ));
        } else if !len.is_multiple_of(block) {
            return Err(format!(
                "{name} = {len} is not a multiple of the {side}'s Hadamard block {block}"
            ));
        }
        let Some(vector) = &self.vector else { return Ok(()) };
        if vector.len() != len {
            let given = vector.len();
            return Err(format!("the {side}'s vector has {given} values, but {name} = {len}"));
        }
        match vector.iter().position(|value| !value.is_finite()) {
            Some(at) => Err(format!("value {at} of the {side}'s vector is {}", vector[at])),
            None => Ok(()),
        }
    }
}

impl Transform {
    /// Whether it changes the input.
    pub fn has_input(&self) -> bool {
        self.input.is_some() || self.order.is_some()
    }

    /// Whether it changes anything.
    pub fn is_some(&self) -> bool {
        self.has_input() || self.output.is_some()
    }

    /// The column that value `index` of the input comes from.
    pub fn column(&self, index: usize) -> usize {
        self.order.as_ref().map_or(index, |order| order[index] as usize)
    }

    /// Checks that it suits `[n, k]` weights.
    pub fn validate(&self, [n, k]: [usize; 2]) -> Result<(), String> {
        self.input.validate("input", ('k', k))?;
        self.output.validate("output", ('n', n))?;
        let Some(order) = &self.order else { return Ok(()) };
        let mut seen = vec![false; order.len()];
        let mut is_new =
            |column| seen.get_mut(column).is_some_and(|it| !std::mem::replace(it, true));
        if order.len() != k || !order.iter().all(|&column| is_new(column as usize)) {
            return Err(format!("the input's order does not name each of k = {k} columns once"));
        }
        Ok(())
    }

    /// What the weights are multiplied by, for rows of `k` values.
    pub fn inputs(&self, x: &[f32], k: usize) -> Vec<f32> {
        let value = |at: usize| x[at - at % k + self.column(at % k)] * self.input.factor(at % k);
        let mut values = Vec::from_iter((0..x.len()).map(value));
        self.input.hadamard(&mut values);
        values
    }

    /// Turns rows of `n` sums into results.
    pub fn outputs(&self, sums: &mut [f32], n: usize) {
        sums.chunks_mut(n.max(1)).for_each(|row| self.output.finish(row));
    }

    /// Turns `[n, k]` stored weights into those that do the same without a transform.
    pub fn unfold(&self, weights: &mut [f32], [n, k]: [usize; 2]) {
        for column in 0..k {
            let mut values = Vec::from_iter((0..n).map(|row| weights[row * k + column]));
            self.output.finish(&mut values);
            (0..n).for_each(|row| weights[row * k + column] = values[row]);
        }
        for row in weights.chunks_mut(k.max(1)) {
            let mut values = row.to_vec();
            self.input.finish(&mut values);
            (0..k).for_each(|index| row[self.column(index)] = values[index]);
        }
    }
}
