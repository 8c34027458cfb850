//! Evaluates a declaration as it is written. Tests compare the lowered scheme with this.

use super::Scheme;
use crate::front::formula::evaluate::{Datum, Evaluator};
use crate::front::formula::expr::Formula;
use crate::front::formula::scope::{Field, Source};
use crate::ir::formula::{Evaluate, WORD_BITS};
use crate::ir::types::Number;

impl Scheme {
    /// The weights of one block, by the formulas alone: no bit map, numerics or reader.
    ///
    /// # Panics
    ///
    /// Unless `block` is one block, with the header of its row after it.
    pub fn interpret(&self, block: &[u8]) -> Vec<f32> {
        assert_eq!(block.len(), self.scope.block_bytes, "the length of a block");
        (0..self.block).map(|i| self.evaluate(&self.value, i, block).to_f32()).collect()
    }

    fn evaluate(&self, formula: &Formula, index: usize, block: &[u8]) -> Number {
        let data = |datum| match datum {
            Datum::Element(element) => {
                let field = &self.scope.fields[element.field];
                field.ty.value(match &field.source {
                    Source::Unpacked { formula, .. } => {
                        self.evaluate(formula, element.index, block).integer() as u64
                    }
                    _ => stream(block, field, element.index * field.ty.width() as usize),
                })
            }
            Datum::Stream { field, at } => {
                Number::Integer(stream(block, &self.scope.fields[field], at).into())
            }
            Datum::Input(_) => unreachable!("written formulas have no inputs"),
        };
        let index = [index];
        let evaluator = Evaluator::new(&self.scope).at(formula, &index).with_data(&data);
        evaluator.number(&formula.body).expect("the declaration was checked")
    }
}

/// The bits of a field of the struct from `start` on, with zeros past its end.
fn stream(block: &[u8], field: &Field, start: usize) -> u64 {
    let bytes = &block[field.offset().expect("the field is stored")..];
    let bits = start..field.total_bits().min(start + WORD_BITS);
    bits.rev().fold(0, |word, at| word << 1 | u64::from(bytes[at / 8] >> (at % 8) & 1))
}
