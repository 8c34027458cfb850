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
