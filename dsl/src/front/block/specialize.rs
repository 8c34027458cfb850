//! What is left of a part of `value` once the position in the block is known.

use crate::front::formula::evaluate::{Datum, Evaluator};
use crate::front::formula::expr::{Expr, Formula, Kind};
use crate::front::formula::scope::{Element, Scope};
use crate::ir::formula::Evaluate;
use crate::ir::types::{Number, Type};

/// `value` and all that gives it meaning.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub scope: &'a Scope,
    pub block: usize,
    pub value: &'a Formula,
}

/// An expression of inputs alone, and the element behind each input.
#[derive(PartialEq)]
pub(super) struct Residual {
    pub expr: Expr,
    pub inputs: Vec<Element>,
}

impl Context<'_> {
    pub fn specialize(&self, expr: &Expr, i: usize) -> syn::Result<Residual> {
        self.specialize_after(Vec::new(), expr, i)
    }

    /// Numbers the inputs as another residual does, which has these.
    pub fn specialize_after(
        &self,
        mut inputs: Vec<Element>,
        expr: &Expr,
        i: usize,
    ) -> syn::Result<Residual> {
        let position = [i];
        let evaluator = Evaluator::new(self.scope).at(self.value, &position);
        Ok(Residual { expr: residual(&evaluator, expr, &mut inputs)?, inputs })
    }

    pub fn input_types(&self, residual: &Residual) -> Vec<Type> {
        residual.inputs.iter().map(|&input| self.scope.type_of(input)).collect()
    }

    /// The value of `expr` for every pattern of the bits of `inputs`, the first of them lowest.
    pub fn tabulate(&self, expr: &Expr, inputs: &[(usize, Type)]) -> syn::Result<Vec<Number>> {
        let width = |inputs: &[(usize, Type)]| inputs.iter().map(|(_, ty)| ty.width()).sum::<u32>();
        let entry = |pattern: u64| {
            let data = |datum| {
                let Datum::Input(wanted) = datum else { unreachable!("only inputs are left") };
                let place = inputs.iter().position(|&(input, _)| input == wanted);
                let place = place.expect("every input is listed");
                inputs[place].1.value(pattern >> width(&inputs[..place]))
            };
            Evaluator::new(self.scope).with_data(&data).number(expr)
        };
        (0..1 << width(inputs)).map(entry).collect()
    }
}

fn residual(evaluator: &Evaluator, expr: &Expr, inputs: &mut Vec<Element>) -> syn::Result<Expr> {
    if !expr.reads_data() {
        return Ok(Expr::literal(evaluator.number(expr)?, &expr.origin));
    }
    let (kind, operands) = match expr.kind {
        Kind::If if !expr.operands[0].reads_data() => {
            return residual(evaluator, evaluator.branch(expr)?, inputs);
        }
        Kind::Field(field) => {
            let element = evaluator.element(field, expr)?;
            let input = inputs.iter().position(|&known| known == element).unwrap_or_else(|| {
                inputs.push(element);
                inputs.len() - 1
            });
            (Kind::Read(input), Vec::new())
        }
        kind => {
            let operands = expr.operands.iter().map(|part| residual(evaluator, part, inputs));
            (kind, operands.collect::<syn::Result<_>>()?)
        }
    };
    Ok(Expr { kind, operands, is_float: expr.is_float, origin: expr.origin.clone() })
}
