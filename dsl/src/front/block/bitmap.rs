//! `#[unpack]`: runs a formula on bits that stand for themselves, to learn where each one goes.

use crate::front::formula::attributes::Definition;
use crate::front::formula::errors::bail;
use crate::front::formula::evaluate::Evaluator;
use crate::front::formula::expr::{Expr, Formula, Kind, Op};
use crate::front::formula::resolve::{self, Need, Place};
use crate::front::formula::scope::{Bit, Element, Field, Scope, Source};
use crate::ir::formula::{Evaluate, WORD_BITS};
use crate::ir::numerics::MAX_BLOCK;
use crate::ir::types::Type;

/// Values stay within this many bits, which the evaluator's integers hold with room for a carry.
const MAX_VALUE_BITS: usize = 126;

/// Adds an unpacked field to `scope`. A wrong one is added too, if its shape is known.
pub(super) fn declare(scope: &mut Scope, definition: &Definition) -> syn::Result<()> {
    let name = scope.fresh_name(&definition.name)?;
    let (ty, shape) = resolve::array_type(&definition.ty, MAX_BLOCK)?;
    let ty = ty.filter(|ty| (ty.is_float() || ty.width() <= 16) && shape.len() <= 1);
    scope.fields.push(Field {
        name,
        ty: ty.unwrap_or(Type::Unsigned(1)),
        length: shape.first().copied(),
        source: Source::Invalid,
    });
    if ty.is_none() {
        bail!(
            definition.ty,
            "an unpacked field is `u1` to `u16`, `i2` to `i16`, `f16`, `bf16`, `f32`, `e2m1`, \
             `e2m3`, `e3m2`, `e4m3`, `e5m2`, `e8m0` or an array of one of them"
        );
    }
    let formula =
        resolve::closure(scope, Place::Unpack, shape.len(), &definition.formula, Need::Integer)?;
    let field = scope.fields.len() - 1;
    let bits = (0..scope.fields[field].elements())
        .map(|index| claim(scope, &formula, Element { field, index }))
        .collect::<syn::Result<Vec<_>>>()?;
    for (index, bits) in bits.iter().enumerate() {
        claim_mixed(scope, &formula, Element { field, index }, bits)?;
    }
    scope.fields[field].source = Source::Unpacked { formula, bits };
    Ok(())
}

/// Finds the bits of `element`, and marks them as taken.
fn claim(scope: &mut Scope, formula: &Formula, element: Element) -> syn::Result<Vec<Bit>> {
    let bits = element_bits(scope, formula, element)?;
    for bit in &bits {
        if let Bit::Stored { at, .. } = *bit
            && let Some(owner) = scope.owners[at].replace(element)
        {
            refuse_trellis(scope, formula, [owner, element], &bits)?;
            return read_twice(scope, formula, at, [owner, element]);
        }
    }
    Ok(bits)
}

/// Values of one field that overlap are the windows of a trellis, unless they look like codes whose
/// position is wrong. `bits` are those of the second.
fn refuse_trellis(
    scope: &Scope,
    formula: &Formula,
    readers: [Element; 2],
    bits: &[Bit],
) -> syn::Result<()> {
    if readers[0].field != readers[1].field {
        return Ok(());
    }
    let earlier = element_bits(scope, formula, readers[0])?;
    let (common, width) = (bits.iter().filter(|bit| earlier.contains(bit)).count(), bits.len());
    if common < width && (width > 8 && 2 * common >= width || width > 4 && 3 * common >= 2 * width)
    {
        let [first, second] = readers.map(|element| scope.element_name(element));
        bail!(
            formula.body.origin,
            "`{first}` and `{second}` share {common} bits, as the states of a trellis do. {}",
            super::TRELLIS
        );
    }
    Ok(())
}

/// Marks what the exclusive ors among `bits` read. The values of one field may share those bits.
fn claim_mixed(
    scope: &mut Scope,
    formula: &Formula,
    element: Element,
    bits: &[Bit],
) -> syn::Result<()> {
    for at in bits.iter().filter(|bit| matches!(bit, Bit::Xor { .. })).flat_map(|bit| bit.sources())
    {
        let owner = *scope.owners[at].get_or_insert(element);
        if owner.field != element.field {
            return read_twice(scope, formula, at, [owner, element]);
        }
    }
    Ok(())
}

fn read_twice<T>(
    scope: &Scope,
    formula: &Formula,
    at: usize,
    readers: [Element; 2],
) -> syn::Result<T> {
    let [first, second] = readers.map(|element| scope.element_name(element));
    bail!(
        formula.body.origin,
        "{} is read twice, by `{first}` and by `{second}`; correct the index, the shift or the width",
        scope.bit_name(at)
    );
}

fn element_bits(scope: &Scope, formula: &Formula, element: Element) -> syn::Result<Vec<Bit>> {
    let index = [element.index];
    let evaluator = Evaluator::new(scope).at(formula, &index);
    let value = trace(&evaluator, &formula.body)?;
    let name = || scope.element_name(element);
    let bit = |place| match value.get(place) {
        Traced::Known(bit) => Ok(bit),
        Traced::Mixed(expr) if expr.kind == Kind::Binary(Op::Xor) => bail!(
            expr.origin,
            "bit {place} of `{}` is no exclusive or of stored bits that lie within 32 of each other",
            name()
        ),
        Traced::Mixed(expr) => bail!(
            expr.origin,
            "bit {place} of `{}` depends on several stored bits; mask the parts with `&`",
            name()
        ),
        Traced::PastEnd(call, field) => bail!(
            call.origin,
            "`{}` reads past the end of `{}`, which holds {} bits; \
             correct the position or the length",
            name(),
            field.name,
            field.total_bits()
        ),
    };
    let width = scope.type_of(element).width() as usize;
    let bits = (0..width).map(bit).collect::<syn::Result<Vec<_>>>()?;
    if bits.iter().all(|bit| matches!(bit, Bit::Constant(_))) {
        bail!(formula.body.origin, "`{}` gets no stored bit; check the shift and the mask", name());
    }
    Ok(bits)
}

/// A bit of an intermediate value. A bad one is an error only if it reaches the field.
#[derive(Clone, Copy)]
enum Traced<'a> {
    Known(Bit),
    Mixed(&'a Expr),
    PastEnd(&'a Expr, &'a Field),
}

const ZERO: Traced = Traced::Known(Bit::Constant(false));

/// An integer in two's complement.
struct Value<'a> {
    low: Vec<Traced<'a>>,
    /// Every bit above those.
    sign: Traced<'a>,
}

impl<'a> Value<'a> {
    fn constant(value: i128) -> Self {
        let bit = |place: u32| Traced::Known(Bit::Constant(value >> place & 1 == 1));
        let width = i128::BITS - value.max(!value).leading_zeros();
        Self { low: (0..width).map(bit).collect(), sign: bit(i128::BITS - 1) }
    }

    fn get(&self, place: usize) -> Traced<'a> {
        self.low.get(place).copied().unwrap_or(self.sign)
    }

    fn shifted_left(mut self, amount: usize) -> Self {
        self.low.splice(..0, vec![ZERO; amount]);
        self
    }

    fn shifted_right(mut self, amount: usize) -> Self {
        self.low.drain(..amount.min(self.low.len()));
        self
    }

    fn combined(self, op: Op, other: Self, expr: &'a Expr) -> Self {
        let mut may_carry = false;
        let mut combine = |a: Traced<'a>, b: Traced<'a>| {
            let constant = |traced| match traced {
                Traced::Known(Bit::Constant(value)) => Some(value),
                _ => None,
            };
            let (fixed, free) = if constant(a) == Some(false) || constant(b).is_none() {
                (constant(a), b)
            } else {
                (constant(b), a)
            };
            may_carry |= op == Op::Add && fixed != Some(false);
            match (op, fixed, free) {
                _ if may_carry => Traced::Mixed(expr),
                (_, None, _) => match (op, a, b) {
                    (Op::Xor, Traced::Known(a), Traced::Known(b)) => {
                        a.xor(b).map_or(Traced::Mixed(expr), Traced::Known)
                    }
                    _ => Traced::Mixed(expr),
                },
                (Op::And, Some(false), _) => ZERO,
                (Op::Or, Some(true), _) => Traced::Known(Bit::Constant(true)),
                (Op::Xor, Some(true), Traced::Known(bit)) => Traced::Known(bit.inverted()),
                _ => free,
            }
        };
        let places = 0..self.low.len().max(other.low.len());
        let low = places.map(|place| combine(self.get(place), other.get(place))).collect();
        Self { low, sign: combine(self.sign, other.sign) }
    }
}

fn trace<'a>(evaluator: &Evaluator<'a>, expr: &'a Expr) -> syn::Result<Value<'a>> {
    if !expr.reads_data() {
        return evaluator.integer(expr).map(Value::constant);
    }
    let scope = evaluator.scope;
    let value = match (expr.kind, &expr.operands[..]) {
        (Kind::Field(field), _) => {
            let element = evaluator.element(field, expr)?;
            let low: Vec<_> = scope.bits(element).into_iter().map(Traced::Known).collect();
            let is_signed = matches!(scope.type_of(element), Type::Signed(_));
            Some(Value { sign: if is_signed { low[low.len() - 1] } else { ZERO }, low })
        }
        (Kind::Stream(field, _), [at]) if !at.reads_data() => {
            let (start, field) = (evaluator.stream_start(field, expr)?, &scope.fields[field]);
            let first = 8 * field.offset().expect("formulas unpack the struct's fields");
            let bit = |at| match at < field.total_bits() {
                true => Traced::Known(Bit::Stored { at: first + at, inverted: false }),
                false => Traced::PastEnd(expr, field),
            };
            Some(Value { low: (start..start + WORD_BITS).map(bit).collect(), sign: ZERO })
        }
        (Kind::If, [condition, ..]) if !condition.reads_data() => {
            Some(trace(evaluator, evaluator.branch(expr)?)?)
        }
        (Kind::Binary(op @ (Op::And | Op::Or | Op::Xor | Op::Add)), [left, right]) => {
            Some(trace(evaluator, left)?.combined(op, trace(evaluator, right)?, expr))
        }
        (Kind::Binary(op), [data, constant]) if !constant.reads_data() => {
            moved(evaluator, expr, op, trace(evaluator, data)?, evaluator.integer(constant)?)?
        }
        (Kind::Binary(op @ Op::Multiply), [constant, data]) if !constant.reads_data() => {
            moved(evaluator, expr, op, trace(evaluator, data)?, evaluator.integer(constant)?)?
        }
        _ => None,
    };
    match value {
        Some(value) if value.low.len() <= MAX_VALUE_BITS => Ok(value),
        Some(_) => Err(evaluator.error(expr, format!("this exceeds {MAX_VALUE_BITS} bits"))),
        None => bail!(
            expr.origin,
            "an `unpack` formula only moves bits, with `>>`, `<<`, `&`, `|` and `^`, to places \
             that the index alone decides; do other arithmetic in `value`"
        ),
    }
}

/// `value op constant`, if that is a shift or a mask.
fn moved<'a>(
    evaluator: &Evaluator,
    expr: &Expr,
    op: Op,
    mut value: Value<'a>,
    constant: i128,
) -> syn::Result<Option<Value<'a>>> {
    let exponent = (constant > 0 && constant.count_ones() == 1).then(|| constant.ilog2() as usize);
    let is_unsigned = matches!(value.sign, Traced::Known(Bit::Constant(false)));
    Ok(Some(match (op, exponent) {
        (Op::ShiftLeft, _) => value.shifted_left(evaluator.shift(expr, constant)?),
        (Op::ShiftRight, _) => value.shifted_right(evaluator.shift(expr, constant)?),
        (Op::Multiply, Some(exponent)) => value.shifted_left(exponent),
        (Op::Quotient, Some(exponent)) if is_unsigned => value.shifted_right(exponent),
        (Op::Remainder, Some(exponent)) if is_unsigned => {
            value.low.truncate(exponent);
            value
        }
        _ => return Ok(None),
    }))
}
