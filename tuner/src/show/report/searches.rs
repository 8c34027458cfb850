//! Each problem's result, and the search behind it.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use serde::Serialize;

use super::figures::{Figure, count, geometric_mean};
use crate::base::lists;
use crate::db::archive::history::{Attempt, History};
use crate::show::plots::progress::{self, Runner};
use crate::show::plots::tiles::{self, Cell};
use crate::show::plots::{BUSY_MARK, Heading, duration, rounded, times};

/// The most searches that are drawn for a device. Each is two plots, and two files.
pub const MAX_DRAWN: usize = 12;

/// A row of the page's table of results.
#[derive(Serialize)]
pub struct Search {
    kernel: String,
    shape: String,
    setting: String,
    variant: String,
    time: String,
    gflops: String,
    gain: String,
    pub figures: Vec<Figure>,
    /// Whether its figures show without a click.
    is_open: bool,
}

/// The results of one kernel, which a long table folds into one row.
#[derive(Serialize)]
pub struct Fold {
    kernel: String,
    summary: String,
    gflops: String,
    gain: String,
    is_open: bool,
    pub searches: Vec<Search>,
}

impl Fold {
    /// Only the searches that gained the most are drawn, and the first of those is open.
    pub fn all(history: &History, attempts: &[&Attempt]) -> Result<Vec<Self>> {
        let mut ranked = Vec::from_iter(attempts.iter().filter(|it| it.command == "tune"));
        ranked.sort_by(|a, b| {
            let gain = |attempt: &Attempt| speedup(attempt).unwrap_or(0.0);
            a.is_busy().cmp(&b.is_busy()).then(gain(b).total_cmp(&gain(a)))
        });
        let mut figures = HashMap::new();
        let mut open = None;
        for attempt in ranked.into_iter().take(MAX_DRAWN) {
            let drawn = Vec::from_iter(
                heat_map(history, attempt)?.into_iter().chain(race(history, attempt)?),
            );
            open = open.or((!drawn.is_empty()).then_some(&attempt.case_id));
            figures.insert(&attempt.case_id, drawn);
        }
        let fold = |(kernel, attempts): (String, Vec<&&Attempt>)| {
            let searches = Vec::from_iter(attempts.iter().map(|attempt| {
                let figures = figures.remove(&attempt.case_id).unwrap_or_default();
                Search::new(attempt, figures, open == Some(&attempt.case_id))
            }));
            let finished = attempts.iter().filter_map(|it| Some((it, it.outcome.as_ref()?)));
            let speeds =
                finished.map(|(it, outcome)| it.problem.size.shape().gflops(outcome.median_us));
            let gains = Vec::from_iter(attempts.iter().filter_map(|attempt| speedup(attempt)));
            let gained = gains.iter().filter(|gain| **gain > 1.0 + 1e-9).count();
            let mark = if attempts.iter().any(|it| it.is_busy()) { BUSY_MARK } else { "" };
            Self {
                kernel,
                summary: format!("{gained} of {} gained", count(attempts.len(), "problem")),
                gflops: speeds
                    .reduce(f64::max)
                    .map_or("–".into(), |it| format!("≤ {}", rounded(it))),
                gain: match gains.is_empty() {
                    true => "–".into(),
                    false => times(geometric_mean(gains.into_iter())) + mark,
                },
                is_open: searches.iter().any(|search| search.is_open),
                searches,
            }
        };
        Ok(lists::grouped(attempts, |attempt| attempt.series()).into_iter().map(fold).collect())
    }
}

impl Search {
    fn new(attempt: &Attempt, figures: Vec<Figure>, is_open: bool) -> Self {
        let (shape, outcome) = (attempt.problem.size.shape(), attempt.outcome.as_ref());
        let mark = if attempt.is_busy() { BUSY_MARK } else { "" };
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "–".into());
        Self {
            kernel: attempt.series(),
            shape: attempt.problem.size.to_string(),
            setting: attempt.setting(),
            variant: outcome.map_or("did not finish".into(), |outcome| outcome.variant.clone()),
            time: or_dash(outcome.map(|outcome| duration(outcome.median_us) + mark)),
            gflops: or_dash(outcome.map(|outcome| rounded(shape.gflops(outcome.median_us)))),
            gain: or_dash(speedup(attempt).map(|gain| times(gain) + mark)),
            figures,
            is_open,
        }
    }
}

fn speedup(attempt: &Attempt) -> Option<f64> {
    attempt.outcome.as_ref().and_then(|outcome| Some(outcome.default_us? / outcome.median_us))
}

/// Has the newest figure of each variant from every search of the problem, shards included.
fn heat_map(history: &History, attempt: &Attempt) -> Result<Option<Figure>> {
    let is_alike = |other: &&Attempt| {
        (&other.device, &other.problem, &other.command, &other.default_variant)
            == (&attempt.device, &attempt.problem, &attempt.command, &attempt.default_variant)
    };
    let mut speeds: BTreeMap<&str, Option<f64>> = BTreeMap::new();
    // Later entries replace earlier ones, and the search that is shown has the last word.
    for search in history.attempts.iter().rev().filter(is_alike).chain([attempt]) {
        speeds.extend(
            history.laps(search).iter().map(|lap| (&*lap.variant, Some(1.0 / lap.relative))),
        );
        let failures = history.failures.iter().filter(|failure| {
            (&failure.run_id, &failure.fingerprint) == (&search.run_id, &search.problem.fingerprint)
                && failure.case_id.as_ref().is_none_or(|case_id| *case_id == search.case_id)
                && failure.variant.split('_').next() == Some(&search.problem.isa)
        });
        speeds.extend(failures.map(|failure| (&*failure.variant, None)));
    }
    if speeds.len() < 2 {
        return Ok(None);
    }
    let mut caption = String::from(
        "A row's words and then a column's spell a variant. Each figure is the variant's latest, and \
         one that was dropped early rests on few samples. A variant wins only if its gain clears \
         the noise.",
    );
    if speeds.get(&*attempt.default_variant) == Some(&None) {
        caption += " The default failed, so the first variant that worked stands in for it.";
    }
    let cell = |(variant, speed): (&str, _)| Cell {
        variant: variant.into(),
        speed,
        is_default: variant == attempt.default_variant,
        is_winner: has_won(attempt, variant),
    };
    let svg = tiles::svg(
        &heading("The space of variants", attempt),
        &Vec::from_iter(speeds.into_iter().map(cell)),
    )?;
    Ok(Some(Figure { name: format!("{}-tiles", attempt.title()), svg, caption, headline: None }))
}

fn race(history: &History, attempt: &Attempt) -> Result<Option<Figure>> {
    let mut laps: BTreeMap<&str, Vec<(f64, f64)>> = BTreeMap::new();
    let mut samples = 0.0;
    for stage in history.laps(attempt).chunk_by(|a, b| a.stage == b.stage) {
        samples += stage.iter().map(|lap| lap.samples).sum::<f64>();
        for lap in stage.iter().filter(|lap| lap.variant != attempt.default_variant) {
            laps.entry(&lap.variant).or_default().push((samples, 1.0 / lap.relative));
        }
    }
    if laps.is_empty() {
        return Ok(None);
    }
    let runner = |(variant, laps): (&str, _)| Runner {
        variant: variant.into(),
        is_winner: has_won(attempt, variant),
        laps,
    };
    Ok(Some(Figure {
        name: format!("{}-progress", attempt.title()),
        svg: progress::svg(
            &heading("Progress of the search", attempt),
            &Vec::from_iter(laps.into_iter().map(runner)),
        )?,
        caption:
            "A dot is a variant at the end of a stage, and its line ends where it was dropped."
                .into(),
        headline: None,
    }))
}

fn has_won(attempt: &Attempt, variant: &str) -> bool {
    attempt.outcome.as_ref().is_some_and(|outcome| outcome.variant == variant)
}

fn heading(title: &str, attempt: &Attempt) -> Heading {
    let has_busy = attempt.is_busy();
    Heading {
        title: format!("{title}{}", if has_busy { BUSY_MARK } else { "" }),
        subtitle: format!("{}, on {}", attempt.title(), attempt.device),
        has_busy,
    }
}
