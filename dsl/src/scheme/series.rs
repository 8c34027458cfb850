//! An expression that has one value for each group, compiled for the reader.
//!
//! Only `+`, `-`, `*`, `/` and `if` are left for run time. Everything else is tabulated here, so
//! that no block, whatever its bytes, can overflow or index out of range.

use super::errors::bail;
use super::expr::{Expr, Kind, Op};
use super::reader::{Arithmetic, Batch, Calculation, Gather, Word};
use super::scope::Element;
use super::specialize::Context;
use super::types::{Number, Type};
use crate::numerics::{FloatFormat, QUAD, Small};

const MAX_LOOKUP_BITS: u32 = 12;
const MAX_LOOKUP_ENTRIES: usize = 1 << 16;

/// The least and the greatest value of an integer, or `None` for a float.
type Range = Option<(i128, i128)>;

pub(super) struct Series {
    pub group: usize,
    pub range: Range,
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
        let (min, max) = self.range?;
        let (min, max) = (min.try_into().ok()?, max.try_into().ok()?);
        Some(Small { group: self.group, min, max, step: 1 }).filter(Small::fits_byte)
    }

    /// Chooses a float's format. A bare or negated field keeps its own, and is only copied.
    pub fn choose_format(&mut self, context: &Context) -> FloatFormat {
        let copy = |case: &Case| match &case.calculation {
            Calculation::Float { format, .. } => Some((*format, 0)),
            Calculation::Negate(inner) => match **inner {
                Calculation::Float { format, .. } => Some((format, 1 << (8 * format.bytes() - 1))),
                _ => None,
            },
            _ => None,
        };
        let copies = self.cases.iter().map(copy).collect::<Option<Vec<_>>>();
        let Some(copies) = copies.filter(|all| all.iter().all(|copy| copy.0 == all[0].0)) else {
            return self.narrow(context).unwrap_or(FloatFormat::F32);
        };
        for (case, &(_, flip)) in self.cases.iter_mut().zip(&copies) {
            case.calculation = Calculation::Copy { flip };
        }
        copies[0].0
    }

    /// Has it give `bf16` bits, if that holds every value that it can have.
    fn narrow(&mut self, context: &Context) -> Option<FloatFormat> {
        let widths =
            self.cases.iter().map(|case| case.types.iter().map(|ty| ty.width()).sum::<u32>());
        let entries = widths.map(|width| (width <= MAX_LOOKUP_BITS).then(|| 1 << width));
        if entries.sum::<Option<usize>>()? > MAX_LOOKUP_ENTRIES {
            return None;
        }
        let narrowed = self.cases.iter().map(|case| case.as_bf16(context));
        let narrowed = narrowed.collect::<Option<Vec<_>>>()?;
        for (case, calculation) in self.cases.iter_mut().zip(narrowed) {
            case.calculation = calculation;
        }
        Some(FloatFormat::Bf16)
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

impl Case {
    fn as_bf16(&self, context: &Context) -> Option<Calculation> {
        let inputs: Vec<_> = self.types.iter().copied().enumerate().collect();
        let upper_half = |value| match value {
            Number::Float(value) if value.to_bits() as u16 == 0 => {
                Some(Number::Integer((value.to_bits() >> 16).into()))
            }
            _ => None,
        };
        let values = context.tabulate(&self.expr, &inputs).ok()?;
        let table: Vec<_> = values.into_iter().map(upper_half).collect::<Option<_>>()?;
        let inputs = inputs.into_iter().map(|(input, ty)| (input, ty.width())).collect();
        Some(match table[..] {
            [only] => Calculation::Constant(only),
            _ => Calculation::Lookup { inputs, table },
        })
    }
}

struct Compiler<'a> {
    context: &'a Context<'a>,
    types: Vec<Type>,
    /// Table entries made so far.
    entries: usize,
}

impl Compiler<'_> {
    fn compile(&mut self, expr: &Expr) -> syn::Result<(Calculation, Range)> {
        let (calculation, range) = match (expr.kind, &expr.operands[..]) {
            (Kind::Literal(value), _) => (Calculation::Constant(value), range_of(value)),
            (Kind::Input(input), _) => match self.types[input] {
                ty @ Type::Unsigned(..=32) => (Calculation::Unsigned { input }, ty.range()),
                ty @ Type::Signed(width @ ..=32) => {
                    (Calculation::Signed { input, width }, ty.range())
                }
                Type::Float(format) => (Calculation::Float { input, format }, None),
                _ => self.look_up(expr)?,
            },
            (Kind::Negate, [inner]) => {
                let (inner, range) = self.compile(inner)?;
                (Calculation::Negate(Box::new(inner)), range.map(|(min, max)| (-max, -min)))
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
        if let Some((min, max)) = range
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
    ) -> syn::Result<(Calculation, Range)> {
        let mut operand = |operand: &Expr| -> syn::Result<_> {
            Ok(match self.compile(operand)? {
                (integer, Some(_)) if expr.is_float => (Calculation::ToFloat(integer.into()), None),
                compiled => compiled,
            })
        };
        let (left, right) = (operand(left)?, operand(right)?);
        let range = left.1.zip(right.1).and_then(|((a, b), (c, d))| match op {
            Arithmetic::Add => Some((a + c, b + d)),
            Arithmetic::Subtract => Some((a - d, b - c)),
            _ => [a * c, a * d, b * c, b * d].map(|x| Some((x, x))).into_iter().reduce(union)?,
        });
        Ok((Calculation::Arithmetic(op, Box::new([left.0, right.0])), range))
    }

    fn look_up(&mut self, expr: &Expr) -> syn::Result<(Calculation, Range)> {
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
        let range = table.iter().copied().map(range_of).reduce(union).flatten();
        let inputs = inputs.into_iter().map(|(input, ty)| (input, ty.width())).collect();
        Ok((Calculation::Lookup { inputs, table }, range))
    }

    /// Whether both operands read one input, so that only a table gives the true range.
    fn is_correlated(&self, expr: &Expr) -> bool {
        let separately: u32 = expr.operands.iter().map(|operand| self.width(operand)).sum();
        !expr.is_float && self.width(expr) < separately.min(MAX_LOOKUP_BITS + 1)
    }

    fn inputs(&self, expr: &Expr) -> Vec<(usize, Type)> {
        let is_read = |input| expr.find(&|part| part.kind == Kind::Input(input)).is_some();
        self.types.iter().copied().enumerate().filter(|&(input, _)| is_read(input)).collect()
    }

    fn width(&self, expr: &Expr) -> u32 {
        self.inputs(expr).iter().map(|(_, ty)| ty.width()).sum()
    }
}

fn range_of(value: Number) -> Range {
    if let Number::Integer(value) = value { Some((value, value)) } else { None }
}

fn union(a: Range, b: Range) -> Range {
    a.zip(b).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1)))
}
