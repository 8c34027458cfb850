//! Draws the bytes of a block, with the field that each bit belongs to.

use std::ops::Range;

use nibblesmith_dsl::front::block::picture::FieldBits;

/// The longest pattern of bytes that is recognized as repeating.
const MAX_PERIOD: usize = 16;

/// A bit's field, its value in that field, and its place in that value.
type Owner = (usize, usize, usize);

/// One byte, or all bytes of a value that fills them.
struct Row {
    bytes: Range<usize>,
    /// The struct's field and value that it lies in.
    stored: (usize, usize),
    /// The owner of each run's lowest bit and the run's width, highest run first.
    cells: Vec<(Owner, usize)>,
}

pub fn draw(fields: &[FieldBits]) -> Vec<String> {
    let rows = rows(fields);
    let label = |&((field, index, place), width): &(Owner, usize)| {
        let (name, last) = (name(&fields[field], index), place + width - 1);
        match width {
            _ if width == fields[field].bits[index].len() => name,
            1 => format!("{name}:{place}"),
            _ => format!("{name}:{last}-{place}"),
        }
    };
    let shown = Vec::from_iter(shortened(&rows).into_iter().map(|at| at.map(|at| &rows[at])));
    let cells = shown.iter().flatten().flat_map(|row| &row.cells);
    let room = |cell: &(Owner, usize)| (label(cell).chars().count() + 1).div_ceil(cell.1.min(8));
    let bit_width = cells.map(room).fold(4, usize::max);
    let stored = |row: &Row| name(&fields[row.stored.0], row.stored.1);
    let name_width = shown.iter().flatten().map(|row| stored(row).len()).fold(5, usize::max);
    let ruler = String::from_iter((0..8).rev().map(|bit| format!(" {bit:^0$}", bit_width - 1)));
    let mut lines = vec![format!("{:>9}  {:name_width$}  {}", "byte", "field", ruler.trim_end())];
    for row in shown {
        let Some(row @ Row { bytes, cells, .. }) = row else {
            lines.push(format!("{:>9}", "..."));
            continue;
        };
        let cell =
            |cell: &(Owner, usize)| format!("|{:^1$}", label(cell), cell.1.min(8) * bit_width - 1);
        let place = match bytes.len() {
            1 => bytes.start.to_string(),
            _ => format!("{}-{}", bytes.start, bytes.end - 1),
        };
        let cells = String::from_iter(cells.iter().map(cell));
        lines.push(format!("{place:>9}  {:name_width$}  {cells}|", stored(row)));
    }
    lines
}

fn name(field: &FieldBits, index: usize) -> String {
    field.length.map_or_else(|| field.name.clone(), |_| format!("{}[{index}]", field.name))
}

fn rows(fields: &[FieldBits]) -> Vec<Row> {
    let stored = || fields.iter().enumerate().filter(|(_, field)| field.offset.is_some());
    let mut owners = vec![(0, 0, 0); stored().flat_map(|(_, it)| &it.bits).map(Vec::len).sum()];
    // Unpacked fields come last, and so take over the bits that they read.
    for (field, FieldBits { bits, .. }) in fields.iter().enumerate() {
        for (index, bits) in bits.iter().enumerate() {
            for (place, at) in bits.iter().enumerate().filter_map(|(at, bit)| Some((at, (*bit)?))) {
                owners[at] = (field, index, place);
            }
        }
    }
    let runs = |bytes: Range<usize>| {
        let bits = &owners[8 * bytes.start..8 * bytes.end];
        let runs = bits.chunk_by(|a, b| (a.0, a.1, a.2 + 1) == *b);
        Vec::from_iter(runs.rev().map(|run| (run[0], run.len())))
    };
    let (mut rows, mut start) = (Vec::new(), 0);
    for (field, FieldBits { bits, .. }) in stored() {
        for (index, bits) in bits.iter().enumerate() {
            let (end, stored) = (start + bits.len() / 8, (field, index));
            let step = if runs(start..end).len() == 1 { end - start } else { 1 };
            let row = |at| Row { bytes: at..at + step, stored, cells: runs(at..at + step) };
            rows.extend((start..end).step_by(step).map(row));
            start = end;
        }
    }
    rows
}

/// The rows to show, with `None` in place of those that go on in the pattern of the ones before.
fn shortened(rows: &[Row]) -> Vec<Option<usize>> {
    // How far each cell's index moves, if nothing else changes.
    let shift = |a: &Row, b: &Row| {
        let cell = |(&(a, a_width), &(b, b_width)): (&(Owner, usize), &(Owner, usize))| {
            ((a.0, a.2, a_width) == (b.0, b.2, b_width)).then(|| b.1.wrapping_sub(a.1))
        };
        let shifts: Option<Vec<usize>> = a.cells.iter().zip(&b.cells).map(cell).collect();
        shifts.filter(|_| a.stored.0 == b.stored.0)
    };
    let (mut shown, mut start) = (Vec::new(), 0);
    while start < rows.len() {
        let hidden = |period: usize| {
            let step = |at: usize| shift(&rows[at], rows.get(at + period)?);
            let goes_on = |at: &usize| {
                step(*at).is_some() && step(*at) == step(start + (at - start) % period)
            };
            let length = period + (start..).take_while(goes_on).count();
            // Two periods show the pattern, and the last row where it ends.
            start + 2 * period..start + length - 1
        };
        match (1..=MAX_PERIOD).map(hidden).max_by_key(Range::len).filter(|it| it.len() > 1) {
            Some(hidden) => {
                shown.extend((start..hidden.start).map(Some).chain([None, Some(hidden.end)]));
                start = hidden.end + 1;
            }
            None => {
                shown.push(Some(start));
                start += 1;
            }
        }
    }
    shown
}
