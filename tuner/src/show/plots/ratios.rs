//! One speed against another: a bar for each problem, which grows from 1 on a logarithmic axis.

use anyhow::Result;
use plotters::coord::ranged1d::Ranged;
use plotters::style::Color;
use plotters::style::text_anchor::HPos;

use super::axis::{self, Axis};
use super::canvas::{
    self, BLUE, FAINT, GRID, INK, MARGIN, MUTED, TOP, VERMILION, WIDTH, shorten, text_width,
};
use super::{BUSY_MARK, Heading, grid, rounded, times};

/// More rows are drawn as a table.
const MAX_BARS: usize = 40;
const ROW_HEIGHT: i32 = 21;
const LABEL_GAP: i32 = 4;
const GROUP_GAP: i32 = 10;
/// For the figure at the end of a bar.
const BAR_MARGIN: i32 = 56;
const SPEED_WIDTH: i32 = 84;

pub struct Row {
    /// Neighbours that share it are drawn together.
    pub group: String,
    pub label: String,
    /// Orders the labels, where they head columns.
    pub rank: [usize; 3],
    pub is_busy: bool,
    /// GFLOP/s of the yardstick, and of what is measured against it.
    pub speeds: [f64; 2],
    pub tooltip: String,
}

impl Row {
    pub fn ratio(&self) -> f64 {
        self.speeds[1] / self.speeds[0]
    }
}

/// `sides` head the columns of the two speeds.
pub fn svg(heading: &Heading, sides: [&str; 2], rows: &[Row]) -> Result<String> {
    let name = format!("speed, {} over {} (ratio)", sides[1], sides[0]);
    if rows.len() > MAX_BARS {
        let cell = |row: &Row| grid::Cell {
            row: row.group.clone(),
            column: row.label.clone(),
            rank: row.rank,
            text: times(row.ratio()),
            ratio: row.ratio(),
            is_busy: row.is_busy,
            tooltip: row.tooltip.clone(),
        };
        let key = format!("{name}; blue is faster, orange slower");
        return grid::svg(heading, &key, &Vec::from_iter(rows.iter().map(cell)));
    }
    let groups = Vec::from_iter(rows.chunk_by(|a, b| a.group == b.group));
    let widest =
        |text: fn(&Row) -> &str| rows.iter().map(|row| text_width(text(row))).max().unwrap_or(0);
    let group_width = widest(|row| &row.group).min(WIDTH / 4);
    let label_width = widest(|row| &row.label).min(WIDTH / 2 - group_width);
    let labels_end = MARGIN + group_width + 24 + label_width;
    let speed_ends = [WIDTH - MARGIN - SPEED_WIDTH, WIDTH - MARGIN];
    let span = (labels_end + BAR_MARGIN, speed_ends[0] - SPEED_WIDTH - BAR_MARGIN);
    // However small the differences, they must not fill the plot.
    let axis = Axis::logarithmic(rows.iter().map(Row::ratio).chain([1.0, 1.25]));
    let top = TOP + 30;
    let bottom = top + ROW_HEIGHT * rows.len() as i32 + GROUP_GAP * groups.len() as i32;

    canvas::svg(heading, (WIDTH, bottom + 56), |canvas| {
        let mut free_from = 0;
        for tick in &axis.ticks {
            let (x, label) = (axis.map(tick, span), format!("{}×", axis::label(tick)));
            canvas.line([(x, top), (x, bottom)], GRID)?;
            // Long labels of rows leave the axis too short for a label at every tick.
            if x - text_width(&label) / 2 >= free_from {
                canvas.text(&label, (x, bottom + 14), HPos::Center, MUTED)?;
                free_from = x + text_width(&label) / 2 + LABEL_GAP;
            }
        }
        canvas.text(&name, ((span.0 + span.1) / 2, bottom + 36), HPos::Center, MUTED)?;
        for (side, end) in sides.into_iter().zip(speed_ends) {
            canvas.text(side, (end, top - 28), HPos::Right, INK)?;
            canvas.text("GFLOP/s", (end, top - 12), HPos::Right, MUTED)?;
        }
        let (even, mut y) = (axis.map(&1.0, span), top);
        for group in groups {
            canvas.line([(MARGIN, y), (WIDTH - MARGIN, y)], GRID)?;
            y += GROUP_GAP / 2;
            canvas.text(
                &shorten(&group[0].group, group_width),
                (MARGIN, y + ROW_HEIGHT / 2),
                HPos::Left,
                INK,
            )?;
            for row in group {
                let (end, middle) = (axis.map(&row.ratio(), span), y + ROW_HEIGHT / 2);
                canvas.text(
                    &shorten(&row.label, label_width),
                    (labels_end, middle),
                    HPos::Right,
                    MUTED,
                )?;
                let (colour, gap, anchor) =
                    if end < even { (VERMILION, -6, HPos::Right) } else { (BLUE, 6, HPos::Left) };
                canvas.rectangle([(even, middle - 7), (end, middle + 7)], colour.filled())?;
                canvas.text(
                    &(times(row.ratio()) + if row.is_busy { BUSY_MARK } else { "" }),
                    (end + gap, middle),
                    anchor,
                    if end == even { MUTED } else { INK },
                )?;
                for (speed, end) in row.speeds.into_iter().zip(speed_ends) {
                    canvas.text(&rounded(speed), (end, middle), HPos::Right, INK)?;
                }
                canvas.tooltip([(MARGIN, y), (WIDTH - MARGIN, y + ROW_HEIGHT)], &row.tooltip);
                y += ROW_HEIGHT;
            }
            y += GROUP_GAP / 2;
        }
        canvas.line([(even, top), (even, bottom)], FAINT.stroke_width(2))
    })
}
