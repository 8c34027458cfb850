//! Two devices, or two runs, on the problems that both have timed.

use std::cell::Cell;
use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use super::figures::{Figure, count, geometric_mean};
use super::timing::{Timing, finished, rank, representatives};
use crate::base::console::printable;
use crate::base::lists::{self, distinct};
use crate::base::usage::WrongUsage;
use crate::db::archive::history::{Attempt, History};
use crate::db::archive::records::{Device, Run};
use crate::show::plots::ratios::{self, Row};
use crate::show::plots::{Heading, times};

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
    let mut attempts =
        HashMap::<_, _>::from_iter(lists::grouped(&history.attempts, |it| &it.run_id));
    // Shards time different variants, so one is no yardstick for another.
    let runs = devices.iter().map(|device| {
        let runs = history.runs.iter().filter(|run| run.device == **device && run.shard.is_none());
        Vec::from_iter(runs.filter_map(|run| Some(Side::of_run(run, attempts.remove(&run.id)?))))
    });
    for sides in [whole].into_iter().chain(runs) {
        // The newest side with each subject, and the newest two that share one.
        let (mut newest, mut pairs) = (HashMap::new(), Vec::new());
        for (older, side) in sides.iter().enumerate() {
            let newer = side.timings.iter().map(|it| *newest.entry(subject(it)).or_insert(older));
            pairs.extend(newer.min().filter(|newer| *newer < older).map(|newer| (newer, older)));
        }
        if let Some((newer, older)) = pairs.into_iter().min() {
            return figure(&sides[older], &sides[newer]);
        }
    }
    Ok(None)
}

impl<'a> Side<'a> {
    fn named(history: &'a History, name: &str) -> Result<Self> {
        let runs =
            history.runs.iter().filter(|run| name.len() >= MIN_PREFIX && run.id.starts_with(name));
        let (device, side) = match Vec::from_iter(runs)[..] {
            [run] => {
                let attempts = history.attempts.iter().filter(|it| it.run_id == run.id);
                (run.device.clone(), Self::of_run(run, attempts.collect()))
            }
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

    /// For each [`subject`].
    fn fastest(&self) -> impl Iterator<Item = ((String, String), &Timing<'a>)> {
        lists::grouped(&self.timings, |it| subject(it)).into_iter().filter_map(
            |(subject, alike)| {
                Some((subject, alike.into_iter().max_by(|a, b| a.gflops().total_cmp(&b.gflops()))?))
            },
        )
    }

    fn of_device(history: &'a History, device: &Device) -> Self {
        let attempts = history.attempts.iter().filter(|attempt| attempt.device == *device);
        Self { name: device.to_string(), timings: finished(&representatives(attempts)) }
    }

    fn of_run(run: &Run, attempts: Vec<&'a Attempt>) -> Self {
        let name = format!(
            "{} {} of {} on {}",
            run.command,
            run.short_id(),
            run.moment(),
            run.device.device
        );
        Self { name: printable(&name), timings: finished(&representatives(attempts.into_iter())) }
    }
}

/// The format, however it is spelt, and the size.
fn subject(Timing { problem, .. }: &Timing) -> (String, String) {
    (problem.scheme.to_lowercase().replace(['_', '-'], ""), problem.size.to_string())
}

fn figure(a: &Side, b: &Side) -> Result<Option<Figure>> {
    let whole = |it: &Timing| (subject(it), it.attempt.series(), it.attempt.setting());
    let theirs = HashMap::<_, _>::from_iter(b.timings.iter().rev().map(|it| (whole(it), it)));
    let unfair = Cell::new(0);
    let row = |group, label, pair: [&Timing; 2]| {
        unfair.set(unfair.get() + usize::from(pair[0].may_be_cached() != pair[1].may_be_cached()));
        let tooltip = format!("A: {}. B: {}", pair[0].tooltip(), pair[1].tooltip());
        let (rank, is_busy) =
            (rank(pair[0].problem.size.shape()), pair.iter().any(|it| it.attempt.is_busy()));
        Row { group, label, rank, is_busy, speeds: pair.map(Timing::gflops), tooltip }
    };
    let alike = a.timings.iter().filter_map(|x| {
        let y = theirs.get(&whole(x))?;
        Some(row(
            x.attempt.series(),
            format!("{}, {}", x.problem.size, x.attempt.setting()),
            [x, y],
        ))
    });
    let (mut rows, mut method) = (Vec::from_iter(alike), "with the same kernel and setting");
    if rows.is_empty() {
        method = "each side in its fastest mode and setting";
        let theirs = HashMap::<_, _>::from_iter(b.fastest());
        rows.extend(a.fastest().filter_map(|(subject, x)| {
            let y = theirs.get(&subject)?;
            Some(row(x.problem.scheme.clone(), x.problem.size.to_string(), [x, y]))
        }));
    }
    if rows.is_empty() {
        return Ok(None);
    }
    let heading = Heading {
        title: "B against A".into(),
        subtitle: format!("A: {}. B: {}", a.name, b.name),
        has_busy: rows.iter().any(|row| row.is_busy),
    };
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
