//! From a stored code to its level.

use crate::ir::numerics::{Map, Numerics};

/// Integer levels become signed bytes, which is what dot-product instructions take: the level is
/// the byte plus `bias`.
#[derive(Clone, Debug, PartialEq)]
pub struct Levels {
    /// A stored code is the scheme's code with these bits inverted.
    pub flip: u8,
    /// What is added to a byte to give its level.
    pub bias: i32,
    /// What each stored code stands for.
    pub table: Table,
}

/// What a stored code stands for.
#[derive(Clone, Debug, PartialEq)]
pub enum Table {
    /// The code is the signed byte, or the float, itself.
    None,
    /// A signed byte for each code.
    Bytes(Vec<i8>),
    /// The level of each code. The first is finite if any is, because padding is stored as code 0.
    Floats(Vec<f32>),
    /// Floats that only a matrix knows.
    Given,
    /// Finite floats for each row, which end its panel as `[code][row]`.
    Rows,
}

impl Levels {
    /// The levels of `numerics`.
    pub fn new(numerics: &Numerics) -> Self {
        match &numerics.map {
            Map::Linear(lowest) => {
                let flip = if numerics.code_bits == 8 { 128 } else { 0 };
                Self { flip, bias: lowest + i32::from(flip), table: Table::None }
            }
            Map::Integers(levels) => {
                let fit = levels.iter().all(|&level| i8::try_from(level).is_ok());
                let bias = if fit { 0 } else { levels.iter().min().map_or(0, |min| min + 128) };
                let bytes = levels.iter().map(|level| (level - bias) as i8).collect();
                Self { flip: 0, bias, table: Table::Bytes(bytes) }
            }
            Map::Given => Self { flip: 0, bias: 0, table: Table::Given },
            Map::Rows => Self { flip: 0, bias: 0, table: Table::Rows },
            Map::Plain(_) | Map::Computed => Self { flip: 0, bias: 0, table: Table::None },
            Map::Floats(levels) => {
                let flip = levels.iter().position(|level| level.is_finite()).unwrap_or(0);
                let floats = (0..levels.len()).map(|stored| levels[stored ^ flip]).collect();
                Self { flip: flip as u8, bias: 0, table: Table::Floats(floats) }
            }
        }
    }

    /// Whether every level is sure to be finite.
    pub fn are_finite(&self) -> bool {
        match &self.table {
            Table::Floats(floats) => floats.iter().all(|level| level.is_finite()),
            table => *table != Table::Given,
        }
    }

    /// The level of a stored code of at most 8 bits. Given levels must have been bound.
    pub fn level(&self, stored: u8) -> f32 {
        let byte = match &self.table {
            Table::None => stored.cast_signed(),
            Table::Bytes(bytes) => bytes[usize::from(stored)],
            Table::Floats(floats) => return floats[usize::from(stored)],
            Table::Given => unreachable!("given levels are bound before they are read"),
            Table::Rows => unreachable!("only a record has the levels of its row"),
        };
        (i32::from(byte) + self.bias) as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_keeps_its_level_and_padding_is_finite() {
        for map in [
            "bits=7 map=linear:-255",
            "bits=8 map=linear:-128",
            "bits=8 map=linear:0",
            "bits=2 map=integers:-128,127,0,1",
            "bits=2 map=integers:255,0,7,128",
            "bits=1 map=integers:-255,-1",
            "bits=2 map=floats:-inf,inf,0.5,2",
        ] {
            let numerics: Numerics = format!("block=4 {map} scale=f16/4").parse().unwrap();
            let levels = Levels::new(&numerics);
            for code in 0..=u8::MAX >> (8 - numerics.code_bits) {
                assert_eq!(levels.level(code ^ levels.flip), numerics.level(code.into()), "{map}");
            }
            assert!(levels.level(0).is_finite(), "{map}");
        }
    }
}
