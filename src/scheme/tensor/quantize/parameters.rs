//! What the formulas of a tensor scheme leave to choose, found by evaluating them.

use nibblesmith_dsl::ir::encoding::{Table, Values};
use nibblesmith_dsl::ir::formula::Kind;
use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::tensor::{Expr, Form};
use nibblesmith_dsl::ir::types::Type;

use super::tables::{even_levels, row_table};
use crate::scheme::tensor::bound::Bound;
use crate::scheme::tensor::evaluate::Evaluator;
use crate::scheme::tensor::value::Value;
use crate::sys::error::ensure;
use crate::{Error, ErrorKind, Result};

/// The range of a factor that is chosen for a whole matrix. It keeps the factor, its reciprocal
/// and every weight finite.
const GAINS: [f32; 2] = [1e-30, 1e30];

const ROLES: [&str; 3] = ["scale", "zero", "offset"];

/// The reads that the quantizer chooses besides the code.
pub(super) struct Roles {
    /// The reads of the scale, the zero and the offset.
    pub shared: [Option<usize>; 3],
    /// The read of a row's level, or of the choice of a table.
    table: Option<usize>,
}

pub(super) struct Parameters {
    pub levels: Table,
    /// Multiplies every value of the scale's parameter.
    pub gain: f32,
    /// The scale, the zero and the offset, where the scheme has them.
    pub shared: [Option<Parameter>; 3],
}

pub(super) struct Parameter {
    pub values: Values,
    /// The bits to invert in a pattern of `values` before it is stored.
    pub flip: u32,
}

/// The scale, the zero and the offset.
fn shared_formulas(form: &Form) -> [Option<&Expr>; 3] {
    [Some(&form.scale), form.zero.as_ref(), form.offset.as_ref()]
}

impl Roles {
    pub fn new(bound: &Bound) -> Result<Self> {
        let (form, mut shared) = (bound.form, [None; 3]);
        let name = |read: usize| &bound.declaration.texts[form.reads[read].origin.0];
        for (role, formula) in shared_formulas(form).into_iter().enumerate() {
            // The quantizer tabulates the formula at the first weight, and trusts it at all others.
            if let Some(position) = formula.and_then(|formula| bare_position(form, formula)) {
                return Err(ErrorKind::Unsupported.error(format!(
                    "it can be read but not written: a group's {} depends on `{}` itself, and not \
                     only on what is stored there",
                    ROLES[role],
                    bound.declaration.text(position)
                )));
            }
            let mut stored = Vec::new();
            formula.into_iter().for_each(|formula| innermost_reads(form, formula, &mut stored));
            // What is the same everywhere is a setting, unless there is nothing else to choose.
            if stored.iter().any(|read| !read.is_uniform(&form.reads)) {
                stored.retain(|read| !read.is_uniform(&form.reads));
            }
            let mut reads = stored.iter().filter_map(|part| as_read(part));
            let Some(read) = reads.next() else { continue };
            if let Some(other) = reads.find(|&other| other != read) {
                return Err(ErrorKind::Unsupported.error(format!(
                    "it can be read but not written: a group's {} is made of both `{}` and `{}`, \
                     and the quantizer chooses only one",
                    ROLES[role],
                    name(read),
                    name(other)
                )));
            }
            ensure!(
                !shared.contains(&Some(read)),
                Unsupported,
                "it can be read but not written: `{}` is more than one of scale, zero and offset",
                name(read)
            );
            shared[role] = Some(read);
        }
        let table = match form.has_row_tables {
            true => Some(row_table(bound)?.0),
            false => form.choice,
        };
        let roles = Self { shared, table };
        for read in roles.chosen(bound) {
            let is_shared =
                form.reads[read].pieces.iter().any(|piece| roles.is_given(bound, piece.member));
            ensure!(
                !is_shared,
                Unsupported,
                "it can be read but not written: `{}` shares its tensor with what is not chosen",
                name(read)
            );
        }
        Ok(roles)
    }

    /// Whether the formulas read something from this tensor that the quantizer does not choose.
    pub fn is_given(&self, bound: &Bound, member: usize) -> bool {
        let reads = bound.form.reads.iter().enumerate();
        let mut given =
            reads.filter(|(index, _)| self.chosen(bound).all(|chosen| chosen != *index));
        given.any(|(_, read)| read.pieces.iter().any(|piece| piece.member == member))
    }

    fn chosen(&self, bound: &Bound) -> impl Iterator<Item = usize> + use<> {
        self.shared.into_iter().flatten().chain(self.table).chain([bound.form.code])
    }
}

/// A mention of `n` or `g` in `expr` that does not say where a chosen value lies.
fn bare_position<'f>(form: &'f Form, expr: &'f Expr) -> Option<&'f Expr> {
    let look_up = |read: usize| {
        let mut indices = form.reads[read].position();
        let looks_up = indices.any(|index| index.find(&|part| as_read(part).is_some()).is_some());
        looks_up
            .then(|| form.reads[read].position().find_map(|index| bare_position(form, index)))?
    };
    match expr.kind {
        Kind::Variable(_) => Some(expr).filter(|variable| !variable.is_uniform(&[])),
        Kind::Read(read) => look_up(read),
        _ => expr.operands.iter().find_map(|operand| bare_position(form, operand)),
    }
}

fn as_read(expr: &Expr) -> Option<usize> {
    if let Kind::Read(read) = expr.kind { Some(read) } else { None }
}

/// The reads of `expr`, except those that look another up.
fn innermost_reads<'f>(form: &'f Form, expr: &'f Expr, found: &mut Vec<&'f Expr>) {
    let Some(read) = as_read(expr) else {
        return expr.operands.iter().for_each(|operand| innermost_reads(form, operand, found));
    };
    let before = found.len();
    form.reads[read].position().for_each(|index| innermost_reads(form, index, found));
    if found.len() == before {
        found.push(expr);
    }
}

impl Parameters {
    /// Also chooses a float field of the scale that was left 0, so that the magnitude `peak` fits.
    pub fn new(bound: &mut Bound, roles: &Roles, peak: f32) -> Result<Self> {
        let form = bound.form;
        let factor = form.gain.as_ref().or(roles.shared[0].is_none().then_some(&form.scale));
        let is_free = |&member: &usize| {
            bound.values[member] == Value::Float(0.0)
                && factor
                    .is_some_and(|factor| factor.has(&[], &|kind| kind == Kind::Scalar(member)))
        };
        let Some((member, factor)) = (0..bound.values.len()).find(is_free).zip(factor) else {
            return Self::of(bound, roles);
        };
        let mut at = |value| {
            bound.values[member] = Value::Float(value);
            Evaluator::once(bound).floats(factor).map(|values| values[0])
        };
        let is_divisor = at(2.0)?.abs() < at(1.0)?.abs();
        let gain = if peak == 0.0 { 1.0 } else { peak / Self::of(bound, roles)?.reach() };
        let gain = gain.clamp(GAINS[0], GAINS[1]);
        bound.values[member] = Value::Float(if is_divisor { 1.0 / gain } else { gain });
        Self::of(bound, roles)
    }

    fn of(bound: &Bound, roles: &Roles) -> Result<Self> {
        let form = bound.form;
        let levels = if form.has_row_tables { even_levels(form) } else { bound.levels(0)? };
        let levels = Table::new(levels.into_iter().zip(0..));
        ensure!(!levels.values.is_empty(), "no level is finite");
        let mut gain =
            form.gain.as_ref().map_or(Ok(vec![1.0]), |gain| Evaluator::once(bound).floats(gain))?
                [0];
        let mut shared = [None, None, None];
        for (role, formula) in shared_formulas(form).into_iter().enumerate() {
            let Some(formula) = formula else { continue };
            let (mut values, factor) = parameter(bound, formula, roles.shared[role])?;
            let mut flip = 0;
            match (role, &mut values) {
                // Readers of byte-sized scales take them to be unsigned.
                (0, Values::Table(table)) => keep_within(table, [0.0, f32::INFINITY]),
                (0, _) => gain *= factor,
                // A zero beyond the levels is one that readers may take for another, wrapped round.
                (1, Values::Table(table)) => keep_within(table, ends(&levels)),
                (_, Values::Table(_)) => {}
                (_, Values::Float(format)) if factor.abs() == 1.0 => {
                    flip = u32::from(factor < 0.0) << (8 * format.bytes() - 1);
                }
                _ => return Err(unwritable(bound, formula)),
            }
            shared[role] = Some(Parameter { values, flip });
        }
        ensure!(
            gain.is_normal(),
            "every scale is multiplied by {gain}, so no weight can be stored"
        );
        Ok(Self { levels, gain, shared })
    }

    /// The largest weight that can be stored, if a scale that is a float is 1.
    fn reach(&self) -> f32 {
        let magnitude = |table| ends(table).into_iter().fold(0.0, |most, end| end.abs().max(most));
        let scale = match &self.shared[0] {
            Some(Parameter { values: Values::Table(table), .. }) => magnitude(table),
            _ => 1.0,
        };
        self.gain.abs() * scale * magnitude(&self.levels)
    }
}

/// The values that `formula` takes as `read` changes, and a factor that all floats have.
fn parameter(bound: &Bound, formula: &Expr, read: Option<usize>) -> Result<(Values, f32)> {
    let Some(read) = read else {
        return Ok((
            Values::Table(Table::new([(Evaluator::once(bound).floats(formula)?[0], 0)])),
            1.0,
        ));
    };
    let ty = bound.type_of(read);
    let Type::Float(format) = ty else {
        let (min, max) = ty.range().unwrap_or((0, (1 << ty.width()) - 1));
        let (min, max) = (min.max(i16::MIN.into()) as i64, max.min(u16::MAX.into()) as i64);
        let stored: Vec<i64> =
            (min..=max).map(|value| value & (u64::MAX >> (64 - ty.width())) as i64).collect();
        let values = Evaluator::tabulate(bound, formula, read, &stored)?;
        let patterns = (min..=max).map(|value| value as u32);
        return Ok((Values::Table(Table::new(values.into_iter().zip(patterns))), 1.0));
    };
    let doubling = match format {
        FloatFormat::F16 => 1 << 10,
        FloatFormat::Bf16 => 1 << 7,
        _ => 1 << 23,
    };
    let patterns = [0, 1, 2].map(|times| ty.one() as i64 + times * doubling);
    let values = Evaluator::tabulate(bound, formula, read, &patterns)?;
    match values[0] {
        one if values == [one, 2.0 * one, 4.0 * one] => Ok((Values::Float(format), one)),
        one if values == [one, 0.5 * one, 0.25 * one] => Ok((Values::Reciprocal(format), one)),
        _ => Err(unwritable(bound, formula)),
    }
}

fn unwritable(bound: &Bound, formula: &Expr) -> Error {
    let text = bound.declaration.text(formula);
    ErrorKind::Unsupported.error(format!(
        "it can be read but not written: the quantizer cannot solve `{text}` for its float"
    ))
}

fn ends(table: &Table) -> [f32; 2] {
    [table.values.first(), table.values.last()].map(|end| end.copied().unwrap_or(0.0))
}

/// Drops the values outside the range, unless that would drop all.
fn keep_within(table: &mut Table, [least, most]: [f32; 2]) {
    let entries = table.values.iter().copied().zip(table.patterns.iter().copied());
    let kept = Table::new(entries.filter(|(value, _)| (least..=most).contains(value)));
    if !kept.values.is_empty() {
        *table = kept;
    }
}
