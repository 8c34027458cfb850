//! What a matrix adds to its numerics: all that is known only when it is packed.

use super::numerics::{FloatFormat, Map, Numerics};
use super::transform::Transform;

/// In [`Matrix::columns`], a place that holds no weight. Its activation is zero, and its level is
/// finite if any is.
pub const PADDING: u32 = u32::MAX;

/// The greatest [`Matrix::repeat`]. A longer group stores its values again.
pub const MAX_REPEAT: usize = 32;

/// One matrix. Records and kernels count *places*, which are its columns unless those had to be
/// sorted by group, or padded so that no block holds two groups.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    /// Rows.
    pub n: usize,
    /// Columns, as the caller counts them.
    pub k: usize,
    /// The column in each place, whole blocks of them. Without it, the columns are in order, and
    /// padding fills the last block.
    pub columns: Option<Vec<u32>>,
    /// Under [`Numerics::repeats`], the blocks that share their values; a row's last may be fewer.
    /// Every record has the values all the same.
    pub repeat: usize,
    /// `F16`, `Bf16` or `F32`, for each of [`Numerics::floats`] whose format is given.
    pub formats: [FloatFormat; 3],
    /// The gain, if it is given.
    pub gain: f32,
    /// The level of each code, if they are given.
    pub levels: Vec<f32>,
    /// Multiplies every sum before the epilogue, and every dequantized weight. Any scheme may have
    /// one, as GGUF's `NAME.scale` is.
    pub tensor_scale: f32,
    /// What is done to the input before its columns are placed, and to the scaled sums.
    pub transform: Transform,
}

impl Matrix {
    /// `[n, k]` weights in order.
    pub fn new([n, k]: [usize; 2]) -> Self {
        let (formats, levels) = ([FloatFormat::F32; 3], Vec::new());
        let (tensor_scale, transform) = (1.0, Transform::default());
        Self { n, k, columns: None, repeat: 1, formats, gain: 1.0, levels, tensor_scale, transform }
    }

    /// The places in a row.
    pub fn places(&self, numerics: &Numerics) -> usize {
        self.columns.as_ref().map_or(self.k.next_multiple_of(numerics.block), Vec::len)
    }

    /// The column in `place`, unless it is padding.
    pub fn column(&self, place: usize) -> Option<usize> {
        match &self.columns {
            Some(columns) => (columns[place] != PADDING).then_some(columns[place] as usize),
            None => (place < self.k).then_some(place),
        }
    }

    /// The `m` rows of `x` with each column in its place, and zeros for padding.
    pub(crate) fn placed(&self, places: usize, m: usize, x: &[f32]) -> Vec<f32> {
        let value = |at: usize| self.column(at % places).map(|k| x[at / places * self.k + k]);
        (0..m * places).map(|at| value(at).unwrap_or(0.0)).collect()
    }

    /// Checks what the documentation of the fields states, and that each column has one place.
    pub fn validate(&self, numerics: &Numerics) -> Result<(), String> {
        let (block, repeat, k) = (numerics.block, self.repeat, self.k);
        if numerics.repeats && !(1..=MAX_REPEAT).contains(&repeat) {
            return Err(format!("1 to {MAX_REPEAT} blocks may share their values, not {repeat}"));
        }
        for (float, format) in numerics.floats().into_iter().zip(self.formats) {
            let is_given = float.is_some_and(|float| float.format == FloatFormat::Given);
            if is_given && matches!(format, FloatFormat::E4m3 | FloatFormat::Given) {
                return Err(format!("a given format is f16, bf16 or f32, not {}", format.name()));
            }
        }
        if numerics.map == Map::Given && self.levels.len() != 1 << numerics.code_bits {
            let (bits, levels) = (numerics.code_bits, self.levels.len());
            return Err(format!("codes of {bits} bits need {} levels, not {levels}", 1 << bits));
        }
        self.transform.validate([self.n, k])?;
        let Some(columns) = &self.columns else {
            let places = k.checked_next_multiple_of(block);
            return places.map(drop).ok_or_else(|| format!("k = {k} is too long to address"));
        };
        let places = columns.len();
        if !places.is_multiple_of(block) || places < k {
            return Err(format!(
                "{places} places are not whole blocks of {block} with room for k = {k}"
            ));
        }
        let mut placed = vec![false; k];
        for column in (0..places).filter_map(|place| self.column(place)) {
            match placed.get_mut(column) {
                None => return Err(format!("there is no column {column} in weights with k = {k}")),
                Some(true) => return Err(format!("column {column} has two places")),
                Some(placed) => *placed = true,
            }
        }
        let missing = placed.iter().position(|placed| !placed);
        missing.map_or(Ok(()), |column| Err(format!("column {column} has no place")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_that_kernels_could_not_trust_is_refused() {
        let numerics = "block=4 bits=1 map=given scale=given/4 repeats".parse().unwrap();
        let error = |change: fn(&mut Matrix)| {
            let mut matrix = Matrix { levels: vec![0.0; 2], ..Matrix::new([1, 3]) };
            change(&mut matrix);
            matrix.validate(&numerics).err().unwrap_or_default()
        };
        assert_eq!(error(|matrix| matrix.columns = Some(vec![2, PADDING, 0, 1])), "");
        assert!(error(|matrix| matrix.repeat = 0).ends_with("not 0"));
        assert!(error(|matrix| matrix.repeat = 33).ends_with("not 33"));
        assert!(error(|matrix| matrix.formats[0] = FloatFormat::E4m3).ends_with("not e4m3"));
        assert!(error(|matrix| matrix.levels.clear()).ends_with("need 2 levels, not 0"));
        assert!(error(|matrix| matrix.k = usize::MAX).ends_with("too long to address"));
        assert!(error(|matrix| matrix.columns = Some(vec![0, 1, 2])).starts_with("3 places"));
        assert!(error(|matrix| matrix.columns = Some(vec![0, 1, 2, 3])).contains("no column 3"));
        assert!(error(|matrix| matrix.columns = Some(vec![0, 1, 2, 1])).contains("1 has two"));
        let missing = error(|matrix| matrix.columns = Some(vec![0, 2, PADDING, PADDING]));
        assert_eq!(missing, "column 1 has no place");
    }
}
