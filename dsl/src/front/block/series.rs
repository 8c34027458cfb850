//! An expression that has one value for each group, compiled for the reader.
//!
//! Only `+`, `-`, `*`, `/` and `if` are left for run time. Everything else is tabulated here, so
//! that no block, whatever its bytes, can overflow or index out of range.

use std::collections::HashMap;

use super::range::{Range, union};
use super::reader::{Arithmetic, Batch, Calculation, Gather, Word};
use super::specialize::Context;
use crate::front::formula::errors::bail;
use crate::front::formula::expr::{Expr, Kind, Op};
use crate::front::formula::scope::Element;
use crate::ir::numerics::{FloatFormat, QUAD, Small};
use crate::ir::types::{Number, Type, power_of_two};

const MAX_LOOKUP_BITS: u32 = 12;
const MAX_LOOKUP_ENTRIES: usize = 1 << 16;

pub(super) struct Series {
    pub group: usize,
    /// `None` for a float.
    pub range: Option<Range>,
    cases: Vec<Case>,
}

/// The groups that share a calculation.
struct Case {
    calculation: Calculation,
    /// What it calculates, and the types of the inputs.
    expr: Expr,
    types: Vec<Type>,
    /// The number of each group, and its inputs.
    groups: Vec<(usize, Vec<Element>)>,
}

impl Series {
    pub fn new(context: &Context, expr: &Expr) -> syn::Result<Self> {
        Self::with_group(context, expr, context.group(expr, QUAD)?)
    }

    pub fn with_group(context: &Context, expr: &Expr, group: usize) -> syn::Result<Self> {
        let (mut cases, mut ranges) = (Vec::<Case>::new(), Vec::new());
        let mut compiler = Compiler { context, types: Vec::new(), entries: 0 };
        for number in 0..context.block / group {
            let residual = context.specialize(expr, number * group)?;
            let (types, expr) = (context.input_types(&residual), residual.expr);
            let member = (number, residual.inputs);
            if let Some(case) =
                cases.iter_mut().find(|case| case.types == types && case.expr == expr)
            {
                case.groups.push(member);
                continue;
            }
            compiler.types.clone_from(&types);
            let (calculation, range) = compiler.compile(&expr)?;
            cases.push(Case { calculation, expr, types, groups: vec![member] });
            ranges.push(range);
        }
        Ok(Self { group, range: ranges.into_iter().reduce(union).flatten(), cases })
    }

    /// Its description, if it is an integer that fits a byte.
    pub fn small(&self) -> Option<Small> {
        let Range { min, max, step } = self.range?;
        let step = step.max(1).try_into().ok()?;
        let (min, max) = (min.try_into().ok()?, max.try_into().ok()?);
        Some(Small { group: self.group, min, max, step }).filter(Small::fits_byte)
    }

    /// If it is a bare or negated float field, has it copy the bits, and gives their format.
    pub fn copy(&mut self) -> Option<FloatFormat> {
        let copy = |case: &Case| match &case.calculation {
            Calculation::Float { format, .. } => Some((*format, 0)),
            Calculation::Negate(inner) => match **inner {
                Calculation::Float { format, .. } => Some((format, 1 << (8 * format.bytes() - 1))),
                _ => None,
            },
            _ => None,
        };
        let copies = self.cases.iter().map(copy).collect::<Option<Vec<_>>>();
        let copies = copies.filter(|all| all.iter().all(|copy| copy.0 == all[0].0))?;
        for (case, &(_, flip)) in self.cases.iter_mut().zip(&copies) {
            case.calculation = Calculation::Copy { flip };
        }
        Some(copies[0].0)
    }

    /// Has a float give the bits of the narrowest format that holds every value that it can have.
    /// The second result is a gain that they need: 1, or with `constant`, that times a power of two.
    pub fn choose_format(
        &mut self,
        context: &Context,
        constant: Option<f32>,
    ) -> (FloatFormat, f32) {
        if let Some(format) = self.copy() {
            return (format, 1.0);
        }
        let Some(tables) = self.tables(context) else { return (FloatFormat::F32, 1.0) };
        let bytes = gains(&tables, constant).find(|&gain| self.narrow(&tables, e4m3_bits(gain)));
        let upper_half = |value: f32| (value.to_bits() as u16 == 0).then(|| value.to_bits() >> 16);
        match bytes {
            Some(gain) => (FloatFormat::E4m3, gain),
            None if self.narrow(&tables, upper_half) => (FloatFormat::Bf16, 1.0),
            None => (FloatFormat::F32, 1.0),
        }
    }

    /// For each case, the value of every pattern of its inputs, unless there are too many.
    fn tables(&self, context: &Context) -> Option<Vec<Vec<f32>>> {
        let widths =
            self.cases.iter().map(|case| case.types.iter().map(|ty| ty.width()).sum::<u32>());
        let entries = widths.map(|width| (width <= MAX_LOOKUP_BITS).then(|| 1 << width));
        if entries.sum::<Option<usize>>()? > MAX_LOOKUP_ENTRIES {
            return None;
        }
        let table = |case: &Case| {
            let inputs: Vec<_> = case.types.iter().copied().enumerate().collect();
            let values = context.tabulate(&case.expr, &inputs).ok()?;
            Some(values.into_iter().map(Number::to_f32).collect())
        };
        self.cases.iter().map(table).collect()
    }

    /// Has it look up the `bits` of its values, if all have some.
    fn narrow(&mut self, tables: &[Vec<f32>], bits: impl Fn(f32) -> Option<u32>) -> bool {
        let entry = |&value: &f32| bits(value).map(|bits| Number::Integer(bits.into()));
        let narrowed = tables.iter().map(|table| table.iter().map(entry).collect());
        let Some(narrowed) = narrowed.collect::<Option<Vec<Vec<_>>>>() else { return false };
        for (case, table) in self.cases.iter_mut().zip(narrowed) {
            let inputs = case.types.iter().map(|ty| ty.width()).enumerate().collect();
            case.calculation = match table[..] {
                [only] => Calculation::Constant(only),
                _ => Calculation::Lookup { inputs, table },
            };
        }
        true
    }

    /// The steps that write its words, from `first` on.
    pub fn into_batches(self, context: &Context, first: usize) -> Vec<Batch> {
        let scope = context.scope;
        let gather = |input| Gather::new(&scope.bits(input), scope.block_bytes);
        let word = |(number, inputs): (usize, Vec<Element>)| Word {
            index: first + number,
            inputs: inputs.into_iter().map(gather).collect(),
        };
        let batch = |Case { calculation, groups, .. }| Batch {
            calculation,
            words: groups.into_iter().map(word).collect(),
        };
        self.cases.into_iter().map(batch).collect()
    }
}

/// The gains under which `tables` might be bytes, from 1 on. A constant is left in a wider format.
fn gains(tables: &[Vec<f32>], constant: Option<f32>) -> impl Iterator<Item = f32> + use<> {
    let greatest = tables.iter().flatten().fold(0.0, |most, value| value.abs().max(most));
    // This one sends the greatest value to the last binade, which leaves the most room below it.
    let fitted = constant.map(|constant| {
        let exponent = ((greatest / constant).abs().to_bits() >> 23) as i32 - 127;
        constant * power_of_two(exponent - 8) as f32
    });
    let varies = tables.iter().any(|table| table.len() > 1);
    [Some(1.0), fitted].into_iter().flatten().filter(move |gain| varies && gain.is_normal())
}

/// Finds the byte that gives a value when it is multiplied by `gain`.
fn e4m3_bits(gain: f32) -> impl Fn(f32) -> Option<u32> {
    let entry = |bits| ((FloatFormat::E4m3.value(bits) * gain).to_bits(), bits);
    let known: HashMap<u32, u32> = (0..256).rev().map(entry).collect();
    move |value| known.get(&value.to_bits()).copied()
}

struct Compiler<'a> {
    context: &'a Context<'a>,
    types: Vec<Type>,
    /// Table entries made so far.
    entries: usize,
}

impl Compiler<'_> {
    fn compile(&mut self, expr: &Expr) -> syn::Result<(Calculation, Option<Range>)> {
        let (calculation, range) = match (expr.kind, &expr.operands[..]) {
            (Kind::Literal(value), _) => (Calculation::Constant(value), Range::of(value)),
            (Kind::Read(input), _) => match self.types[input] {
                ty @ Type::Unsigned(..=32) => (Calculation::Unsigned { input }, Range::of_type(ty)),
                ty @ Type::Signed(width @ ..=32) => {
                    (Calculation::Signed { input, width }, Range::of_type(ty))
                }
                Type::Float(format) => (Calculation::Float { input, format }, None),
                _ => self.look_up(expr)?,
            },
            (Kind::Negate, [inner]) => {
                let (inner, range) = self.compile(inner)?;
                (Calculation::Negate(Box::new(inner)), range.map(Range::negated))
            }
            (Kind::Binary(op), [left, right]) if !self.is_correlated(expr) => match op {
                Op::Add => self.arithmetic(Arithmetic::Add, expr, [left, right])?,
                Op::Subtract => self.arithmetic(Arithmetic::Subtract, expr, [left, right])?,
                Op::Multiply => self.arithmetic(Arithmetic::Multiply, expr, [left, right])?,
                Op::FloatDivide => self.arithmetic(Arithmetic::Divide, expr, [left, right])?,
                _ => self.look_up(expr)?,
            },
            (Kind::If, [condition, then, otherwise]) if self.width(expr) > MAX_LOOKUP_BITS => {
                let (then, otherwise) = (self.compile(then)?, self.compile(otherwise)?);
                let parts = Box::new([self.compile(condition)?.0, then.0, otherwise.0]);
                (Calculation::Select(parts), union(then.1, otherwise.1))
            }
            _ => self.look_up(expr)?,
        };
        if let Some(Range { min, max, .. }) = range
            && (i64::try_from(min).is_err() || i64::try_from(max).is_err())
        {
            bail!(expr.origin, "this ranges from {min} to {max}, beyond 64 bits; make it a float");
        }
        Ok((calculation, range))
    }

    fn arithmetic(
        &mut self,
        op: Arithmetic,
        expr: &Expr,
        [left, right]: [&Expr; 2],
    ) -> syn::Result<(Calculation, Option<Range>)> {
        let mut operand = |operand: &Expr| -> syn::Result<_> {
            Ok(match self.compile(operand)? {
                (integer, Some(_)) if expr.is_float => (Calculation::ToFloat(integer.into()), None),
                compiled => compiled,
            })
        };
        let (left, right) = (operand(left)?, operand(right)?);
        let range = left.1.zip(right.1).map(|(a, b)| match op {
            Arithmetic::Add => a.plus(b),
            Arithmetic::Subtract => a.plus(b.negated()),
            _ => a.times(b),
        });
        Ok((Calculation::Arithmetic(op, Box::new([left.0, right.0])), range))
    }

    fn look_up(&mut self, expr: &Expr) -> syn::Result<(Calculation, Option<Range>)> {
        let (inputs, width) = (self.inputs(expr), self.width(expr));
        if width > MAX_LOOKUP_BITS {
            bail!(
                expr.origin,
                "this reads {width} bits of a group, but beyond {MAX_LOOKUP_BITS} only `+`, `-`, \
                 `*` and `/` on fields of up to 32 bits are possible; \
                 cut out the bits that matter with `#[unpack]`"
            );
        }
        self.entries += 1 << width;
        if self.entries > MAX_LOOKUP_ENTRIES {
            bail!(
                expr.origin,
                "tabulating this for every group takes over {MAX_LOOKUP_ENTRIES} entries; \
                 move what depends on `i` into an `#[unpack]` formula"
            );
        }
        let table = self.context.tabulate(expr, &inputs)?;
        let range = table.iter().copied().map(Range::of).reduce(union).flatten();
        let inputs = inputs.into_iter().map(|(input, ty)| (input, ty.width())).collect();
        Ok((Calculation::Lookup { inputs, table }, range))
    }

    /// Whether both operands read one input, so that only a table gives the true range.
    fn is_correlated(&self, expr: &Expr) -> bool {
        let separately: u32 = expr.operands.iter().map(|operand| self.width(operand)).sum();
        !expr.is_float && self.width(expr) < separately.min(MAX_LOOKUP_BITS + 1)
    }

    fn inputs(&self, expr: &Expr) -> Vec<(usize, Type)> {
        let is_read = |input| expr.find(&|part| part.kind == Kind::Read(input)).is_some();
        self.types.iter().copied().enumerate().filter(|&(input, _)| is_read(input)).collect()
    }

    fn width(&self, expr: &Expr) -> u32 {
        self.inputs(expr).iter().map(|(_, ty)| ty.width()).sum()
    }
}
