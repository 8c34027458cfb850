//! Two devices, or two runs, on the problems that both have timed.

use std::cell::Cell;

use anyhow::{Result, bail, ensure};
use nibblesmith_dsl::same_name;

use super::figures::{Figure, count, geometric_mean};
use super::timing::{Timing, finished, representatives};
use crate::archive::history::History;
use crate::archive::records::{Device, Run, printable};
use crate::cli::{WrongUsage, distinct};
use crate::plots::ratios::{self, Row};
use crate::plots::{Heading, times};

/// Fewer characters of a run's id could be meant as a device's name.
const MIN_PREFIX: usize = 4;

struct Side<'a> {
    name: String,
    timings: Vec<Timing<'a>>,
}

/// Each of `names` is the start of a run's id, or words from a device's name.
pub fn asked(history: &History, names: [&str; 2]) -> Result<Figure> {
    let [a, b] = [Side::named(history, names[0])?, Side::named(history, names[1])?];
    let complaint = format!("{} and {} have timed no problem in common", a.name, b.name);
    figure(&a, &b)?.ok_or(WrongUsage(complaint).into())
}

/// The newest two of `devices` that share a problem. Failing that, two runs of one device.
pub fn unasked(history: &History, devices: &[Device]) -> Result<Option<Figure>> {
    let devices = Vec::from_iter(devices.iter().filter(|device| !device.software));
    let whole = Vec::from_iter(devices.iter().map(|device| Side::of_device(history, device)));
    // Shards time different variants, so one is no yardstick for another.
    let runs = devices.iter().map(|device| {
        let runs = history.runs.iter().filter(|run| run.device == **device && run.shard.is_none());
        Vec::from_iter(runs.map(|run| Side::of_run(history, run)))
    });
    for mut sides in [whole].into_iter().chain(runs) {
        sides.retain(|side| !side.timings.is_empty());
        for (index, newer) in sides.iter().enumerate() {
            for older in &sides[index + 1..] {
                if let Some(figure) = figure(older, newer)? {
                    return Ok(Some(figure));
                }
            }
        }
    }
    Ok(None)
}

impl<'a> Side<'a> {
    fn named(history: &'a History, name: &str) -> Result<Self> {
        let runs =
            history.runs.iter().filter(|run| name.len() >= MIN_PREFIX && run.id.starts_with(name));
        let (device, side) = match Vec::from_iter(runs)[..] {
            [run] => (run.device.clone(), Self::of_run(history, run)),
            [] => {
                let known = distinct(history.runs.iter().map(|run| run.device.clone()));
                let device = Device::named(&known, name)?;
                (device.clone(), Self::of_device(history, &device))
            }
            ref several => {
                bail!(WrongUsage(format!("the ids of {} runs start with `{name}`", several.len())))
            }
        };
        ensure!(
            !device.software,
            WrongUsage(format!("{device} is no GPU, so its times are not compared"))
        );
        Ok(side)
    }

    fn of_device(history: &'a History, device: &Device) -> Self {
        let attempts = history.attempts.iter().filter(|attempt| attempt.device == *device);
        Self { name: device.to_string(), timings: finished(&representatives(attempts)) }
    }

    fn of_run(history: &'a History, run: &Run) -> Self {
        let attempts = history.attempts.iter().filter(|attempt| attempt.run_id == run.id);
        let name = format!(
            "{} {} of {} on {}",
            run.command,
            run.short_id(),
            run.moment(),
            run.device.device
        );
        Self { name: printable(&name), timings: finished(&representatives(attempts)) }
    }
}

fn figure(a: &Side, b: &Side) -> Result<Option<Figure>> {
    let is_same_size = |x: &Timing, y: &Timing| {
        same_name(&x.problem.scheme, &y.problem.scheme) && x.problem.size() == y.problem.size()
    };
    let is_same = |x: &Timing, y: &Timing| {
        is_same_size(x, y)
            && (x.attempt.series(), x.attempt.setting())
                == (y.attempt.series(), y.attempt.setting())
    };
    let unfair = Cell::new(0);
    let row = |group, label, pair: [&Timing; 2]| {
        unfair.set(unfair.get() + usize::from(pair[0].may_be_cached() != pair[1].may_be_cached()));
        let tooltip = format!("A: {}. B: {}", pair[0].tooltip(), pair[1].tooltip());
        Row { group, label, speeds: pair.map(Timing::gflops), tooltip }
    };
    let alike = a.timings.iter().filter_map(|x| {
        let y = b.timings.iter().find(|y| is_same(x, y))?;
        Some(row(
            x.attempt.series(),
            format!("{}, {}", x.problem.size(), x.attempt.setting()),
            [x, y],
        ))
    });
    let (mut rows, mut method) = (Vec::from_iter(alike), "with the same kernel and setting");
    if rows.is_empty() {
        method = "each side in its fastest mode and setting";
        let fastest = |side: &Side<'_>, like: &Timing| {
            let alike = (0..side.timings.len()).filter(|at| is_same_size(&side.timings[*at], like));
            alike.max_by(|x, y| side.timings[*x].gflops().total_cmp(&side.timings[*y].gflops()))
        };
        let pairs =
            distinct(a.timings.iter().filter_map(|like| fastest(a, like).zip(fastest(b, like))));
        rows.extend(pairs.into_iter().map(|(x, y)| {
            let (x, y) = (&a.timings[x], &b.timings[y]);
            row(x.problem.scheme.clone(), x.problem.size().to_string(), [x, y])
        }));
    }
    if rows.is_empty() {
        return Ok(None);
    }
    let heading =
        Heading { title: "B against A".into(), subtitle: format!("A: {}. B: {}", a.name, b.name) };
    let mut caption = format!(
        "{}. B has {} the speed of A over {}, {method}. They were timed at different moments, so \
         small differences may be noise.",
        heading.subtitle,
        times(geometric_mean(rows.iter().map(Row::ratio))),
        count(rows.len(), "problem")
    );
    if unfair.get() > 0 {
        caption += &format!(
            " In {} of them, only one side's weights were few enough to stay in a cache.",
            unfair.get()
        );
    }
    let svg = ratios::svg(&heading, ["A", "B"], &rows)?;
    Ok(Some(Figure { name: "comparison".into(), svg, caption, headline: None }))
}
