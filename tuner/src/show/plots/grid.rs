//! A shaded table with a row for each kernel and a column for each size, for when there are too
//! many for a line or a bar each.

use std::collections::BTreeMap;

use anyhow::Result;
use plotters::style::text_anchor::HPos;

use super::canvas::{self, GRID, INK, MARGIN, MUTED, TOP, WIDTH, shorten, text_width};
use super::{BUSY_MARK, Heading};
use crate::base::lists;

const ROW_HEIGHT: i32 = 20;
const LINE_HEIGHT: i32 = 16;
const MIN_CELL_WIDTH: i32 = 64;
const MAX_CELL_WIDTH: i32 = 130;
/// Further sections of columns are only counted.
const MAX_HEIGHT: i32 = 1600;

pub struct Cell {
    pub row: String,
    /// Each part between commas gets a line.
    pub column: String,
    /// Orders the columns.
    pub rank: [usize; 3],
    pub text: String,
    /// Gives the colour: blue above 1, orange below.
    pub ratio: f64,
    pub is_busy: bool,
    pub tooltip: String,
}

/// The columns that fit beside each other, with the rows that have a cell in them.
struct Section<'a> {
    columns: &'a [&'a str],
    rows: Vec<(&'a str, Vec<(usize, &'a Cell)>)>,
    top: i32,
    header_height: i32,
}

/// `key` says what the figures and the colours are.
pub fn svg(heading: &Heading, key: &str, cells: &[Cell]) -> Result<String> {
    let mut columns = lists::grouped(cells, |cell| &*cell.column);
    columns.sort_by_key(|(name, cells)| (cells[0].rank, *name));
    let columns = Vec::from_iter(columns.into_iter().map(|(name, _)| name));
    let label_width = cells.iter().map(|cell| text_width(&cell.row)).max().unwrap_or(0);
    let label_width = label_width.min(WIDTH * 2 / 5);
    // Names such as `Linear<Q4_0>` are wider than prose.
    let left = MARGIN + label_width * 9 / 8 + 12;
    let room = WIDTH - MARGIN - left;
    let widest = columns.iter().flat_map(|name| lines(name)).map(text_width).max().unwrap_or(0);
    let fitting = room / (widest + 12).clamp(MIN_CELL_WIDTH, MAX_CELL_WIDTH);
    let per_band = columns.len().div_ceil(columns.len().div_ceil(fitting as usize));
    let width = (room / per_band as i32).min(MAX_CELL_WIDTH);

    let (mut sections, mut bottom) = (Vec::new(), TOP + 22);
    for columns in columns.chunks(per_band) {
        let section = Section::new(columns, cells, bottom);
        let end = section.top + section.header_height + ROW_HEIGHT * section.rows.len() as i32 + 14;
        if end > MAX_HEIGHT && !sections.is_empty() {
            break;
        }
        sections.push(section);
        bottom = end;
    }
    let rows = sections.iter().flat_map(|section| &section.rows);
    let left_out = cells.len() - rows.map(|(_, cells)| cells.len()).sum::<usize>();

    canvas::svg(heading, (WIDTH, bottom + if left_out > 0 { 24 } else { 0 }), |canvas| {
        canvas.text(&format!("{key}; empty: not timed"), (MARGIN, TOP + 4), HPos::Left, MUTED)?;
        for section in &sections {
            let middle = |column: usize| left + width * column as i32 + width / 2;
            for (column, name) in section.columns.iter().enumerate() {
                for (line, text) in lines(name).enumerate() {
                    let at = (middle(column), section.top + 10 + LINE_HEIGHT * line as i32);
                    canvas.text(&shorten(text, width), at, HPos::Center, INK)?;
                }
            }
            for (row, (name, cells)) in section.rows.iter().enumerate() {
                let y = section.top + section.header_height + ROW_HEIGHT * row as i32;
                let right = left + width * section.columns.len() as i32;
                canvas.line([(MARGIN, y), (right, y)], GRID)?;
                let name = shorten(name, label_width);
                canvas.text(&name, (MARGIN, y + ROW_HEIGHT / 2 + 1), HPos::Left, INK)?;
                for (column, cell) in cells {
                    let x = left + width * *column as i32;
                    let corners = [(x + 1, y + 1), (x + width - 2, y + ROW_HEIGHT - 1)];
                    let mark = if cell.is_busy { BUSY_MARK } else { "" };
                    canvas.shaded(corners, cell.ratio, &format!("{}{mark}", cell.text))?;
                    canvas.tooltip(corners, &cell.tooltip);
                }
            }
        }
        if left_out > 0 {
            let text = format!("{left_out} more are not drawn; `report --scheme` picks kernels");
            canvas.text(&text, (MARGIN, bottom + 6), HPos::Left, MUTED)?;
        }
        Ok(())
    })
}

impl<'a> Section<'a> {
    fn new(columns: &'a [&'a str], cells: &'a [Cell], top: i32) -> Self {
        let places = BTreeMap::from_iter(columns.iter().copied().zip(0..));
        let own = cells.iter().filter_map(|cell| Some((*places.get(&*cell.column)?, cell)));
        let header_lines = columns.iter().map(|name| lines(name).count()).max().unwrap_or(1);
        let rows = lists::grouped(own, |(_, cell)| &*cell.row);
        Self { columns, rows, top, header_height: LINE_HEIGHT * header_lines as i32 + 6 }
    }
}

fn lines(column: &str) -> impl Iterator<Item = &str> {
    column.split(',').map(str::trim)
}
