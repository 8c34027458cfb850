//! Throughput against M: a panel for each matrix size and setting, a line for each kernel.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{COLOURS, GRID, TEXT, TITLE, setting, text_width};
use crate::cli::distinct;
use crate::store::Winner;

const PANEL_SIZE: (u32, u32) = (720, 420);
const TITLE_HEIGHT: u32 = 40;
const LEGEND_ROW_HEIGHT: u32 = 24;

pub fn svg(device: &str, winners: &[Winner]) -> Result<String> {
    let caption = |winner: &Winner| {
        format!("N = {}, K = {}, {}", winner.shape.n, winner.shape.k, setting(winner))
    };
    let captions = distinct(winners.iter().map(caption));
    let kernels = distinct(winners.iter().map(|winner| winner.kernel.as_str()));
    let columns = captions.len().min(2);
    let rows = captions.len().div_ceil(columns);
    let panels_width = PANEL_SIZE.0 * columns as u32;
    let height = (PANEL_SIZE.1 * rows as u32).max(LEGEND_ROW_HEIGHT * (kernels.len() as u32 + 2));
    let size = (panels_width + text_width(&kernels) + 24, TITLE_HEIGHT + height);
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let body =
            page.margin(10, 0, 0, 0).titled(&format!("Tuned throughput on {device}"), TITLE)?;
        let (panels, side) = body.split_horizontally(panels_width);
        legend(&side, &kernels)?;
        for (area, wanted) in panels.split_evenly((rows, columns)).iter().zip(&captions) {
            let shown = Vec::from_iter(winners.iter().filter(|winner| caption(winner) == *wanted));
            panel(area, wanted, &kernels, &shown)?;
        }
        page.present()?;
    }
    Ok(svg)
}

/// A kernel's place in `kernels` gives it the same look in every panel.
fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    caption: &str,
    kernels: &[&str],
    winners: &[&Winner],
) -> Result<()> {
    let point =
        |winner: &&Winner| ((winner.shape.m as f64).log2(), winner.shape.gflops(winner.median_us));
    let (right, top) =
        winners.iter().map(point).fold((1.0, 0.0), |(x, y), at| (at.0.max(x), at.1.max(y)));
    let right = right.ceil();
    let mut chart = ChartBuilder::on(area)
        .caption(caption, TEXT)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(60)
        .build_cartesian_2d(-0.25..right + 0.25, 0.0..1.1 * top)?;
    let rows = |log: &f64| if log.fract() == 0.0 { log.exp2().to_string() } else { String::new() };
    chart
        .configure_mesh()
        .x_desc("M (rows of activations)")
        .y_desc("throughput (GFLOP/s)")
        .x_labels(right as usize + 2)
        .x_label_formatter(&rows)
        .y_label_formatter(&|gflops| (*gflops as f32).to_string())
        .label_style(TEXT)
        .max_light_lines(0)
        .bold_line_style(GRID)
        .draw()?;
    for (index, kernel) in kernels.iter().enumerate() {
        let mut points =
            Vec::from_iter(winners.iter().filter(|found| found.kernel == *kernel).map(point));
        if points.is_empty() {
            continue;
        }
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let colour = COLOURS[index % COLOURS.len()];
        chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
        chart.draw_series(points.into_iter().map(|at| EmptyElement::at(at) + marker(index)))?;
    }
    Ok(())
}

/// Beside the panels, where it hides no point.
fn legend(area: &DrawingArea<SVGBackend, Shift>, kernels: &[&str]) -> Result<()> {
    let style = TextStyle::from(TEXT).pos(Pos::new(HPos::Left, VPos::Center));
    for (index, kernel) in kernels.iter().enumerate() {
        let y = (LEGEND_ROW_HEIGHT * (index as u32 + 2)) as i32;
        area.draw(&(EmptyElement::at((8, y)) + marker(index)))?;
        area.draw_text(kernel, &style, (22, y))?;
    }
    Ok(())
}

/// Shapes tell lines apart where colours repeat, or are not seen.
fn marker(index: usize) -> Polygon<(i32, i32)> {
    let shapes: [&[(i32, i32)]; 5] = [
        &[(-4, -4), (4, -4), (4, 4), (-4, 4)],
        &[(0, -6), (6, 5), (-6, 5)],
        &[(0, -6), (6, 0), (0, 6), (-6, 0)],
        &[(0, 6), (6, -5), (-6, -5)],
        &[(-2, -5), (2, -5), (5, -2), (5, 2), (2, 5), (-2, 5), (-5, 2), (-5, -2)],
    ];
    Polygon::new(shapes[index % shapes.len()], COLOURS[index % COLOURS.len()])
}
