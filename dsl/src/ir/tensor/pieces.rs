//! From the shifts and masks of a formula to runs of bits, which can be both read and written.

use super::specialize::Specializer;
use super::{Expr, Mistake, Origin};
use crate::ir::formula::{Kind, Op, refuse};
use crate::ir::types::{Number, Type};

/// A value that is stored in tensors.
#[derive(Clone, Debug)]
pub struct Read {
    /// Its type. `None` is an element of `Floats`.
    pub ty: Option<Type>,
    /// Together they give each of its bits once.
    pub pieces: Vec<Piece>,
    /// Its first mention.
    pub origin: Origin,
}

/// Consecutive bits of one element, or of a stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    /// The tensor.
    pub member: usize,
    /// The element, or the first of the stream.
    pub indices: Vec<Expr>,
    /// The axis along which a stream runs.
    pub axis: Option<usize>,
    /// The first bit, counted from the lowest of that element.
    pub bit: Expr,
    /// The number of bits. For `Floats` it is the most that an element has.
    pub width: u32,
    /// The bit of the value that the first becomes.
    pub to: u32,
    /// Whether it is the ring of a trellis. Then `width` is the ring's, and a window ends at `bit`.
    pub is_ring: bool,
}

impl Read {
    /// The formulas that say where it lies.
    pub fn position(&self) -> impl Iterator<Item = &Expr> {
        self.pieces.iter().flat_map(|piece| piece.indices.iter().chain([&piece.bit]))
    }
}

impl Piece {
    /// The part that gives bits `from..until` of the value, if there is one.
    fn cut(self, from: u32, until: u32) -> Option<Self> {
        let (from, until) = (from.max(self.to), until.min(self.to + self.width));
        let skipped = Expr::literal(Number::Integer((from - self.to).into()), &self.bit.origin);
        let bit = if from == self.to { self.bit } else { self.bit.then(Op::Add, skipped) };
        (from < until).then(|| Self { bit, width: until - from, to: from, ..self })
    }
}

/// All of an element or a stream.
pub(super) fn whole(specializer: &mut Specializer, expr: &Expr) -> Result<Piece, Mistake> {
    let (member, axis) = match expr.kind {
        Kind::Stream(member, axis) => (member, Some(axis)),
        Kind::Field(member) => (member, None),
        Kind::Window(_) => {
            refuse!(expr, "the state of a trellis is one `window`, and nothing else")
        }
        _ => refuse!(
            expr,
            "an `unpack` formula picks the bits of tensors with `bits`, `>>`, `<<`, `&` and `|`; \
             calculate in `value`"
        ),
    };
    let declared = &specializer.declaration.members[member];
    if specializer.settings[member] == Some(0) {
        let name = &declared.name;
        refuse!(expr, "`{name}` may be `None`; use it only under `if {name}.is_some()`");
    }
    let indices = expr.operands.iter().map(|index| specializer.expr(index));
    let mut indices = indices.collect::<Result<Vec<_>, _>>()?;
    let mut bit = Expr::literal(Number::Integer(0), &expr.origin);
    if let Some(axis) = axis {
        std::mem::swap(&mut indices[axis], &mut bit);
    }
    let width = if axis.is_some() { u64::BITS } else { declared.ty.map_or(32, Type::width) };
    Ok(Piece { member, indices, axis, bit, width, to: 0, is_ring: false })
}

/// The lowest `width` bits of an `unpack` formula.
pub(super) fn field(
    specializer: &mut Specializer,
    formula: &Expr,
    width: u32,
) -> Result<Vec<Piece>, Mistake> {
    let all = find(specializer, formula)?.into_iter();
    let pieces: Vec<Piece> = all.filter_map(|piece| piece.cut(0, width)).collect();
    for bit in 0..width {
        let gives = |piece: &&Piece| (piece.to..piece.to + piece.width).contains(&bit);
        match pieces.iter().filter(gives).count() {
            0 => refuse!(formula, "nothing gives bit {bit} of this field; narrow its type"),
            1 => {}
            _ => refuse!(formula, "several parts give bit {bit} of this field; mask them with `&`"),
        }
    }
    Ok(pieces)
}

fn find(specializer: &mut Specializer, expr: &Expr) -> Result<Vec<Piece>, Mistake> {
    let (op, left, right) = match (expr.kind, &expr.operands[..]) {
        (Kind::Binary(op @ (Op::Or | Op::And | Op::ShiftLeft | Op::ShiftRight)), [left, right]) => {
            (op, left, right)
        }
        (Kind::If, [condition, ..]) => match specializer.branch(expr)? {
            Some(branch) => return find(specializer, branch),
            None => refuse!(condition, "only `#[one_of]` and `is_some()` can choose among tensors"),
        },
        _ => return Ok(vec![whole(specializer, expr)?]),
    };
    if op == Op::Or {
        return Ok([find(specializer, left)?, find(specializer, right)?].concat());
    }
    let amount = specializer.expr(right)?;
    let Some(constant) = amount.as_integer() else {
        if op != Op::ShiftRight || !matches!(left.kind, Kind::Field(_) | Kind::Stream(..)) {
            refuse!(right, "only a `>>` directly after a tensor can vary; make this a constant");
        }
        let piece = whole(specializer, left)?;
        return Ok(vec![Piece { bit: piece.bit.then(Op::Add, amount), ..piece }]);
    };
    let pieces = find(specializer, left)?.into_iter();
    if op == Op::And {
        let is_set = |bit: u32| bit < u64::BITS && constant >> bit & 1 == 1;
        let starts = (0..u64::BITS).filter(|&bit| is_set(bit) && (bit == 0 || !is_set(bit - 1)));
        let runs = starts.map(|from| (from, from + (constant as u64 >> from).trailing_ones()));
        let kept =
            |piece: Piece| runs.clone().filter_map(move |run| piece.clone().cut(run.0, run.1));
        return Ok(pieces.flat_map(kept).collect());
    }
    let Ok(by @ ..64) = u32::try_from(constant) else {
        refuse!(right, "{}", op.complaint(0, constant.into()));
    };
    let moved = |piece: Piece| match op {
        Op::ShiftLeft => Some(Piece { to: piece.to + by, ..piece }),
        _ => piece.cut(by, u32::MAX).map(|piece| Piece { to: piece.to - by, ..piece }),
    };
    Ok(pieces.filter_map(moved).collect())
}
