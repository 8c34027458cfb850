//! How often each part of `value` changes along the block.

use std::collections::HashMap;

use super::specialize::Context;
use crate::front::formula::errors::bail;
use crate::front::formula::evaluate::Evaluator;
use crate::front::formula::expr::{Expr, Kind, Op};
use crate::front::formula::scope::{Bit, Element};
use crate::gcd;
use crate::ir::formula::Evaluate;
use crate::ir::formula::families::TRANSFORM_ADVICE;
use crate::ir::formula::form::Parts;
use crate::ir::numerics::QUAD;

/// The first weight that reads each element, and whether it does so as a code.
pub(super) type Users = HashMap<Element, (usize, bool)>;

impl Context<'_> {
    /// Checks that every field serves one weight or whole groups. The other methods rely on it.
    pub fn check_variation(&self) -> syn::Result<Users> {
        self.check_mixing()?;
        self.check_indices(&self.value.body)?;
        self.check_terms(&self.value.body)?;
        let mut users = HashMap::new();
        (0..self.block).try_for_each(|i| self.check_reads(&self.value.body, i, &mut users))?;
        Ok(users)
    }

    /// Refuses an unpacked array of which `value` reads only a part. A wrong block or group length
    /// shows in no other way, and decodes to plausible numbers.
    pub fn check_coverage(&self, users: &Users) -> syn::Result<()> {
        for (field, declared) in self.scope.fields.iter().enumerate() {
            let is_read = |&index: &usize| users.contains_key(&Element { field, index });
            let (read, unread): (Vec<_>, Vec<_>) = (0..declared.elements()).partition(is_read);
            if declared.offset().is_none() && !read.is_empty() && !unread.is_empty() {
                let mention = self.value.body.find(&|part| part.kind == Kind::Field(field));
                bail!(
                    mention.expect("the field is read").origin,
                    "a block of {} weights reads {} of the {} values of `{}`, and never `{}`; \
                     correct the index, `block` or the length",
                    self.block,
                    read.len(),
                    declared.elements(),
                    declared.name,
                    declared.element_name(unread[0])
                );
            }
        }
        Ok(())
    }

    /// The length of the runs in which `expr` stays the same, looking at every `step`th weight.
    pub fn group(&self, expr: &Expr, step: usize) -> syn::Result<usize> {
        let (mut group, mut previous) = (self.block, self.specialize(expr, 0)?);
        for i in (step..self.block).step_by(step) {
            let current = self.specialize(expr, i)?;
            if current != previous {
                group = gcd(group, i);
            }
            previous = current;
        }
        Ok(group)
    }

    /// Whether `expr` is a field that changes with every weight.
    pub fn is_code(&self, expr: &Expr) -> bool {
        matches!(expr.kind, Kind::Field(_)) && self.index(expr, 0) != self.index(expr, 1)
    }

    /// Unchecked, because the mention may lie in a branch that position `i` does not take.
    fn index(&self, mention: &Expr, i: usize) -> Option<i128> {
        Evaluator::new(self.scope).at(self.value, &[i]).integer(mention.operands.first()?).ok()
    }

    /// Refuses a sum of several elements of an array, one of which is another weight's code.
    fn check_mixing(&self) -> syn::Result<()> {
        let elements = |expr: &Expr, field: usize, i: usize| {
            let mention = expr.find(&|part| part.kind == Kind::Field(field))?;
            self.index(mention, i)
        };
        let mixes = |sum: &Expr| {
            let (Kind::Binary(Op::Add | Op::Subtract), [a, b]) = (sum.kind, &sum.operands[..])
            else {
                return false;
            };
            (0..self.scope.fields.len()).any(|field| {
                let [first, second] = [0, 1].map(|i| [a, b].map(|term| elements(term, field, i)));
                let is_pair = matches!(first, [Some(a), Some(b)] if a != b);
                let is_shared = is_pair && second.iter().all(|element| first.contains(element));
                is_shared && self.scope.fields[field].elements() == self.block
            })
        };
        if let Some(sum) = self.value.body.find(&mixes) {
            bail!(sum.origin, "this mixes the codes of several weights; {TRANSFORM_ADVICE}");
        }
        Ok(())
    }

    fn check_indices(&self, expr: &Expr) -> syn::Result<()> {
        let Kind::Field(field) = expr.kind else {
            return expr.operands.iter().try_for_each(|operand| self.check_indices(operand));
        };
        let changes = |i: &usize| self.index(expr, *i) != self.index(expr, i - 1);
        if !self.is_code(expr)
            && let Some(i) = (1..self.block).filter(|i| !i.is_multiple_of(QUAD)).find(changes)
        {
            bail!(
                expr.origin,
                "the index of `{}` changes at i = {i}; it must change with every weight, \
                 or after groups whose length is a multiple of {QUAD}{}",
                self.scope.fields[field].name,
                self.unpack_advice(field)
            );
        }
        Ok(())
    }

    /// For a field of the struct that `value` shifts or masks, as C code for a format does.
    fn unpack_advice(&self, field: usize) -> &'static str {
        let is_cut = |part: &Expr| {
            matches!(part.kind, Kind::Binary(Op::ShiftRight | Op::And))
                && part.find(&|inner| inner.kind == Kind::Field(field)).is_some()
        };
        if self.scope.fields[field].offset().is_some() && self.value.body.find(&is_cut).is_some() {
            "; move the shift and mask into `#[unpack(q: [u4; 32] = |i| ...)]`, and use `q[i]` here"
        } else {
            ""
        }
    }

    fn check_terms(&self, expr: &Expr) -> syn::Result<()> {
        if expr.is_arithmetic() {
            return expr.operands.iter().try_for_each(|operand| self.check_terms(operand));
        }
        // A group may choose the table, and its choice is then a part of every code.
        if let (Kind::Table(_), [choice, code]) = (expr.kind, &expr.operands[..])
            && matches!(choice.kind, Kind::Field(_))
            && self.has_code(code)
        {
            return self.check_terms(code);
        }
        if self.has_code(expr) {
            let is_shared =
                |part: &Expr| matches!(part.kind, Kind::Field(_)) && !self.is_code(part);
            if let Some(shared) = expr.find(&is_shared) {
                if expr.kind == Kind::If {
                    bail!(
                        shared.origin,
                        "this belongs to a group, so it cannot share an `if` with a code; \
                         move it out, as in `d * if sign[i] == 1 {{ -1 }} else {{ 1 }}`"
                    );
                }
                bail!(
                    shared.origin,
                    "this belongs to a group, so it can only multiply the level or be added to \
                     it; write `value` as `scale * (level - zero) + offset`"
                );
            }
            return Ok(());
        }
        match self.group(expr, 1)? {
            group if group.is_multiple_of(QUAD) => Ok(()),
            _ if matches!(expr.kind, Kind::Table(_)) && expr.reads_data() => bail!(
                expr.origin,
                "a codebook's row is picked by a bare field, as in `GRID[ix[i / 8]][i % 8]`; \
                 cut that field out with `#[unpack]`"
            ),
            1 if !expr.reads_data() => {
                bail!(
                    expr.origin,
                    "this changes with every weight, but is no code; {TRANSFORM_ADVICE}"
                )
            }
            group => bail!(
                expr.origin,
                "this has a group length of {group} and reads no code; \
                 make its groups a multiple of {QUAD}"
            ),
        }
    }

    fn check_reads(&self, expr: &Expr, i: usize, users: &mut Users) -> syn::Result<()> {
        let position = [i];
        let evaluator = Evaluator::new(self.scope).at(self.value, &position);
        match (expr.kind, &expr.operands[..]) {
            (Kind::Field(field), _) => {
                let (element, is_code) = (evaluator.element(field, expr)?, self.is_code(expr));
                match users.get(&element) {
                    None => {
                        users.insert(element, (i, is_code));
                        self.check_not_unpacked(expr, element)
                    }
                    Some(&(first, was_code)) if first != i && (is_code || was_code) => bail!(
                        expr.origin,
                        "`{}` is read twice, by weights {first} and {i}; \
                         give each weight a code of its own{}",
                        self.scope.element_name(element),
                        self.unpack_advice(field)
                    ),
                    Some(_) => Ok(()),
                }
            }
            (Kind::If, [condition, ..]) if !condition.reads_data() => {
                self.check_reads(evaluator.branch(expr)?, i, users)
            }
            (Kind::Binary(Op::FloatDivide), [_, divisor])
                if !divisor.reads_data() && evaluator.number(divisor)?.to_f32() == 0.0 =>
            {
                Err(evaluator.error(expr, "this divides by zero".into()))
            }
            (_, operands) => operands.iter().try_for_each(|part| self.check_reads(part, i, users)),
        }
    }

    fn check_not_unpacked(&self, mention: &Expr, element: Element) -> syn::Result<()> {
        for bit in self.scope.bits(element) {
            if let Bit::Stored { at, .. } = bit
                && let Some(owner) = self.scope.owners[at].filter(|&owner| owner != element)
            {
                bail!(
                    mention.origin,
                    "{} is read twice, here and by `{}`; unpack the bits that are meant here",
                    self.scope.bit_name(at),
                    self.scope.element_name(owner)
                );
            }
        }
        Ok(())
    }
}
