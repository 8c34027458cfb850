//! Default against tuned: a pair of bars for each case.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{COLOURS, GRID, TEXT, TITLE, setting, text_width};
use crate::cli::distinct;
use crate::store::Winner;

const CHART_WIDTH: u32 = 720;
const ROW_HEIGHT: u32 = 28;
/// The title, the legend and the axis.
const FRAME_HEIGHT: u32 = 150;

pub fn svg(device: &str, winners: &[Winner]) -> Result<String> {
    let settings = distinct(winners.iter().map(setting));
    let (title, in_labels) = match &settings[..] {
        [only] => (format!("Default against tuned on {device} ({only})"), false),
        _ => (format!("Default against tuned on {device}"), true),
    };
    let label = |winner: &Winner| {
        let setting = if in_labels { format!(", {}", setting(winner)) } else { String::new() };
        format!("{}, {}{setting}", winner.kernel, winner.shape)
    };
    let labels: Vec<String> = winners.iter().map(label).collect();
    let label_width = text_width(&labels);
    let tuned = |winner: &Winner| winner.shape.gflops(winner.median_us);
    let default = |winner: &Winner| winner.default_us.map_or(0.0, |us| winner.shape.gflops(us));
    let right = winners.iter().map(tuned).fold(0.0, f64::max);

    let mut svg = String::new();
    {
        let size = (label_width + CHART_WIDTH, FRAME_HEIGHT + ROW_HEIGHT * winners.len() as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (legend, body) = page.margin(10, 0, 0, 0).titled(&title, TITLE)?.split_vertically(24);
        // Row `i` is centred on `-i`, so that the first is at the top.
        let mut chart = ChartBuilder::on(&body)
            .margin(16)
            .margin_left(label_width + 16)
            .x_label_area_size(44)
            .build_cartesian_2d(0.0..1.15 * right, 0.4 - winners.len() as f64..0.5)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .x_desc("throughput (GFLOP/s)")
            .x_label_formatter(&|gflops| (*gflops as f32).to_string())
            .label_style(TEXT)
            .max_light_lines(0)
            .bold_line_style(GRID)
            .draw()?;
        let text = |anchor| TextStyle::from(TEXT).pos(Pos::new(anchor, VPos::Center));
        let (tuned_colour, default_colour) = (COLOURS[0].filled(), COLOURS[1].filled());
        for (x, name, colour) in [(16, "default", default_colour), (116, "tuned", tuned_colour)] {
            let x = label_width as i32 + x;
            legend.draw(&Rectangle::new([(x, 14), (x + 20, 23)], colour))?;
            page.draw_text(name, &text(HPos::Left), (x + 26, legend.get_base_pixel().1 + 19))?;
        }
        for (row, (winner, label)) in winners.iter().zip(&labels).enumerate() {
            let y = -(row as f64);
            chart.draw_series([
                Rectangle::new([(0.0, y + 0.36), (default(winner), y)], default_colour),
                Rectangle::new([(0.0, y), (tuned(winner), y - 0.36)], tuned_colour),
            ])?;
            let (left, middle) = chart.backend_coord(&(0.0, y));
            page.draw_text(label, &text(HPos::Right), (left - 8, middle))?;
            if let Some(default_us) = winner.default_us {
                let (end, _) = chart.backend_coord(&(tuned(winner), y));
                let speedup = format!("{:.2}x", default_us / winner.median_us);
                page.draw_text(&speedup, &text(HPos::Left), (end + 6, middle))?;
            }
        }
        page.present()?;
    }
    Ok(svg)
}
