//! What a model loses against its size or its time: a curve of mixes, and named points beside it.

use anyhow::Result;
use plotters::style::Color;
use plotters::style::text_anchor::HPos;

use super::Heading;
use super::axis::Axis;
use super::canvas::{self, COLOURS, INK, MARGIN, Pixel, TOP, WIDTH, shorten, text_width};

const HEIGHT: i32 = 560;
const LINE_HEIGHT: i32 = 14;
/// In the order of their colours.
const SERIES: [&str; 3] = ["best mixes", "one format", "written"];

pub struct Point {
    pub label: String,
    pub is_written: bool,
    pub at: (f64, f64),
    pub tooltip: String,
}

/// All coordinates are positive.
pub fn svg(
    heading: &Heading,
    [x, y]: [&str; 2],
    curve: &[(f64, f64)],
    points: &[Point],
) -> Result<String> {
    let all = || points.iter().map(|point| point.at).chain(curve.iter().copied());
    // Room for the label of the rightmost point.
    let x_axis = Axis::logarithmic(all().flat_map(|at| [at.0, 1.04 * at.0]));
    let y_axis = Axis::logarithmic(all().map(|at| at.1));
    canvas::svg(heading, (WIDTH, TOP + HEIGHT), |canvas| {
        let (mut left, top) = (MARGIN + 6, TOP + 10);
        for (series, name) in SERIES.into_iter().enumerate() {
            match series {
                0 => canvas.line([(left - 6, top), (left + 6, top)], COLOURS[0].stroke_width(3))?,
                _ => canvas.marker(series, (left, top))?,
            }
            canvas.text(name, (left + 12, top), HPos::Left, INK)?;
            left += text_width(name) + 34;
        }
        let chart = canvas.chart((0, TOP + 22), (WIDTH, HEIGHT - 26), (x_axis, x), (y_axis, y))?;
        let path = Vec::from_iter(curve.iter().map(|at| chart.backend_coord(at)));
        canvas.line(path, COLOURS[0].stroke_width(3))?;
        let pixels = Vec::from_iter(points.iter().map(|point| chart.backend_coord(&point.at)));
        let mut taken = Vec::from_iter(pixels.iter().map(|&(x, y)| ((x - 5, y), 10)));
        for (point, at) in points.iter().zip(pixels) {
            canvas.marker(1 + usize::from(point.is_written), at)?;
            canvas.tooltip_at(at, &point.tooltip);
            let label = shorten(&point.label, WIDTH / 5);
            let width = text_width(&label);
            if let Some(start) = free_place(at, width, point.is_written, &taken) {
                canvas.text(&label, start, HPos::Left, INK)?;
                taken.push((start, width));
            }
        }
        Ok(())
    })
}

/// Where a label can start without covering another, or a marker. Below the curve there are only
/// the labels of what lies on it.
fn free_place(
    (x, y): Pixel,
    width: i32,
    is_on_curve: bool,
    taken: &[(Pixel, i32)],
) -> Option<Pixel> {
    let (right, left) = (x + 9, x - 9 - width);
    let sides = if is_on_curve {
        [(left, 8), (left, 20), (right, -8)]
    } else {
        [(right, 0), (right, -10), (right, 10)]
    };
    let others = [(x - width / 2, -LINE_HEIGHT), (left, 0), (x - width / 2, LINE_HEIGHT)];
    let mut places = sides.into_iter().chain(others).map(|(x, down)| (x, y + down));
    places.find(|&(x, y)| {
        let is_apart = |&(other, length): &(Pixel, i32)| {
            (y - other.1).abs() >= LINE_HEIGHT - 2 || x + width < other.0 || other.0 + length < x
        };
        x + width < WIDTH && taken.iter().all(is_apart)
    })
}
