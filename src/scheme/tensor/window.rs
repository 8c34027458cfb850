//! Some rows and columns of a matrix, and the bytes of its tensors that they are read from.

use std::ops::Range;

use nibblesmith_dsl::ir::formula::Kind;
use nibblesmith_dsl::ir::tensor::{Declaration, Expr, Read};

use super::bound::Bound;
use super::evaluate::{Evaluator, Located};
use super::grid::{Grid, Split};
use super::value::Value;
use crate::Result;

/// Formulas still count rows and columns in the whole matrix, so a window may cut anywhere.
#[derive(Clone, Debug)]
pub struct Window {
    /// `[N, K]`.
    pub whole: [usize; 2],
    /// Some of the `N`.
    pub rows: Range<usize>,
    /// Some of the `K`.
    pub columns: Range<usize>,
}

impl Window {
    /// The whole of an `[N, K]` matrix.
    pub fn all(whole @ [n, k]: [usize; 2]) -> Self {
        Self { whole, rows: 0..n, columns: 0..k }
    }

    /// Its own `[n, k]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.columns.len()]
    }

    /// The members that `g` reads. [`needed_bytes`](Self::needed_bytes) wants them whole.
    pub fn listing_groups(&self, scheme: &Declaration, values: &[Value]) -> Result<Vec<usize>> {
        let form = Bound::new(scheme, values, self.whole)?.form;
        let reads = form.reads.iter().enumerate();
        let reads =
            reads.filter(|(at, _)| form.group.has(&form.reads, &|it| it == Kind::Read(*at)));
        Ok(reads.flat_map(|(_, read)| &read.pieces).map(|piece| piece.member).collect())
    }

    /// The ranges of each member's bytes that the window depends on, in order and apart.
    /// Tensors have their full length, but only those that list groups need their contents.
    pub fn needed_bytes(
        &self,
        scheme: &Declaration,
        values: &[Value],
    ) -> Result<Vec<Vec<Range<usize>>>> {
        let mut bound = Bound::new(scheme, values, self.whole)?;
        bound.check()?;
        bound.narrow(self);
        let mut needed = vec![Vec::new(); values.len()];
        if bound.n == 0 || bound.k == 0 {
            return Ok(needed);
        }
        let columns = Vec::from_iter(0..bound.k as u32);
        let evaluator = Evaluator::splitting(&bound, &columns);
        for (index, read) in bound.form.reads.iter().enumerate() {
            let located = (!is_indirect(read)).then(|| evaluator.locate(index).ok()).flatten();
            let spans = located.and_then(|all| all.into_iter().map(spans).collect());
            let whole = |member| (member, vec![Range { start: 0, end: bound.bytes(member).len() }]);
            let spans: Vec<_> = spans
                .unwrap_or_else(|| read.pieces.iter().map(|piece| whole(piece.member)).collect());
            spans.into_iter().for_each(|(member, spans)| needed[member].extend(spans));
        }
        Ok(needed.into_iter().map(merged).collect())
    }
}

/// Whether another tensor says where it lies, as the code does in `quant_map[q]`.
fn is_indirect(read: &Read) -> bool {
    let is_read = |part: &Expr| matches!(part.kind, Kind::Read(_));
    read.position().any(|part| part.find(&is_read).is_some())
}

/// A span for each row of the matrix, or for each column if a column's bits lie closer together.
fn spans(Located { member, at, width, .. }: Located) -> Option<(usize, Vec<Range<usize>>)> {
    let Grid::Split(Split { rows, columns }) = at else { return None };
    let ends = |line: &[i64]| Some((*line.iter().min()?, *line.iter().max()?));
    let (of_rows, of_columns) = (ends(&rows)?, ends(&columns)?);
    let is_by_row = of_columns.1 - of_columns.0 <= of_rows.1 - of_rows.0;
    let (starts, (first, last)) = if is_by_row { (rows, of_columns) } else { (columns, of_rows) };
    let span = |start: i64| {
        (start + first) as usize / 8..((start + last) as usize + width as usize).div_ceil(8)
    };
    Some((member, starts.into_iter().map(span).collect()))
}

fn merged(mut spans: Vec<Range<usize>>) -> Vec<Range<usize>> {
    nibblesmith_dsl::sort_by_key(&mut spans, |span| span.start);
    spans.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    spans
}
