//! Panels with a line for each kernel: throughput against M, and the roofline.

use anyhow::Result;
use plotters::style::Color;
use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::canvas::{
    self, COLOURS, Canvas, Chart, INK, MARGIN, MUTED, Pixel, TOP, VERMILION, WIDTH, shorten,
    text_width,
};
use super::{BUSY_MARK, Heading, rounded};
use crate::base::lists::distinct;

/// With more lines than colours, nobody can tell which is which.
pub const MAX_SERIES: usize = COLOURS.len();
const PANEL_HEIGHT: i32 = 380;
const LEGEND_ROW_HEIGHT: i32 = 22;
const THROUGHPUT: &str = "throughput (GFLOP/s)";

pub struct Panel {
    pub caption: String,
    pub points: Vec<Point>,
    pub roof: Roof,
}

pub struct Point {
    /// Gives the colour and the marker, the same in every panel.
    pub kernel: String,
    /// Points of a kernel are joined if they share this.
    pub line: Option<(usize, usize)>,
    pub is_busy: bool,
    pub x: f64,
    pub gflops: f64,
    pub tooltip: String,
}

/// Named ceilings.
#[derive(Default)]
pub struct Roof {
    /// In GB/s.
    pub bandwidth: Option<(String, f64)>,
    /// In GFLOP/s.
    pub peaks: Vec<(String, f64)>,
}

pub fn throughput(heading: &Heading, panels: &[Panel]) -> Result<String> {
    svg(heading, panels, |canvas, corner, size, Panel { points, .. }| {
        let x = Axis::binary(points.iter().map(|point| point.x));
        let y = Axis::from_zero(points.iter().map(|point| point.gflops));
        let chart = canvas.chart(corner, size, (x, "M (rows of activations)"), (y, THROUGHPUT))?;
        Ok(pixels(&chart, points))
    })
}

pub fn roofline(heading: &Heading, panels: &[Panel]) -> Result<String> {
    svg(heading, panels, |canvas, corner, size, Panel { points, roof, .. }| {
        let bandwidth = roof.bandwidth.as_ref().map(|(_, bandwidth)| *bandwidth);
        let peaks = || roof.peaks.iter().map(|(_, peak)| *peak);
        // Both sides of every ridge are in view.
        let ridges = peaks().filter_map(|peak| Some(peak / bandwidth?));
        let around_ridges = ridges.flat_map(|ridge| [ridge / 4.0, ridge * 4.0]);
        let x = Axis::logarithmic(
            points.iter().flat_map(|point| [point.x / 1.2, point.x * 1.2]).chain(around_ridges),
        );
        let foot = bandwidth.map(|bandwidth| bandwidth * x.low);
        let top = peaks().reduce(f64::max).or(bandwidth.map(|bandwidth| bandwidth * x.low * 8.0));
        let heights = points.iter().map(|point| point.gflops).chain(peaks()).chain(foot);
        let y = Axis::logarithmic(heights.chain(top.map(|top| 1.15 * top)));
        let (left, right, ceiling) = (x.low, x.high, y.high);
        let chart =
            canvas.chart(corner, size, (x, "arithmetic intensity (FLOP/byte)"), (y, THROUGHPUT))?;

        let at = |x, y| chart.backend_coord(&(x, y));
        for (name, peak) in &roof.peaks {
            let (start, end) =
                (at(bandwidth.map_or(left, |bandwidth| peak / bandwidth), *peak), at(right, *peak));
            canvas.line([start, end], MUTED.stroke_width(2))?;
            let label = format!("{name} peak: {} GFLOP/s", rounded(*peak));
            canvas.text(&label, (end.0 - 4, end.1 - 11), HPos::Right, INK)?;
        }
        if let Some((name, bandwidth)) = &roof.bandwidth {
            let height = peaks().reduce(f64::max).unwrap_or(ceiling).min(bandwidth * right);
            canvas.line(
                [at(left, bandwidth * left), at(height / bandwidth, height)],
                MUTED.stroke_width(2),
            )?;
            let (label, (x, y)) =
                (format!("{name}: {} GB/s", rounded(*bandwidth)), at(left, ceiling));
            canvas.line([(x + 8, y + 20), (x + 22, y + 8)], MUTED.stroke_width(2))?;
            canvas.text(&label, (x + 28, y + 14), HPos::Left, INK)?;
        }
        Ok(pixels(&chart, points))
    })
}

fn pixels(chart: &Chart, points: &[Point]) -> Vec<Pixel> {
    points.iter().map(|point| chart.backend_coord(&(point.x, point.gflops))).collect()
}

/// `frame` draws a panel's axes into a rectangle, and returns where its points belong.
fn svg(
    heading: &Heading,
    panels: &[Panel],
    frame: impl Fn(&Canvas, Pixel, Pixel, &Panel) -> Result<Vec<Pixel>>,
) -> Result<String> {
    let kernels =
        distinct(panels.iter().flat_map(|panel| &panel.points).map(|point| &*point.kernel));
    let legend = legend(&kernels);
    let top = legend.last().map_or(TOP, |(_, at)| at.1) + LEGEND_ROW_HEIGHT;
    let columns = panels.len().clamp(1, 2);
    let width = WIDTH / columns as i32;
    canvas::svg(
        heading,
        (WIDTH, top + PANEL_HEIGHT * panels.len().div_ceil(columns) as i32),
        |canvas| {
            for (series, (name, at)) in legend.iter().enumerate() {
                canvas.marker(series, *at)?;
                canvas.text(name, (at.0 + 12, at.1), HPos::Left, INK)?;
            }
            for (index, panel) in panels.iter().enumerate() {
                let (x, y) = (
                    width * (index % columns) as i32,
                    top + PANEL_HEIGHT * (index / columns) as i32,
                );
                canvas.text(
                    &shorten(&panel.caption, width - 76),
                    (x + 76, y + 12),
                    HPos::Left,
                    INK,
                )?;
                let pixels = frame(canvas, (x, y + 18), (width, PANEL_HEIGHT - 22), panel)?;
                for (series, kernel) in kernels.iter().enumerate() {
                    let mut own = Vec::from_iter(panel.points.iter().zip(pixels.iter().copied()));
                    own.retain(|(point, _)| point.kernel == *kernel);
                    own.sort_by_key(|(point, at)| (point.line, *at));
                    let lines = own.chunk_by(|a, b| a.0.line.is_some() && a.0.line == b.0.line);
                    for line in lines.filter(|line| line.len() > 1) {
                        let path = Vec::from_iter(line.iter().map(|(_, at)| *at));
                        canvas
                            .line(path, COLOURS[series % COLOURS.len()].mix(0.7).stroke_width(2))?;
                    }
                    for (point, at) in own {
                        canvas.marker(series, at)?;
                        canvas.tooltip_at(at, &point.tooltip);
                    }
                }
                // Last, so that no marker hides one.
                for (_, (x, y)) in panel.points.iter().zip(pixels).filter(|it| it.0.is_busy) {
                    canvas.text(BUSY_MARK, (x + 6, y - 4), HPos::Left, VERMILION)?;
                }
            }
            Ok(())
        },
    )
}

/// Each name and the place of its marker, in rows above the panels, where they hide no point.
fn legend(kernels: &[&str]) -> Vec<(String, Pixel)> {
    let mut next = (MARGIN + 6, TOP + 10);
    let place = |kernel: &&str| {
        let name = shorten(kernel, WIDTH / 3);
        let width = text_width(&name) + 34;
        let at =
            if next.0 + width > WIDTH { (MARGIN + 6, next.1 + LEGEND_ROW_HEIGHT) } else { next };
        next = (at.0 + width, at.1);
        (name, at)
    };
    kernels.iter().map(place).collect()
}
