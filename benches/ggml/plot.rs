//! Ratios as grids of coloured figures: blue where an aim is passed, and orange where it is missed.

use std::path::Path;

use nibblesmith::internal::device;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::Result;
use super::figures::{Figures, Ratio, Setting, pick, title};
use super::layer::{BATCHES, PROMPT};
use super::records::{PEERS, Side};
use super::targets::{OF_FMA_PEAK, OF_READ};

/// From Okabe and Ito's palette for colour-blind readers.
const ABOVE: [u8; 3] = [86, 180, 233];
const BELOW: [u8; 3] = [230, 159, 0];
const NO_AIM: RGBColor = RGBColor(240, 240, 240);

const LABELS_WIDTH: i32 = 130;
const LINE_HEIGHT: i32 = 18;
const GAP: i32 = 10;

/// A column, which each setting has once.
struct Column<'a> {
    head: String,
    ratios: Vec<Ratio<'a>>,
    m: usize,
    aim: Option<f64>,
}

struct Grid<'a> {
    name: String,
    columns: Vec<Column<'a>>,
}

pub fn ratios(figures: &Figures, path: &Path) -> Result<()> {
    let grid = |peer: Side| {
        let ratios = figures.ratios(Side::Ours, peer);
        let column =
            |m: usize| Column { head: m.to_string(), ratios: ratios.clone(), m, aim: Some(1.0) };
        Grid { name: peer.name().into(), columns: BATCHES.map(column).into() }
    };
    draw(
        figures,
        "Our speed over each peer's, by rows of activations (M)",
        &PEERS.map(grid),
        36,
        path,
    )
}

pub fn limits(figures: &Figures, path: &Path) -> Result<()> {
    let ours = |other| figures.ratios(Side::Ours, other);
    let columns = [
        ("read", ours(Side::Read), 1, Some(OF_READ)),
        ("tile loop", ours(Side::TileLoop), PROMPT, None),
        ("int8 peak", figures.int8_shares(), PROMPT, None),
        ("FMA peak", figures.float_shares(), PROMPT, Some(OF_FMA_PEAK)),
        ("1 thread", figures.scaling(Side::Ours), PROMPT, None),
    ];
    let columns =
        columns.map(|(head, ratios, m, aim)| Column { head: head.into(), ratios, m, aim });
    let heading = "Our speed over the machine's limits: reading at M = 1, the others at M = 512";
    draw(figures, heading, &[Grid { name: "limit".into(), columns: columns.into() }], 66, path)
}

fn draw(
    figures: &Figures,
    heading: &str,
    grids: &[Grid],
    cell_width: i32,
    path: &Path,
) -> Result<()> {
    let settings: Vec<Setting> = figures.settings();
    let subjects = |grid: &Grid| {
        let all = || grid.columns.iter().flat_map(|column| &column.ratios);
        Vec::from_iter(
            figures.subjects.iter().filter(|it| all().any(|ratio| ratio.subject.name == it.name)),
        )
    };
    let grids = Vec::from_iter(
        grids.iter().map(|grid| (grid, subjects(grid))).filter(|it| !it.1.is_empty()),
    );
    let Some((first, _)) = grids.first() else { return Ok(()) };
    let group_width = cell_width * first.columns.len() as i32 + GAP;
    let lines: usize = grids.iter().map(|(_, subjects)| subjects.len() + 2).sum();
    let size =
        [LABELS_WIDTH + group_width * settings.len() as i32, (lines as i32 + 4) * LINE_HEIGHT];
    let area = SVGBackend::new(path, (size[0].max(720) as u32, size[1] as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let text = |text: &str, x: i32, line: i32, size: i32, anchor| {
        let style = TextStyle::from(("sans-serif", size)).pos(Pos::new(anchor, VPos::Center));
        area.draw_text(text, &style, (x, line * LINE_HEIGHT + LINE_HEIGHT / 2))
    };

    text(heading, GAP, 0, 20, HPos::Left)?;
    let (name, core) = (&device().name, &device().microarchitecture);
    text(
        &format!("{name} ({core}), {}. Orange misses the aim.", figures.isa),
        GAP,
        1,
        16,
        HPos::Left,
    )?;
    let groups = || (LABELS_WIDTH..).step_by(group_width as usize).zip(&settings);
    for (left, setting) in groups() {
        text(&title(*setting), left + (group_width - GAP) / 2, 3, 17, HPos::Center)?;
    }
    let mut top = 4;
    for (grid, subjects) in &grids {
        text(&grid.name, GAP, top, 17, HPos::Left)?;
        for (line, subject) in (top + 1..).zip(subjects) {
            text(&subject.name, 2 * GAP, line, 15, HPos::Left)?;
        }
        for (left, &setting) in groups() {
            for (x, column) in (left..).step_by(cell_width as usize).zip(&grid.columns) {
                text(&column.head, x + cell_width / 2, top, 14, HPos::Center)?;
                for (line, subject) in (top + 1..).zip(subjects) {
                    let Some(value) = pick(&column.ratios, subject, setting, column.m) else {
                        continue;
                    };
                    let corners = [
                        (x, line * LINE_HEIGHT),
                        (x + cell_width - 1, (line + 1) * LINE_HEIGHT - 1),
                    ];
                    area.draw(&Rectangle::new(
                        corners,
                        column.aim.map_or(NO_AIM, |aim| shade(value / aim)).filled(),
                    ))?;
                    let digits = if value < 9.95 { 2 } else { 0 };
                    text(&format!("{value:.digits$}"), x + cell_width / 2, line, 14, HPos::Center)?;
                }
            }
        }
        top += subjects.len() as i32 + 2;
    }
    Ok(area.present()?)
}

/// Even the smallest miss is plain to see.
fn shade(of_aim: f64) -> RGBColor {
    let (full, strength) = if of_aim < 1.0 {
        (BELOW, 0.4 - of_aim.log2())
    } else {
        (ABOVE, 0.1 + of_aim.log2() / 2.5)
    };
    let [r, g, b] = full.map(|channel| 255 - (f64::from(255 - channel) * strength.min(1.0)) as u8);
    RGBColor(r, g, b)
}
