//! Recognizes the families of formats that no scheme can be, to name them when a declaration fails.

use super::{Expr, Kind, Mistake, Op, Variable};

/// For a formula that mixes weights, or gives each column a factor.
pub const TRANSFORM_ADVICE: &str = "a rotation, or a sign or a scale for each column, is no part of \
    a scheme; declare the weights as they are stored, and pack them with a `Transform`, as \
    docs/transforms.md shows";

/// What to say in place of any other mistake in `value`, if it belongs to such a family.
pub fn recognize<O: Clone>(value: &Expr<O>) -> Option<Mistake<O>> {
    let mistake = |part: &Expr<O>, message: &str| Mistake(part.origin.clone(), message.into());
    let has_row = |part: &Expr<O>| part.find(&is_row_of_codebook).is_some();
    let is_sum = |part: &Expr<O>| {
        matches!(part.kind, Kind::Binary(Op::Add | Op::Subtract))
            && part.operands.iter().all(has_row)
    };
    let is_learned =
        |part: &Expr<O>| is_row_of_codebook(part) && matches!(part.kind, Kind::Field(_));
    if let Some(sum) = value.find(&is_sum) {
        let message = "this adds the rows of two codebooks; additive codebooks, as in AQLM, are not \
                       supported, since a weight has one code of at most 8 bits";
        Some(mistake(sum, message))
    } else if let Some(row) = value.find(&is_learned) {
        let message = "this reads a row of a codebook that is stored with the weights; learned vector \
                       codebooks, as in AQLM and VPTQ, are not supported, only those of a block \
                       scheme's `#[table]`";
        Some(mistake(row, message))
    } else {
        let message = "this picks weights by a stored position; sparse outliers, as in SpQR, and 2:4 \
                       sparsity are not supported, since every weight has a code in a fixed place";
        Some(mistake(value.find(&compares_positions)?, message))
    }
}

fn is_stored<O: Clone>(expr: &Expr<O>) -> bool {
    let reads =
        |part: &Expr<O>| matches!(part.kind, Kind::Field(_) | Kind::Stream(..) | Kind::Unpacked(_));
    expr.find(&reads).is_some()
}

/// Whether it follows from the weight's column alone.
fn is_position<O: Clone>(expr: &Expr<O>) -> bool {
    let names = |part: &Expr<O>| {
        matches!(part.kind, Kind::Variable(Variable::Column | Variable::Parameter(0)))
    };
    !is_stored(expr) && expr.find(&names).is_some()
}

/// `table[stored][position]`.
fn is_row_of_codebook<O: Clone>(expr: &Expr<O>) -> bool {
    let Some((place, row)) = expr.operands.split_last() else { return false };
    matches!(expr.kind, Kind::Table(_) | Kind::Field(_))
        && is_position(place)
        && row.iter().any(is_stored)
}

/// `stored == position`.
fn compares_positions<O: Clone>(expr: &Expr<O>) -> bool {
    matches!(expr.kind, Kind::Binary(Op::Equal | Op::NotEqual))
        && expr.operands.iter().any(is_stored)
        && expr.operands.iter().any(is_position)
}
