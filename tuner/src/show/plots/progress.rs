//! One search as a race: a line for each variant, which ends where the variant was dropped.

use anyhow::Result;
use plotters::element::Circle;
use plotters::style::Color;
use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::canvas::{self, BLUE, FAINT, INK, MARGIN, TOP, WIDTH, shorten, text_width};
use super::{Heading, times};

const HEIGHT: i32 = 380;

pub struct Runner {
    pub variant: String,
    pub is_winner: bool,
    /// After each of its stages: the samples of the whole search so far, and its speed as a
    /// multiple of the default's.
    pub laps: Vec<(f64, f64)>,
}

/// `runners` leaves out the default.
pub fn svg(heading: &Heading, runners: &[Runner]) -> Result<String> {
    let laps = || runners.iter().flat_map(|runner| &runner.laps);
    let x = Axis::from_zero(laps().map(|lap| lap.0));
    let y = Axis::logarithmic(laps().map(|lap| lap.1).chain([0.95, 1.05]));
    let winner = runners.iter().find(|runner| runner.is_winner);
    canvas::svg(heading, (WIDTH, HEIGHT), |canvas| {
        let named = winner
            .map(|winner| (BLUE, format!("the winner, {}", shorten(&winner.variant, WIDTH / 2))));
        let others = [(INK, "the default".into()), (FAINT, "challengers that lost".into())];
        let mut left = MARGIN;
        for (colour, name) in named.into_iter().chain(others) {
            canvas.line([(left, TOP + 10), (left + 20, TOP + 10)], colour.stroke_width(3))?;
            canvas.text(&name, (left + 26, TOP + 10), HPos::Left, INK)?;
            left += text_width(&name) + 48;
        }
        let (end, top) = (x.high, TOP + 22);
        let axes = ((x, "progress (samples taken)"), (y, "speed over the default (ratio)"));
        let chart = canvas.chart((0, top), (WIDTH, HEIGHT - top), axes.0, axes.1)?;
        canvas.line([0.0, end].map(|x| chart.backend_coord(&(x, 1.0))), INK.stroke_width(2))?;
        for runner in runners.iter().filter(|runner| !runner.is_winner).chain(winner) {
            let (colour, weight) = if runner.is_winner { (BLUE, 3) } else { (FAINT, 1) };
            let path = Vec::from_iter(runner.laps.iter().map(|lap| chart.backend_coord(lap)));
            canvas.line(path.clone(), colour.stroke_width(weight))?;
            for (at, (_, speed)) in path.into_iter().zip(&runner.laps) {
                canvas.area.draw(&Circle::new(at, 2 + weight, colour.filled()))?;
                canvas.tooltip_at(at, &format!("{}: {}", runner.variant, times(*speed)));
            }
        }
        Ok(())
    })
}
