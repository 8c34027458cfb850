//! From a code that is a `window`, and a level that hashes it, to a computed decoding.

use super::specialize::Specializer;
use super::{Declaration, Expr, Mistake, Origin, Piece};
use crate::ir::formula::form::terms;
use crate::ir::formula::{Evaluate, Kind, Table, Variable, refuse};
use crate::ir::numerics::{Computed, Hash, States, Sum, Trellis};
use crate::ir::record::PANEL;
use crate::ir::types::{Number, Type};

/// The piece of a field whose formula is `window(ring, end)`. It is the whole ring, as `locate` needs
/// it, but its `bit` is where the window ends.
pub(super) fn piece(specializer: &mut Specializer, call: &Expr) -> Result<Piece, Mistake> {
    let Kind::Window(member) = call.kind else { unreachable!("the caller has looked") };
    let stream = Expr { kind: Kind::Stream(member, call.operands.len() - 1), ..call.clone() };
    let piece = super::pieces::whole(specializer, &stream)?;
    let declared = &specializer.declaration.members[member];
    let length = &declared.shape[declared.shape.len() - 1].length;
    let element = declared.ty.map_or(0, Type::width);
    let bits = specializer.expr(length)?.as_integer().and_then(|it| it.checked_mul(element.into()));
    let Some(width @ 1..=0xffff) = bits else {
        refuse!(
            length,
            "this is the ring of a trellis, whose length kernels must know: a number of at most \
             8191 bytes, or a formula of fields with `#[one_of]`"
        );
    };
    Ok(Piece { width: width as u32, is_ring: true, ..piece })
}

/// The decoding of `level`, which is a formula of the window `read`, with the type `ty`, of `ring`.
pub(super) fn lower(
    declaration: &Declaration,
    level: &Expr,
    (read, ty, ring): (usize, Type, &Piece),
) -> Result<Computed, Mistake> {
    // A level that is read from a tensor has the state in its index.
    let Some(state) = level.find(&|part| part.kind == Kind::Read(read)) else {
        refuse!(level, "{LEVELS}");
    };
    let (mut sum, mut lowest) = (None, 0i64);
    for (is_subtracted, term) in terms(level) {
        match (term.kind, term.as_integer()) {
            (Kind::ByteSum | Kind::HalfSum, _) if sum.is_none() && !is_subtracted => {
                sum = Some(term)
            }
            (_, Some(value)) if is_subtracted => lowest = lowest.saturating_sub(value),
            (_, Some(value)) => lowest = lowest.saturating_add(value),
            _ => refuse!(term, "{LEVELS}"),
        }
    }
    let sum = match sum {
        Some(sum) if sum.kind == Kind::ByteSum || lowest == 0 => sum,
        _ => refuse!(level, "{LEVELS}"),
    };
    let Type::Unsigned(state_bits) = ty else {
        refuse!(state, "the state of a trellis is unsigned, as `u16` is");
    };
    let lowest = lowest.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    let computed = Computed {
        state_bits,
        states: States::Trellis(geometry(declaration, ring)?),
        hash: Hash::of(&sum.operands[0], state)?,
        sum: if sum.kind == Kind::ByteSum { Sum::Bytes(lowest) } else { Sum::Halves },
    };
    computed.check().map_err(|rule| crate::ir::formula::Mistake(state.origin, rule))?;
    Ok(computed)
}

const LEVELS: &str = "the level of a trellis is `byte_sum(hash)` plus an integer, or `half_sum(hash)`, \
                      which a scale multiplies; a table of levels, as in QTIP's hybrid code, is not \
                      supported";

/// Finds the tile and the strides by trying the first rows and columns. Opening a matrix checks all.
fn geometry(declaration: &Declaration, ring: &Piece) -> Result<Trellis, Mistake> {
    let at = |expr, position| Probe { declaration, position }.integer(expr);
    let tile = |position| -> Result<Vec<i128>, Mistake> {
        ring.indices.iter().map(|index| at(index, position)).collect()
    };
    // A window is read from the highest bit down, and a `Trellis` from the lowest up.
    let start = |position| at(&ring.bit, position).map(i128::saturating_neg);
    let (first, length) = (start([0, 0])?, i128::from(ring.width));
    let strides = |along: fn(usize) -> [usize; 2], most: usize| {
        let mut strides = Vec::new();
        while tile(along(1 << strides.len()))? == tile([0, 0])? {
            if 1 << strides.len() == most {
                refuse!(
                    ring.bit,
                    "a ring of a trellis serves at most {PANEL} rows of {} weights, and both are \
                     powers of two",
                    Trellis::MAX_COLUMNS
                );
            }
            strides.push((start(along(1 << strides.len()))?.saturating_sub(first) % length) as i32);
        }
        Ok(strides)
    };
    let trellis = Trellis {
        ring_bits: ring.width as usize,
        first: first.rem_euclid(length) as usize,
        column_strides: strides(|k| [0, k], Trellis::MAX_COLUMNS)?,
        row_strides: strides(|n| [n, 0], PANEL)?,
    };
    let rows = (0..trellis.rows()).map(|n| [n, 0]);
    for position @ [n, k] in rows.chain((0..trellis.columns()).map(|k| [0, k])) {
        if start(position)?.rem_euclid(length) as usize != trellis.start(n, k) {
            refuse!(
                ring.bit,
                "in a trellis, each bit of `n` and of `k` moves the window by a fixed distance, but \
                 at n = {n}, k = {k} it lies elsewhere; half widths are not supported"
            );
        }
    }
    Ok(trellis)
}

/// Evaluates a position at one weight of a large matrix.
struct Probe<'a> {
    declaration: &'a Declaration,
    position: [usize; 2],
}

impl Evaluate<Origin> for Probe<'_> {
    type Error = Mistake;

    fn tables(&self) -> &[Table] {
        &self.declaration.tables
    }

    fn look_up(&self, name: &Expr) -> Result<Number, Mistake> {
        Ok(Number::Integer(match name.kind {
            Kind::Variable(Variable::Row) => self.position[0] as i128,
            Kind::Variable(Variable::Column) => self.position[1] as i128,
            Kind::Variable(Variable::Rows | Variable::Columns) => 1 << 16,
            _ => refuse!(
                name,
                "kernels must know where the windows of a trellis lie; use `n`, `k`, `N`, `K` and \
                 fields with `#[one_of]`"
            ),
        }))
    }

    fn error(&self, expr: &Expr, message: String) -> Mistake {
        crate::ir::formula::Mistake(expr.origin, message)
    }
}
