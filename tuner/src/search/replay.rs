//! Replays the search on spaces that were measured exhaustively. `results/tuner.md` tells how.
//! With `NIBBLESMITH_UPDATE=1`, the test draws that page's figure.

use plotters::prelude::*;

use super::hints::{Precedent, Setting, gather};
use super::*;
use crate::problem::selection::Activations;
use crate::scheme::builtin;

/// A line is a problem, and then each variant's time as a multiple of the default's, which is first.
const SPACES: &str = include_str!("../../tests/spaces.txt");
const TOLERANCE: f64 = 1.03;
/// The candidates come in so many orders, which the random strategy's outcome depends on.
const SEEDS: u64 = 8;

struct Space {
    set: &'static str,
    candidates: Vec<Variant>,
    measured: Precedent,
}

struct Replay<'a> {
    ratios: &'a BTreeMap<Variant, f64>,
    /// In the order of their first samples.
    timed: Vec<Variant>,
    spent: Duration,
}

impl Stopwatch for Replay<'_> {
    fn sample(&mut self, variant: Variant, length: Duration) -> Result<f64> {
        if !self.timed.contains(&variant) {
            self.timed.push(variant);
        }
        self.spent += length;
        Ok(self.ratios[&variant])
    }

    fn spent(&self) -> Duration {
        self.spent
    }

    fn record(&mut self, _: &[Measurement]) -> Result<()> {
        Ok(())
    }
}

fn parse(line: &'static str) -> Space {
    let words = Vec::from_iter(line.split(' '));
    let [design, scheme, shape, threads, set, ref times @ ..] = words[..] else { panic!("{line}") };
    let times = Vec::from_iter(times.iter().map(|word| {
        let (name, ratio) = word.split_once('=').unwrap();
        (format!("{set}_{name}").parse::<Variant>().unwrap(), ratio.parse::<f64>().unwrap())
    }));
    let setting = Setting {
        microarchitecture: design.into(),
        device: design.into(),
        fingerprint: scheme.into(),
        shape: shape.parse().unwrap(),
        threads: threads.parse().unwrap(),
    };
    let candidates = times.iter().map(|(variant, _)| *variant).collect();
    Space { set, candidates, measured: Precedent { setting, ratios: times.into_iter().collect() } }
}

/// For each search, its best time over the space's, after 0 to 100% of the challengers.
fn losses(spaces: &[Space], strategy: Strategy, has_database: bool) -> Vec<Vec<f64>> {
    let mut losses = Vec::new();
    for Space { set, candidates, measured: Precedent { setting, ratios } } in spaces {
        let mode = |setting: &Setting| setting.fingerprint.rsplit('/').next().map(String::from);
        let others = spaces.iter().filter(|Space { set: theirs, measured, .. }| {
            let is_alike = theirs == set && mode(&measured.setting) == mode(setting);
            has_database && is_alike && measured.setting != *setting
        });
        let hints = gather(setting, candidates[0], others.map(|other| &other.measured));
        let (scheme, mode) = setting.fingerprint.split_once('/').unwrap();
        let mode = Activations::from_str(mode, false).unwrap();
        let signature = mode.signature(&builtin::format(scheme).unwrap().numerics()).unwrap();
        let prior = prior::guess(&signature, setting.shape, candidates, prior::USUAL_L1_BYTES);
        let knowledge = Knowledge { hints, prior, ..Knowledge::default() };
        for seed in 0..if strategy == Strategy::Random { SEEDS } else { 1 } {
            let mut candidates = candidates.clone();
            fastrand::Rng::with_seed(seed).shuffle(&mut candidates[1..]);
            let mut replay = Replay { ratios, timed: Vec::new(), spent: Duration::ZERO };
            fastest(&mut replay, &candidates, strategy, &knowledge, Duration::from_secs(600))
                .unwrap();
            assert_eq!(replay.timed.len(), candidates.len());
            let best = |count: usize| {
                replay.timed[..=count].iter().map(|it| ratios[it]).fold(f64::MAX, f64::min)
            };
            let all = candidates.len() - 1;
            losses.push((0..=100).map(|percent| best(all * percent / 100) / best(all)).collect());
        }
    }
    losses
}

fn mean(losses: &[Vec<f64>], percent: usize) -> f64 {
    losses.iter().map(|loss| loss[percent]).sum::<f64>() / losses.len() as f64
}

fn draw(searches: &[(&str, Vec<Vec<f64>>)]) -> Result<()> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../results/search.svg");
    let area = SVGBackend::new(path, (720, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let excess = |losses, percent| 100.0 * (mean(losses, percent) - 1.0);
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(52)
        .build_cartesian_2d(0..50_i32, 0.0..1.1 * excess(&searches[0].1, 0))?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc("candidates timed besides the default (%)")
        .y_desc("mean time above the best (%)")
        .draw()?;
    let colours = [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(90, 90, 90)];
    for ((name, losses), colour) in searches.iter().zip(colours) {
        let points = (0..=50).map(|percent| (percent as i32, excess(losses, percent)));
        let style = colour.stroke_width(3);
        let series = chart.draw_series(LineSeries::new(points, style))?;
        series.label(*name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}

/// Replays each kind of search, and prints a row for it.
fn searches(spaces: &[Space]) -> [(&'static str, Vec<Vec<f64>>); 3] {
    let searches = [
        ("guided, with the other spaces known", losses(spaces, Strategy::Guided, true)),
        ("guided, with an empty database", losses(spaces, Strategy::Guided, false)),
        ("random", losses(spaces, Strategy::Random, false)),
    ];
    let rows = searches.iter().map(|(name, losses)| (*name, losses, 10));
    for (name, losses, percent) in
        [("none: the default", &searches[0].1, 0)].into_iter().chain(rows)
    {
        let mut at = Vec::from_iter(losses.iter().map(|loss| loss[percent]));
        at.sort_by(f64::total_cmp);
        let near = 100 * at.partition_point(|loss| *loss <= TOLERANCE) / at.len();
        let (mean, worst) = (mean(losses, percent), at[at.len() - 1]);
        println!("| {name} | {mean:.3} | {worst:.3} | {near}% |");
    }
    searches
}

#[test]
fn the_guided_search_nears_the_best_with_a_tenth_of_the_candidates() {
    if let Some(path) = std::env::var_os("NIBBLESMITH_SPACES") {
        let text = std::fs::read_to_string(path).unwrap().leak();
        println!("The spaces of NIBBLESMITH_SPACES:");
        searches(&Vec::from_iter(text.lines().map(parse)));
        println!("The recorded spaces:");
    }
    let spaces = Vec::from_iter(SPACES.lines().map(parse));
    let searches = searches(&spaces);
    if std::env::var_os("NIBBLESMITH_UPDATE").is_some() {
        draw(&searches).unwrap();
    }
    // Most defaults are near the best already, so the mean alone would prove little.
    let [(_, informed), (_, uninformed), (_, random)] = &searches;
    for guided in [informed, uninformed] {
        let misses = guided.iter().filter(|loss| loss[10] > TOLERANCE).count();
        assert!(misses <= spaces.len() / 20, "{misses} of {} spaces", spaces.len());
        assert!(mean(guided, 10) - 1.0 < (mean(random, 10) - 1.0) / 2.0);
    }
}
