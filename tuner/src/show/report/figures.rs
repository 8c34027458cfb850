//! The plots that sum up one device, each with a sentence on what it shows.

use std::collections::HashMap;

use anyhow::Result;
use nibblesmith_dsl::same_name;
use serde::Serialize;

use super::timing::{Timing, rank};
use crate::base::lists::{self, distinct};
use crate::db::archive::history::{History, Peer};
use crate::db::archive::records::Device;
use crate::problem::size::Size;
use crate::show::plots::curves::{self, Panel, Point, Roof};
use crate::show::plots::ratios::{self, Row};
use crate::show::plots::{BUSY_MARK, Heading, duration, grid, rounded, times};

/// A kernel only reads, which can be a little faster than the copy that a GPU's roof comes from.
const ROOF_TOLERANCE: f64 = 1.15;
/// With more sizes of matrix, the throughput is drawn as a table.
const MAX_PANELS: usize = 6;

#[derive(Serialize)]
pub struct Figure {
    /// Its file's name, without the extension.
    pub name: String,
    pub svg: String,
    pub caption: String,
    pub headline: Option<Headline>,
}

/// A figure for the top of the page.
#[derive(Serialize)]
pub struct Headline {
    pub label: String,
    pub value: String,
    pub detail: String,
}

/// One device's timings. A plot with nothing to show is `None`.
pub struct Subject<'a> {
    pub history: &'a History,
    pub device: &'a Device,
    pub timings: &'a [Timing<'a>],
}

impl Subject<'_> {
    pub fn throughput(&self) -> Result<Option<Figure>> {
        let fastest = self.timings.iter().max_by(|a, b| a.gflops().total_cmp(&b.gflops()));
        let Some(fastest) = fastest else { return Ok(None) };
        let caption = |timing: &Timing| match timing.problem.size {
            Size::Conv(_) => format!("Convolutions by output pixels, {}", timing.attempt.setting()),
            Size::Matmul(shape) => {
                format!("N = {}, K = {}, {}", shape.n, shape.k, timing.attempt.setting())
            }
        };
        let panels = self.panels(
            caption,
            |timing| timing.problem.size.shape().m as f64,
            |_| Roof::default(),
        );
        let heading = self.heading("Throughput against M");
        let svg = if self.is_crowded() || panels.len() > MAX_PANELS {
            self.throughput_table(heading)?
        } else {
            curves::throughput(&heading, &panels)?
        };
        Ok(Some(Figure {
            name: "throughput".into(),
            svg,
            caption:
                "M = 1 is one token being generated, and a large M is a prompt. A multiplication \
                      and an addition count as two operations, in integers too."
                    .into(),
            headline: Some(Headline {
                label: "Highest throughput".into(),
                value: format!("{} GFLOP/s", rounded(fastest.gflops())),
                detail: fastest.attempt.title(),
            }),
        }))
    }

    fn throughput_table(&self, mut heading: Heading) -> Result<String> {
        let label = self.labels(&mut heading);
        let sizes = lists::grouped(self.timings, |timing| label(timing));
        let means = HashMap::<_, _>::from_iter(sizes.into_iter().map(|(label, timings)| {
            (label, geometric_mean(timings.into_iter().map(Timing::gflops)))
        }));
        let cell = |timing: &Timing| grid::Cell {
            row: timing.attempt.series(),
            column: label(timing),
            rank: rank(timing.problem.size.shape()),
            text: rounded(timing.gflops()),
            // Kernels differ far more than variants, for which the colours are made.
            ratio: (timing.gflops() / means[&label(timing)]).powf(0.4),
            is_busy: timing.attempt.is_busy(),
            tooltip: timing.tooltip(),
        };
        let key = "throughput (GFLOP/s); blue is above the mean of its column, orange below";
        grid::svg(&heading, key, &Vec::from_iter(self.timings.iter().map(cell)))
    }

    pub fn roofline(&self) -> Result<Option<Figure>> {
        let intensity =
            |timing: &Timing| 2.0 * timing.problem.size.shape().multiply_adds() / timing.bytes();
        let panels =
            self.panels(|timing| timing.attempt.setting(), intensity, |timings| self.roof(timings));
        if panels.iter().all(|panel| panel.roof.bandwidth.is_none() && panel.roof.peaks.is_empty())
        {
            return Ok(None);
        }
        let mut caption = String::from(
            "The slope is what memory delivers and a level line is what the arithmetic units can do, \
             each the best that the tuner has measured on this device. The gap above a point is the \
             most that a better kernel could gain.",
        );
        if self.is_crowded() {
            caption += " There are too many kernels for a colour each, so the colour is the mode.";
        }
        if panels.iter().any(|panel| panel.roof.peaks.is_empty()) {
            caption += " Without a level line, the arithmetic limit was not measured.";
        }
        let cached = self.timings.iter().filter(|timing| timing.may_be_cached()).count();
        if cached > 0 {
            caption += &format!(
                " For {cached} of the {} points, under 64 MiB of weights rotated, so they may have \
                 come from a cache and can lie above the slope.",
                self.timings.len()
            );
        }
        let share = |timing: &Timing| {
            let (name, bandwidth) = self.roof(&[*timing]).bandwidth?;
            Some((timing.bytes() / timing.outcome.median_us / 1e3 / bandwidth, name))
        };
        let uncached = self.timings.iter().filter(|timing| !timing.may_be_cached());
        let is_too_low = uncached.filter_map(share).any(|(share, _)| share > ROOF_TOLERANCE);
        if is_too_low {
            caption += " A point from memory lies above the slope, so the slope is too low: the \
                        device may have been busy when it was measured.";
        }
        let single = self.timings.iter().filter(|timing| {
            timing.problem.size.shape().m == 1
                && !timing.may_be_cached()
                && !timing.attempt.is_busy()
        });
        let (shares, names): (Vec<f64>, Vec<String>) = single.filter_map(share).unzip();
        let headline = names.first().filter(|_| !is_too_low).map(|name| Headline {
            label: "Bandwidth at M = 1".into(),
            value: format!("{:.0}%", 100.0 * geometric_mean(shares.iter().copied())),
            detail: format!("of the measured {name}, over {}", count(shares.len(), "problem")),
        });
        let svg = curves::roofline(&self.heading("Roofline"), &panels)?;
        Ok(Some(Figure { name: "roofline".into(), svg, caption, headline }))
    }

    pub fn gains(&self) -> Result<Option<Figure>> {
        let mut heading = self.heading("Tuned against default");
        let label = self.labels(&mut heading);
        let row = |timing: &Timing| {
            let shape = timing.problem.size.shape();
            Some(Row {
                group: timing.attempt.series(),
                label: label(timing),
                rank: rank(shape),
                is_busy: timing.attempt.is_busy(),
                speeds: [shape.gflops(timing.outcome.default_us?), timing.gflops()],
                tooltip: timing.tooltip(),
            })
        };
        let rows = Vec::from_iter(self.timings.iter().filter_map(row));
        if rows.is_empty() {
            return Ok(None);
        }
        let beaten = rows.iter().filter(|row| row.ratio() > 1.0 + 1e-9).count();
        let mut caption = format!(
            "A variant beat the default in {beaten} of {}. The two were timed in alternation, \
             and at 1.00× the default stayed, since no gain cleared the noise.",
            count(rows.len(), "problem")
        );
        let quiet = Vec::from_iter(rows.iter().filter(|row| !row.is_busy).map(Row::ratio));
        if quiet.len() < rows.len() {
            caption += &format!(
                " For {} of them, marked {BUSY_MARK}, other programs kept the machine busy. Such a \
                 gain may not hold on a quiet one, so the overall gain leaves it out.",
                rows.len() - quiet.len()
            );
        }
        let headline = quiet.iter().copied().reduce(f64::max).map(|most| Headline {
            label: "Gain from tuning".into(),
            value: times(geometric_mean(quiet.iter().copied())),
            detail: format!("over {}, and {} at most", count(quiet.len(), "problem"), times(most)),
        });
        let svg = ratios::svg(&heading, ["default", "tuned"], &rows)?;
        Ok(Some(Figure { name: "default-vs-tuned".into(), svg, caption, headline }))
    }

    /// One for each peer.
    pub fn peers(&self) -> Result<Vec<Figure>> {
        let mut peers =
            Vec::from_iter(self.history.peers.iter().filter(|peer| peer.device == *self.device));
        let key = |Peer { time, .. }: &Peer| {
            let size = [time.shape.n, time.shape.k, time.shape.m];
            (
                time.peer.clone(),
                time.scheme.to_lowercase(),
                time.activations.clone(),
                time.isa.clone(),
                time.threads,
                size,
            )
        };
        peers.sort_by_cached_key(|peer| key(peer));
        peers.dedup_by_key(|peer| key(peer));
        let figures =
            peers.chunk_by(|a, b| a.time.peer == b.time.peer).map(|times| self.peer(times));
        figures.filter_map(Result::transpose).collect()
    }

    fn peer(&self, peers: &[&Peer]) -> Result<Option<Figure>> {
        let name = &peers[0].time.peer;
        let ours = lists::grouped(self.timings.iter().copied(), |timing| {
            timing.problem.size.shape().sizes()
        });
        let ours = HashMap::<_, _>::from_iter(ours);
        let (rows, is_paired): (Vec<Row>, Vec<bool>) = peers
            .iter()
            .filter_map(|peer| {
                let alike = ours.get(&peer.time.shape.sizes()).map_or(&[][..], Vec::as_slice);
                Some((self.against(peer, alike)?, peer.time.ours_us.is_some()))
            })
            .unzip();
        if rows.is_empty() {
            return Ok(None);
        }
        let mut caption = match is_paired.iter().filter(|is_paired| !**is_paired).count() {
            0 => "The two were timed in alternation.".into(),
            apart => format!(
                "In {apart} of {} the two were timed at different moments, so the ratio includes any \
                 change in the machine's speed.",
                count(rows.len(), "problem")
            ),
        };
        if rows.len() < peers.len() {
            caption +=
                &format!(" We have no time for {} more of the peer's.", peers.len() - rows.len());
        }
        let least = rows.iter().map(Row::ratio).fold(f64::INFINITY, f64::min);
        let has_busy = rows.iter().any(|row| row.is_busy);
        let heading = Heading { has_busy, ..self.heading(&format!("Against {name}")) };
        Ok(Some(Figure {
            name: format!("against-{name}"),
            svg: ratios::svg(&heading, ["peer", "ours"], &rows)?,
            caption,
            headline: Some(Headline {
                label: format!("Against {name}"),
                value: times(geometric_mean(rows.iter().map(Row::ratio))),
                detail: format!(
                    "over {}, and {} at least",
                    count(rows.len(), "problem"),
                    times(least)
                ),
            }),
        }))
    }

    /// Our side is the line's own, or else our fastest time that agrees with all that it states.
    fn against(&self, Peer { time, .. }: &Peer, ours: &[Timing]) -> Option<Row> {
        let agrees = |Timing { problem, .. }: &&Timing| {
            same_name(&problem.scheme, &time.scheme)
                && problem.size == Size::Matmul(time.shape)
                && time.threads.is_none_or(|threads| threads as usize == problem.threads)
                && time.isa.as_ref().is_none_or(|isa| same_name(isa, &problem.isa))
                && time
                    .activations
                    .as_ref()
                    .is_none_or(|mode| same_name(mode, &problem.activations))
        };
        let stored = ours.iter().filter(agrees).max_by(|a, b| a.gflops().total_cmp(&b.gflops()));
        let stored = stored.filter(|_| time.ours_us.is_none());
        let ours_us = time.ours_us.or(stored.map(|timing| timing.outcome.median_us))?;
        let threads = time
            .threads
            .filter(|_| self.device.backend == "cpu")
            .map(|threads| count(threads as usize, "thread"));
        let label = [Some(time.shape.to_string()), time.isa.clone(), threads];
        Some(Row {
            group: Vec::from_iter([&time.scheme].into_iter().chain(&time.activations).cloned())
                .join(" "),
            label: Vec::from_iter(label.into_iter().flatten()).join(", "),
            rank: rank(time.shape),
            is_busy: stored.is_some_and(|timing| timing.attempt.is_busy()),
            speeds: [time.median_us, ours_us].map(|us| time.shape.gflops(us)),
            tooltip: format!(
                "{}: {}; ours: {}",
                time.peer,
                duration(time.median_us),
                duration(ours_us)
            ),
        })
    }

    fn heading(&self, title: &str) -> Heading {
        let has_busy = self.timings.iter().any(|timing| timing.attempt.is_busy());
        Heading { title: title.into(), subtitle: self.device.to_string(), has_busy }
    }

    /// Whether there are too many kernels for a line each.
    fn is_crowded(&self) -> bool {
        lists::grouped(self.timings, |timing| timing.attempt.series()).len() > curves::MAX_SERIES
    }

    /// Names a timing within its kernel. A setting that all share goes into the heading instead.
    fn labels(&self, heading: &mut Heading) -> impl Fn(&Timing) -> String + use<> {
        let settings = distinct(self.timings.iter().map(|timing| timing.attempt.setting()));
        if let [only] = &settings[..] {
            heading.subtitle += &format!(", {only}");
        }
        move |timing| match settings.len() {
            1 => timing.problem.size.to_string(),
            _ => format!("{}, {}", timing.problem.size, timing.attempt.setting()),
        }
    }

    /// Timings with the same caption share a panel.
    fn panels(
        &self,
        caption: impl Fn(&Timing) -> String,
        x: impl Fn(&Timing) -> f64,
        roof: impl Fn(&[Timing]) -> Roof,
    ) -> Vec<Panel> {
        let is_crowded = self.is_crowded();
        let point = |timing: &Timing| Point {
            kernel: match is_crowded {
                true => format!("{} activations", timing.problem.activations),
                false => timing.attempt.series(),
            },
            line: (!is_crowded)
                .then_some((timing.problem.size.shape().n, timing.problem.size.shape().k)),
            is_busy: timing.attempt.is_busy(),
            x: x(timing),
            gflops: timing.gflops(),
            tooltip: timing.tooltip(),
        };
        let panel = |(caption, shown): (String, Vec<Timing>)| Panel {
            caption,
            points: shown.iter().map(point).collect(),
            roof: roof(&shown),
        };
        lists::grouped(self.timings.iter().copied(), caption).into_iter().map(panel).collect()
    }

    /// `timings` share a setting.
    fn roof(&self, timings: &[Timing]) -> Roof {
        let (mut roof, problem) = (Roof::default(), timings[0].problem);
        for ceiling in &self.history.ceilings {
            if (&ceiling.device, &ceiling.isa, ceiling.threads)
                != (self.device, &problem.isa, problem.threads)
            {
                continue;
            }
            // Every integer mode is held to the peak of `i8`.
            let is_used = |mode: &str| {
                timings
                    .iter()
                    .any(|timing| (timing.problem.activations == "f32") == (mode == "f32"))
            };
            match ceiling.resource.as_str() {
                way @ ("read" | "copy") => {
                    roof.bandwidth = Some((format!("{way} bandwidth"), ceiling.giga_per_s))
                }
                mode if self.device.backend == "cpu" && !is_used(mode) => {}
                mode => roof.peaks.push((mode.into(), ceiling.giga_per_s)),
            }
        }
        roof
    }
}

pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
