//! The plots of `quantize`: what each model loses against its size, and against its time.

use anyhow::Result;

use super::figures::Figure;
use crate::base::lists;
use crate::db::archive::mixes::{Kind, Mix};
use crate::show::plots::tradeoff::{self, Point};
use crate::show::plots::{Heading, duration, rounded};

/// Wider formats lose so little that they would squeeze the rest into a corner.
const MOST_BITS: f64 = 10.0;

/// `mixes` are the oldest first.
pub fn figures(mixes: &[Mix]) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (_, study) in lists::grouped(mixes, |mix| &mix.study) {
        figures.extend(figure(&study, None)?);
        for (device, timed) in lists::grouped(study, |mix| mix.timed_on.as_deref()) {
            figures.extend(device.map(|_| figure(&timed, device)).transpose()?.flatten());
        }
    }
    Ok(figures)
}

/// Against time if there is a `device`. The curve is the newest run's, and each point its own newest.
fn figure(mixes: &[&Mix], device: Option<&str>) -> Result<Option<Figure>> {
    let newest = mixes[mixes.len() - 1];
    let place = |mix: &Mix| {
        let x = if device.is_some() { mix.token_us? / 1e3 } else { mix.bits };
        let is_shown = mix.bits <= MOST_BITS || mix.kind == Kind::Written;
        (is_shown && x > 0.0 && mix.loss > 0.0).then_some((x, mix.loss))
    };
    let kind = if device.is_some() { Kind::Time } else { Kind::Size };
    let curve = mixes.iter().filter(|mix| mix.batch == newest.batch && mix.kind == kind);
    let curve = Vec::from_iter(curve.filter_map(|mix| place(mix)));
    let named = mixes.iter().rev().filter(|mix| [Kind::Single, Kind::Written].contains(&mix.kind));
    let point = |(_, same): (_, Vec<&&Mix>)| {
        let Mix { label, bits, loss, token_us, kind, .. } = same[0];
        let time = token_us.map_or(String::new(), |it| format!(", {} a token", duration(it)));
        let tooltip = format!("{label}: {bits:.2} bits a weight{time}, loses {}", rounded(*loss));
        Some(Point {
            label: label.clone(),
            is_written: *kind == Kind::Written,
            at: place(same[0])?,
            tooltip,
        })
    };
    let points =
        Vec::from_iter(lists::grouped(named, |mix| &mix.label).into_iter().filter_map(point));
    if points.is_empty() {
        return Ok(None);
    }
    let (y, meaning) = match newest.is_divergence {
        0 => (
            "mean squared relative error",
            "The calibration has no sensitivities, so each matrix counts for its size.",
        ),
        _ => (
            "estimated KL divergence (nats)",
            "The divergence is estimated from the calibration, and is too low where it is large.",
        ),
    };
    let (what, x) = if device.is_some() {
        ("speed", "matmuls of one token (ms)")
    } else {
        ("size", "bits a weight")
    };
    let heading = Heading {
        title: format!("Quality against {what}"),
        subtitle: [Some(&*newest.model), device]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("; "),
        has_busy: false,
    };
    Ok(Some(Figure {
        name: format!("quality {what} {}", newest.model),
        svg: tradeoff::svg(&heading, [x, y], &curve, &points)?,
        caption: format!("Lower and further left is better. {meaning}"),
        headline: None,
    }))
}
