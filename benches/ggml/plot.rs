//! The ratios as bars that grow from 1 on a logarithmic axis: a line for each subject, a column
//! for each batch, and a colour for each table.

use std::path::Path;

use nibblesmith::internal::device;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{BATCHES, Result, Row, Table};

/// From Okabe and Ito's palette for colour-blind readers.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const GRID: RGBColor = RGBColor(225, 225, 225);
const STRIPE: RGBColor = RGBColor(246, 246, 246);

/// The axis, in doublings. A longer bar is cut short, and its figure tells.
const DOUBLINGS: (i32, i32) = (-1, 3);
const DOUBLING_WIDTH: i32 = 50;
const COLUMN_WIDTH: i32 = (DOUBLINGS.1 - DOUBLINGS.0) * DOUBLING_WIDTH + 50;
const LABELS_WIDTH: i32 = 140;
const BAR_HEIGHT: i32 = 11;
const PEER_HEIGHT: i32 = 26;
const TOP: i32 = 104;

pub fn draw(tables: &[Table], path: &Path) -> Result<()> {
    // The first table has every subject.
    let peers = Vec::from_iter(tables[0].rows.chunk_by(|a, b| a.peer == b.peer));
    let line_height = BAR_HEIGHT * tables.len() as i32 + 6;
    let lines = (tables[0].rows.len() / BATCHES.len()) as i32;
    let width = LABELS_WIDTH + COLUMN_WIDTH * BATCHES.len() as i32;
    let bottom = TOP + lines * line_height + peers.len() as i32 * PEER_HEIGHT;
    let area = SVGBackend::new(path, (width as u32, bottom as u32 + 12)).into_drawing_area();
    area.fill(&WHITE)?;
    let text = |text: &str, at, size: i32, anchor| {
        let style = TextStyle::from(("sans-serif", size)).pos(Pos::new(anchor, VPos::Center));
        area.draw_text(text, &style, at)
    };
    let fill = |from, to, colour: RGBColor| area.draw(&Rectangle::new([from, to], colour.filled()));
    let x_of = |column: usize, ratio: f64| {
        let doublings = ratio.log2().clamp(DOUBLINGS.0.into(), DOUBLINGS.1.into());
        let within = (doublings - f64::from(DOUBLINGS.0)) * f64::from(DOUBLING_WIDTH);
        LABELS_WIDTH + column as i32 * COLUMN_WIDTH + within.round() as i32
    };

    let title =
        format!("Our speed over the peer's, on {} ({})", device().name, device().microarchitecture);
    text(&title, (12, 20), 21, HPos::Left)?;
    for (x, (table, colour)) in (12..).step_by(190).zip(tables.iter().zip(COLOURS)) {
        fill((x, 41), (x + 14, 52), colour)?;
        text(&table.title(), (x + 20, 47), 16, HPos::Left)?;
    }
    for (column, m) in BATCHES.into_iter().enumerate() {
        text(&format!("M = {m}"), (x_of(column, 2.0), TOP - 28), 18, HPos::Center)?;
        for ratio in (DOUBLINGS.0..=DOUBLINGS.1).map(|doublings| 2.0_f64.powi(doublings)) {
            text(&format!("{ratio}×"), (x_of(column, ratio), TOP - 8), 14, HPos::Center)?;
        }
    }
    let mut y = TOP;
    for rows in peers {
        text(&format!("against {}", rows[0].peer), (12, y + PEER_HEIGHT / 2), 17, HPos::Left)?;
        y += PEER_HEIGHT;
        for (line, Row { subject, .. }) in rows.iter().step_by(BATCHES.len()).enumerate() {
            if line.is_multiple_of(2) {
                fill((6, y), (width - 6, y + line_height), STRIPE)?;
            }
            text(&subject.name, (24, y + line_height / 2), 16, HPos::Left)?;
            for (column, m) in BATCHES.into_iter().enumerate() {
                for doublings in DOUBLINGS.0..=DOUBLINGS.1 {
                    let x = x_of(column, 2.0_f64.powi(doublings));
                    fill(
                        (x, y),
                        (x + 1, y + line_height),
                        if doublings == 0 { BLACK } else { GRID },
                    )?;
                }
                let tops = (y + 3..).step_by(BAR_HEIGHT as usize);
                for (top, (table, colour)) in tops.zip(tables.iter().zip(COLOURS)) {
                    let is_here = |row: &&Row| row.subject.name == subject.name && row.m == m;
                    let Some(ratio) = table.rows.iter().find(is_here).map(Row::ratio) else {
                        continue;
                    };
                    let (one, end) = (x_of(column, 1.0), x_of(column, ratio));
                    fill((one.min(end), top), (one.max(end), top + BAR_HEIGHT - 1), colour)?;
                    text(
                        &format!("{ratio:.2}"),
                        (one.max(end) + 4, top + BAR_HEIGHT / 2),
                        13,
                        HPos::Left,
                    )?;
                }
            }
            y += line_height;
        }
    }
    Ok(area.present()?)
}
