//! What a file knows a user's tensor scheme by.

use nibblesmith_dsl::ir::tensor::{Declaration, Expr, Member, Unpacked};
use nibblesmith_dsl::stable_hash;

/// A hash of the fields' types and shapes, the tables and the formulas. Names do not count, and
/// neither does what only concerns kernels. Files hold it, so the text that is hashed must not change.
pub fn layout(scheme: &Declaration) -> u64 {
    let mut text = String::new();
    for Member { ty, shape, is_optional, .. } in &scheme.members {
        let ty = ty.map_or("floats".into(), |ty| ty.to_string());
        text += &format!("field {ty} {is_optional} ");
        shape.iter().for_each(|it| text += &format!("{} {} ", spelt(&it.length), it.may_be_one));
    }
    for table in &scheme.tables {
        text += &format!("table {:?} {:?} ", table.shape, table.entries);
    }
    for Unpacked { ty, width, formula } in &scheme.unpacked {
        let width = width.as_ref().map(spelt).unwrap_or_default();
        text += &format!("unpack {ty} {width} {} ", spelt(formula));
    }
    stable_hash(&format!("{text}{} {}", spelt(&scheme.group), spelt(&scheme.value)))
}

fn spelt(expr: &Expr) -> String {
    format!("{:?}[{}]", expr.kind, Vec::from_iter(expr.operands.iter().map(spelt)).join(","))
}

#[cfg(test)]
mod tests {
    use nibblesmith_dsl::ir::formula::{Kind::*, Op::*, Variable::*};
    use nibblesmith_dsl::ir::types::Number;

    /// Users' files hold hashes of these words. A node that is renamed must still be spelt as before.
    #[test]
    fn every_node_keeps_its_spelling() {
        let operators = [
            Add,
            Subtract,
            Multiply,
            FloatDivide,
            FloatPower,
            Quotient,
            QuotientRoundedUp,
            Remainder,
            Power,
            ShiftLeft,
            ShiftRight,
            And,
            Or,
            Xor,
            Equal,
            NotEqual,
            Less,
            LessOrEqual,
            Greater,
            GreaterOrEqual,
        ];
        let variables = [Parameter(0), Row, Column, Group, Rows, Columns, Groups];
        let kinds = [
            Literal(Number::Integer(1)),
            Literal(Number::Float(0.5)),
            Variable(Row),
            Field(0),
            Stream(0, 1),
            Window(0),
            Scalar(0),
            IsSome(0),
            Unpacked(0),
            Table(0),
            Negate,
            CountOnes,
            ByteSum,
            HalfSum,
            Binary(Add),
            If,
        ];
        assert_eq!(
            format!("{operators:?} {variables:?} {kinds:?}"),
            "[Add, Subtract, Multiply, FloatDivide, FloatPower, Quotient, QuotientRoundedUp, Remainder, \
             Power, ShiftLeft, ShiftRight, And, Or, Xor, Equal, NotEqual, Less, LessOrEqual, Greater, \
             GreaterOrEqual] [Parameter(0), Row, Column, Group, Rows, Columns, Groups] [Literal(Integer(1)), \
             Literal(Float(0.5)), Variable(Row), Field(0), Stream(0, 1), Window(0), Scalar(0), IsSome(0), \
             Unpacked(0), Table(0), Negate, CountOnes, ByteSum, HalfSum, Binary(Add), If]"
        );
    }
}
