//! A heat map of one problem's variants. A row's words and then a column's spell a variant's
//! name, so the map needs to know no back end's parameters.

use anyhow::Result;
use plotters::style::Color;
use plotters::style::text_anchor::HPos;

use super::canvas::{
    self, Canvas, EVEN, GRID, INK, MARGIN, MUTED, Pixel, TOP, WIDTH, shade, shorten, text_width,
};
use super::{Heading, times};
use crate::base::lists::distinct;

const MAX_COLUMNS: usize = 16;
const CELL_HEIGHT: i32 = 28;
const MAX_CELL_WIDTH: i32 = 130;
const LINE_HEIGHT: i32 = 16;

pub struct Cell {
    pub variant: String,
    /// As a multiple of the default's. `None` if it failed.
    pub speed: Option<f64>,
    pub is_default: bool,
    pub is_winner: bool,
}

/// A word as it sorts, so that `k512` comes before `k1024`, and as it is written.
type Word<'a> = (&'a str, Vec<u64>, &'a str);

pub fn svg(heading: &Heading, cells: &[Cell]) -> Result<String> {
    let names = Vec::from_iter(cells.iter().map(|cell| words(&cell.variant)));
    let (split, rows, columns) = grid(&names);
    let label = |row: &[Word]| Vec::from_iter(row.iter().map(|word| word.2)).join(" ");
    let label_width =
        rows.iter().map(|row| text_width(&label(row))).max().unwrap_or(0).min(WIDTH / 4);
    let left = MARGIN + label_width + 16;
    let width = ((WIDTH - MARGIN - left) / columns.len().max(1) as i32).min(MAX_CELL_WIDTH);
    let top =
        TOP + 8 + LINE_HEIGHT * columns.iter().map(|words| words.len()).max().unwrap_or(0) as i32;
    let bottom = top + CELL_HEIGHT * rows.len() as i32;
    let corners = |row: usize, column: usize| {
        let (x, y) = (left + width * column as i32, top + CELL_HEIGHT * row as i32);
        [(x + 1, y + 1), (x + width - 2, y + CELL_HEIGHT - 2)]
    };

    canvas::svg(heading, (WIDTH, bottom + 68), |canvas| {
        for (row, words) in rows.iter().enumerate() {
            let y = top + CELL_HEIGHT * row as i32 + CELL_HEIGHT / 2;
            canvas.line([(left, y), (left + width * columns.len() as i32, y)], GRID)?;
            canvas.text(&shorten(&label(words), label_width), (left - 8, y), HPos::Right, INK)?;
        }
        for (column, words) in columns.iter().enumerate() {
            for (line, word) in words.iter().enumerate() {
                let at = (
                    left + width * column as i32 + width / 2,
                    TOP + 10 + LINE_HEIGHT * line as i32,
                );
                canvas.text(&shorten(word.2, width + 14), at, HPos::Center, INK)?;
            }
        }
        for (cell, name) in cells.iter().zip(&names) {
            let (row, column) = halves(name, split);
            let place =
                |all: &[&[Word]], one| all.iter().take_while(|other| **other != one).count();
            let corners = corners(place(&rows, row), place(&columns, column));
            draw(canvas, cell, corners)?;
            canvas.tooltip(
                corners,
                &format!("{}: {}", cell.variant, cell.speed.map_or("failed".into(), times)),
            );
        }
        legend(canvas, bottom + 18)
    })
}

/// The first word, which all variants of a problem share, is left out.
fn words(variant: &str) -> Vec<Word<'_>> {
    let word = |text| {
        let letters = str::split(text, |c: char| c.is_ascii_digit()).next().unwrap_or_default();
        let numbers = str::split(text, |c: char| !c.is_ascii_digit())
            .filter_map(|digits| digits.parse().ok());
        (letters, numbers.collect(), text)
    };
    variant.split_once('_').map_or(variant, |(_, rest)| rest).split('_').map(word).collect()
}

fn halves<'a>(name: &'a [Word<'a>], split: usize) -> (&'a [Word<'a>], &'a [Word<'a>]) {
    name.split_at(split.min(name.len()))
}

/// Where to cut the names so that the map is smallest, and its sorted rows and columns.
fn grid<'a>(names: &'a [Vec<Word<'a>>]) -> (usize, Vec<&'a [Word<'a>]>, Vec<&'a [Word<'a>]>) {
    let cut = |split| {
        let (mut rows, mut columns): (Vec<_>, Vec<_>) =
            names.iter().map(|name| halves(name, split)).unzip();
        rows.sort();
        columns.sort_by_key(|words| (words.len(), *words));
        (split, distinct(rows), distinct(columns))
    };
    let cuts = (1..=names.iter().map(Vec::len).max().unwrap_or(1)).map(cut);
    let narrow = cuts.filter(|(_, _, columns)| columns.len() <= MAX_COLUMNS);
    narrow
        .min_by_key(|(_, rows, columns)| rows.len() + columns.len())
        .expect("the last cut leaves one column")
}

fn draw(canvas: &Canvas, cell: &Cell, corners: [Pixel; 2]) -> Result<()> {
    let text = cell.speed.map_or("failed".into(), |speed| format!("{speed:.2}"));
    canvas.shaded(corners, cell.speed.unwrap_or(1.0), &text)?;
    if cell.is_default {
        mark_default(canvas, corners[0])?;
    }
    if cell.is_winner {
        canvas.outline(corners)?;
    }
    Ok(())
}

fn mark_default(canvas: &Canvas, (x, y): Pixel) -> Result<()> {
    Ok(canvas
        .area
        .draw(&plotters::element::Polygon::new([(x, y), (x + 11, y), (x, y + 11)], INK))?)
}

fn legend(canvas: &Canvas, y: i32) -> Result<()> {
    for (step, speed) in [0.5, 0.7, 0.9, 1.0, 1.1, 1.4, 2.0].into_iter().enumerate() {
        let x = MARGIN + 42 * step as i32;
        canvas.rectangle([(x, y), (x + 40, y + 14)], shade(speed).filled())?;
        canvas.text(&format!("{speed}×"), (x + 20, y + 28), HPos::Center, MUTED)?;
    }
    canvas.text("speed over the default (ratio)", (322, y + 8), HPos::Left, MUTED)?;
    canvas.outline([(540, y), (564, y + 14)])?;
    canvas.text("winner", (572, y + 8), HPos::Left, MUTED)?;
    canvas.rectangle([(640, y), (664, y + 14)], EVEN.filled())?;
    mark_default(canvas, (640, y))?;
    canvas.text("default", (672, y + 8), HPos::Left, MUTED)?;
    canvas.text("empty: not timed", (744, y + 8), HPos::Left, MUTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_cut_where_the_map_is_smallest_and_sort_by_number() {
        let pairs = ["m16_p2", "m8_p1", "m8_p2"]
            .map(|row| ["k1024", "k512"].map(|k| format!("cuda-f16_mma_{row}_{k}")));
        let names = Vec::from_iter(pairs.iter().flatten().map(|name| words(name)));
        let (_, rows, columns) = grid(&names);
        let spelt = |lines: Vec<&[Word]>| {
            Vec::from_iter(
                lines.iter().map(|line| String::from_iter(line.iter().map(|word| word.2))),
            )
        };
        assert_eq!(spelt(rows), ["mmam8p1", "mmam8p2", "mmam16p2"]);
        assert_eq!(spelt(columns), ["k512", "k1024"]);
    }
}
