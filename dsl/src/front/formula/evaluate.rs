//! What the names in a block scheme's formulas stand for, at one position.

use super::expr::{Expr, Formula, Kind, Op, Origin};
use super::scope::{Element, Scope};
use crate::ir::formula::{Evaluate, Table, Variable, WORD_BITS};
use crate::ir::types::Number;

/// Something that depends on a block's bytes.
pub(crate) enum Datum {
    Element(Element),
    Stream { field: usize, at: usize },
    Input(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Evaluator<'a> {
    pub scope: &'a Scope,
    names: &'a [String],
    variables: &'a [usize],
    data: &'a dyn Fn(Datum) -> Number,
}

impl<'a> Evaluator<'a> {
    /// An evaluator for constants.
    pub fn new(scope: &'a Scope) -> Self {
        let data = &|_| unreachable!("only expressions that read no field are evaluated");
        Self { scope, names: &[], variables: &[], data }
    }

    /// Gives the variables of `formula` values.
    pub fn at(self, formula: &'a Formula, variables: &'a [usize]) -> Self {
        Self { names: &formula.variables, variables, ..self }
    }

    pub fn with_data(self, data: &'a dyn Fn(Datum) -> Number) -> Self {
        Self { data, ..self }
    }

    /// The element that a mention of `field` reads.
    pub fn element(&self, field: usize, mention: &Expr) -> syn::Result<Element> {
        let declared = &self.scope.fields[field];
        let index = match mention.operands.first() {
            Some(index) => self.index(index, &declared.name, declared.elements())?,
            None => 0,
        };
        Ok(Element { field, index })
    }

    /// The bit of `field` at which a call of `bits` starts.
    pub fn stream_start(&self, field: usize, call: &Expr) -> syn::Result<usize> {
        let (field, at) = (&self.scope.fields[field], self.integer(&call.operands[0])?);
        let bits = field.total_bits();
        usize::try_from(at).ok().filter(|&at| at < bits).ok_or_else(|| {
            let problem = format!("bit {at} is out of range: `{}` holds {bits} bits", field.name);
            self.error(&call.operands[0], format!("{problem}; correct the position or the length"))
        })
    }

    /// The amount of the shift `expr`, if it is allowed.
    pub fn shift(&self, expr: &Expr, amount: i128) -> syn::Result<usize> {
        let allowed = usize::try_from(amount).ok().filter(|&amount| amount < WORD_BITS);
        allowed.ok_or_else(|| self.error(expr, Op::ShiftLeft.complaint(0, amount)))
    }
}

impl Evaluate<Origin> for Evaluator<'_> {
    type Error = syn::Error;

    fn tables(&self) -> &[Table] {
        &self.scope.tables
    }

    fn look_up(&self, name: &Expr) -> syn::Result<Number> {
        Ok((self.data)(match name.kind {
            Kind::Variable(Variable::Parameter(parameter)) => {
                return Ok(Number::Integer(self.variables[parameter] as i128));
            }
            Kind::Field(field) => Datum::Element(self.element(field, name)?),
            Kind::Stream(field, _) => Datum::Stream { field, at: self.stream_start(field, name)? },
            Kind::Read(input) => Datum::Input(input),
            _ => unreachable!("the other names belong to tensor schemes"),
        }))
    }

    /// It gives the values of the parameters.
    fn error(&self, expr: &Expr, message: String) -> syn::Error {
        let values = self.names.iter().zip(self.variables);
        let values: Vec<_> = values.map(|(name, value)| format!("{name} = {value}")).collect();
        let place =
            if values.is_empty() { String::new() } else { format!("at {}, ", values.join(", ")) };
        syn::Error::new_spanned(&expr.origin, format!("{place}{message}"))
    }
}
