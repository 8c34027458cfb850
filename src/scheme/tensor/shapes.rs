//! Compares the shapes that a file gives its tensors with a scheme's `#[shape]`.
//!
//! `values` has the settings, and tensors that may be empty. `given` has a shape for each tensor
//! that the file has.

use nibblesmith_dsl::ir::formula::Variable;
use nibblesmith_dsl::ir::tensor::{Declaration, Expr};

use super::bound::Bound;
use super::groups::Groups;
use super::value::Value;
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

type Given<'g> = &'g [Option<&'g [usize]>];

/// Lengths alone would let a layer pass with N and K swapped.
pub(crate) fn check(
    scheme: &Declaration,
    values: &[Value],
    given: Given,
    [n, k]: [usize; 2],
) -> Result<()> {
    let mut bound = Bound::new(scheme, values, [n, k])?;
    bound.groups = match bound.counting_tensor() {
        Some((member, axis)) => {
            bound.count_groups(member, axis, given[member].unwrap_or(&[]).iter().product())?
        }
        None => Groups::count(&bound, false)?,
    };
    for (member, given) in given.iter().enumerate().filter_map(|(at, it)| Some((at, (*it)?))) {
        let (allowed, declared) = (bound.allowed_shapes(member)?, &scheme.members[member]);
        let written = || Vec::from_iter(declared.shape.iter().map(|it| scheme.text(&it.length)));
        ensure!(
            allowed.iter().any(|allowed| is_same(allowed, given)),
            InvalidFile,
            "`{}` has the shape {given:?}, but a {n} x {k} matrix of {} needs [{}], which is {:?}",
            declared.name,
            scheme.name,
            written().join(", "),
            allowed[0]
        );
    }
    Ok(())
}

/// Writers differ in whether they keep a dimension of length 1.
fn is_same(declared: &[usize], given: &[usize]) -> bool {
    let long = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&it| it != 1));
    declared == given || declared.len() != given.len() && long(declared) == long(given)
}

/// The largest `[N, K]` for which the tensors have room. It still has to pass [`check`].
pub(crate) fn infer(scheme: &Declaration, values: &[Value], given: Given) -> Result<[usize; 2]> {
    Ok([side(scheme, values, given, 0)?, side(scheme, values, given, 1)?])
}

/// N for the axis 0, and K for 1.
fn side(scheme: &Declaration, values: &[Value], given: Given, axis: usize) -> Result<usize> {
    let mut bound = Bound::new(scheme, values, [1, 1])?;
    let (form, is_listed) = (bound.form, bound.lists_groups());
    let variables = [(Variable::Rows, Variable::Row), (Variable::Columns, Variable::Column)];
    let grows_with = |length: &Expr, (size, position)| {
        length.uses(&[], size)
            || length.uses(&[], Variable::Groups) && form.group.uses(&form.reads, position)
    };
    // The dimensions that depend on this side alone, with their lengths in the file.
    let mut telling = Vec::new();
    for (member, given) in scheme.members.iter().zip(given) {
        let given = given.filter(|given| given.len() == member.shape.len()).unwrap_or_default();
        telling.extend(member.shape.iter().zip(given).filter(|(dimension, length)| {
            let is_mute = grows_with(&dimension.length, variables[1 - axis])
                || is_listed && dimension.length.uses(&[], Variable::Groups)
                || dimension.may_be_one && **length == 1;
            grows_with(&dimension.length, variables[axis]) && !is_mute
        }));
    }
    if telling.is_empty() {
        let (name, side) = (&scheme.name, ["N", "K"][axis]);
        let message = format!("no dimension of the tensors of {name} tells {side}");
        return Err(ErrorKind::Unsupported.error(message));
    }
    let mut found = 0;
    for size in (0..i32::BITS - 1).rev().map(|bit| 1 << bit) {
        bound.whole[axis] = found + size;
        [bound.n, bound.k] = bound.whole;
        bound.groups = if is_listed { 0 } else { Groups::count(&bound, false)? };
        let fits = |length: &Expr, room: usize| bound.length(length).is_ok_and(|it| it <= room);
        if telling.iter().all(|(dimension, room)| fits(&dimension.length, **room)) {
            found += size;
        }
    }
    Ok(found)
}
