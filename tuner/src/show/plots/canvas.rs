//! What all plots share: the frame, the colours, text and tooltips. No font is loaded, so room
//! for text is estimated, and the viewer draws it in its own sans-serif.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::axis::{Axis, label};
use super::{BUSY_MARK, Heading};
use crate::base::console::printable;

/// Okabe and Ito's colours, which colour-blind readers can tell apart, without the pale yellow.
pub const COLOURS: [RGBColor; 7] = [
    BLUE,
    ORANGE,
    RGBColor(0, 158, 115),
    VERMILION,
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
pub const BLUE: RGBColor = RGBColor(0, 114, 178);
pub const ORANGE: RGBColor = RGBColor(230, 159, 0);
pub const VERMILION: RGBColor = RGBColor(213, 94, 0);
pub const INK: RGBColor = RGBColor(28, 35, 44);
pub const MUTED: RGBColor = RGBColor(92, 102, 114);
pub const FAINT: RGBColor = RGBColor(176, 184, 193);
pub const GRID: RGBColor = RGBColor(230, 233, 237);
pub const EVEN: RGBColor = RGBColor(241, 241, 238);
/// The speed at which the blue is full. The orange is at its inverse.
const FULL: f64 = 2.0;

pub const WIDTH: i32 = 960;
pub const MARGIN: i32 = 16;
/// Where the heading ends.
pub const TOP: i32 = 62;
const FONT: (&str, u32) = ("sans-serif", 16);
const CHARACTER_WIDTH: i32 = 7;

pub type Pixel = (i32, i32);
pub type Chart<'a> = ChartContext<'static, SVGBackend<'a>, Cartesian2d<Axis, Axis>>;

pub struct Canvas<'a> {
    pub area: DrawingArea<SVGBackend<'a>, Shift>,
    tooltips: String,
}

pub fn svg(
    heading: &Heading,
    (width, height): Pixel,
    draw: impl FnOnce(&mut Canvas) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    let tooltips = {
        let area =
            SVGBackend::with_string(&mut svg, (width as u32, height as u32)).into_drawing_area();
        area.fill(&WHITE)?;
        let bold = ("sans-serif", 20, FontStyle::Bold).into_font().color(&INK);
        area.draw_text(&shorten(&printable(&heading.title), width * 3 / 4), &bold, (MARGIN, 14))?;
        let mut canvas = Canvas { area, tooltips: String::new() };
        canvas.text(&shorten(&heading.subtitle, width), (MARGIN, 44), HPos::Left, MUTED)?;
        if heading.has_busy {
            let note = format!("{BUSY_MARK} timed on a busy machine");
            canvas.text(&note, (width - MARGIN, 22), HPos::Right, VERMILION)?;
        }
        draw(&mut canvas)?;
        canvas.area.present()?;
        canvas.tooltips
    };
    let name = escape(&format!("{}: {}", heading.title, heading.subtitle));
    let body = svg.trim_start_matches("<svg").trim_end().trim_end_matches("</svg>");
    Ok(format!("<svg role=\"img\" aria-label=\"{name}\"{body}{tooltips}</svg>\n"))
}

impl<'a> Canvas<'a> {
    /// `at` is on the text's middle line.
    pub fn text(&self, text: &str, at: Pixel, anchor: HPos, colour: RGBColor) -> Result<()> {
        let style = FONT.into_font().color(&colour).pos(Pos::new(anchor, VPos::Center));
        Ok(self.area.draw_text(&printable(text), &style, at)?)
    }

    pub fn line(&self, points: impl Into<Vec<Pixel>>, style: impl Into<ShapeStyle>) -> Result<()> {
        Ok(self.area.draw(&PathElement::new(points, style))?)
    }

    pub fn rectangle(&self, corners: [Pixel; 2], style: impl Into<ShapeStyle>) -> Result<()> {
        Ok(self.area.draw(&Rectangle::new(corners, style))?)
    }

    /// A cell of a table, in the colour of a ratio.
    pub fn shaded(&self, corners: [Pixel; 2], ratio: f64, text: &str) -> Result<()> {
        let [(left, top), (right, bottom)] = corners;
        self.rectangle(corners, shade(ratio).filled())?;
        let ink = if ratio > FULL.powf(0.7) { WHITE } else { INK };
        self.text(text, ((left + right) / 2, (top + bottom) / 2 + 1), HPos::Center, ink)
    }

    pub fn outline(&self, [(x, y), (right, bottom)]: [Pixel; 2]) -> Result<()> {
        // One side twice, so that the first corner is joined like the others.
        self.line(
            [(x, y), (right, y), (right, bottom), (x, bottom), (x, y), (right, y)],
            INK.stroke_width(3),
        )
    }

    /// Shapes tell series apart where colours repeat, or are not seen.
    pub fn marker(&self, series: usize, (x, y): Pixel) -> Result<()> {
        let shapes: [&[Pixel]; 5] = [
            &[(-2, -5), (2, -5), (5, -2), (5, 2), (2, 5), (-2, 5), (-5, 2), (-5, -2)],
            &[(-4, -4), (4, -4), (4, 4), (-4, 4)],
            &[(0, -6), (6, 5), (-6, 5)],
            &[(0, -6), (6, 0), (0, 6), (-6, 0)],
            &[(0, 6), (6, -5), (-6, -5)],
        ];
        let corners =
            Vec::from_iter(shapes[series % shapes.len()].iter().map(|at| (x + at.0, y + at.1)));
        Ok(self.area.draw(&Polygon::new(corners, COLOURS[series % COLOURS.len()]))?)
    }

    /// Text that shows when the pointer rests on a rectangle.
    pub fn tooltip(&mut self, [(x, y), (right, bottom)]: [Pixel; 2], text: &str) {
        let (width, height, text) = (right - x, bottom - y, escape(text));
        self.tooltips += &format!(
            r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill-opacity="0"><title>{text}</title></rect>"#
        );
        self.tooltips.push('\n');
    }

    pub fn tooltip_at(&mut self, (x, y): Pixel, text: &str) {
        self.tooltip([(x - 7, y - 7), (x + 7, y + 7)], text);
    }

    /// Draws named axes and their grid into a rectangle.
    pub fn chart(
        &self,
        corner: Pixel,
        size: Pixel,
        x: (Axis, &str),
        y: (Axis, &str),
    ) -> Result<Chart<'a>> {
        let area = self.area.clone().shrink(corner, size);
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .margin_right(MARGIN + 4)
            .x_label_area_size(44)
            .y_label_area_size(78)
            .build_cartesian_2d(x.0, y.0)?;
        chart
            .configure_mesh()
            .x_desc(x.1)
            .y_desc(y.1)
            .x_label_formatter(&label)
            .y_label_formatter(&label)
            .label_style(FONT.into_font().color(&MUTED))
            .axis_style(FAINT)
            .bold_line_style(GRID)
            .draw()?;
        Ok(chart)
    }
}

/// Steepest near 1, where the differences that decide a search are.
pub fn shade(speed: f64) -> RGBColor {
    let strength = speed.log(FULL).abs().min(1.0).powf(0.7);
    let full = if speed > 1.0 { BLUE } else { ORANGE };
    let mix = |even: u8, full: u8| {
        (f64::from(even) + strength * (f64::from(full) - f64::from(even))) as u8
    };
    RGBColor(mix(EVEN.0, full.0), mix(EVEN.1, full.1), mix(EVEN.2, full.2))
}

pub fn text_width(text: &str) -> i32 {
    CHARACTER_WIDTH * text.chars().count() as i32
}

/// Cut to fit `width`.
pub fn shorten(text: &str, width: i32) -> String {
    if text_width(text) <= width {
        return text.into();
    }
    text.chars().take((width / CHARACTER_WIDTH - 1) as usize).chain(['…']).collect()
}

fn escape(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}
