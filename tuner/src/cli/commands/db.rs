//! `nibblesmith db`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::json;

use crate::base::console::{self, printable};
use crate::base::machine;
use crate::base::usage::WrongUsage;
use crate::db::archive::records::{Device, Winner, retain_schemes};
use crate::db::archive::{self, Archive, merge, peers, prune};
use crate::db::relock;
use crate::problem::selection::CargoFlags;
use crate::show::plots::rounded;
use crate::source::project::Project;

#[derive(Args)]
pub struct Db {
    #[command(subcommand)]
    action: Action,
    /// The database of measurements [default: .nibblesmith/measurements.db]
    #[arg(long, value_name = "FILE", global = true)]
    db: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Show the current winner of each problem
    List(Filter),
    /// Show the runs, the newest first
    Runs,
    /// Print a table or view as CSV, or with --json as JSON
    Export {
        /// Such as timings, best, runs or failures
        #[arg(default_value = "timings")]
        table: String,
    },
    /// Add the rows of other databases, which stay as they are
    Merge {
        /// The databases to read
        #[arg(required = true, value_name = "SOURCE")]
        sources: Vec<PathBuf>,
    },
    /// Write the current winners to the lock file
    Lock {
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        cargo: CargoFlags,
    },
    /// Add other libraries' times, for the report to compare with
    Import {
        /// Files of JSON lines, or - for standard input
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Words from the name of the device that they ran on [default: this CPU]
        #[arg(long, value_name = "WORDS")]
        device: Option<String>,
    },
    /// Drop the measurements of an older generator, and those that were all taken again
    Prune {
        /// Also drop what is older than this, such as 90d, but for the current winners
        #[arg(long, value_name = "TIME", value_parser = age)]
        older_than: Option<Duration>,
        /// Count what would go, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
struct Filter {
    /// Only devices whose name, back end or microarchitecture has these words
    #[arg(long, value_name = "WORDS")]
    device: Option<String>,
    /// Only this scheme or kernel; repeatable
    #[arg(long = "scheme", value_name = "NAME")]
    schemes: Vec<String>,
}

pub fn run(arguments: &Db) -> Result<()> {
    let (path, json) = (&archive::locate(arguments.db.as_deref())?, arguments.json);
    let may_create = matches!(arguments.action, Action::Merge { .. } | Action::Import { .. });
    if may_create && arguments.db.is_none() {
        Project::locate()?.state_folder()?;
    }
    match &arguments.action {
        Action::List(filter) => list(&filter.winners(path)?, json),
        Action::Runs => runs(path, json),
        Action::Export { table } => {
            let table = Archive::snapshot(path)?.table(table)?;
            if json {
                table.objects().try_for_each(|object| console::print_json(&object))
            } else {
                table.csv().try_for_each(console::print)
            }
        }
        Action::Merge { sources } => {
            print(&merge::merge(sources, path)?, json, ["table", "rows added"], |row| {
                [row.table.clone(), row.added.to_string()]
            })
        }
        Action::Lock { filter, cargo } => print(
            &relock::write(&filter.winners(path)?, cargo)?,
            json,
            ["file", "winners"],
            |row| [row.file.clone(), row.winners.to_string()],
        ),
        Action::Import { files, device } => import(path, files, device.as_deref(), json),
        Action::Prune { older_than, dry_run } => {
            let dropped = prune::prune(path, *older_than, *dry_run)?;
            if *dry_run {
                console::note("note: this was a dry run, so nothing was dropped");
            }
            print(&dropped, json, ["reason", "cases", "measurements"], |row| {
                [row.reason.into(), row.cases.to_string(), row.measurements.to_string()]
            })
        }
    }
}

impl Filter {
    fn winners(&self, path: &Path) -> Result<Vec<Winner>> {
        let mut archive = Archive::snapshot(path)?;
        let mut winners = archive.winners()?;
        retain_schemes(&mut winners, |winner| &winner.problem, &self.schemes)?;
        if let Some(words) = &self.device {
            let devices = Device::matching(&archive.devices()?, words)?;
            winners.retain(|winner| devices.contains(&winner.device));
        }
        Ok(winners)
    }
}

fn list(winners: &[Winner], json: bool) -> Result<()> {
    if json {
        return winners.iter().try_for_each(console::print_json);
    }
    if winners.is_empty() {
        console::note("note: there are no winners; `nibblesmith tune` finds some");
    }
    let header = [
        "kernel",
        "mode",
        "size",
        "threads",
        "variant",
        "median us",
        "GFLOP/s",
        "speed-up",
        "tuned on",
    ];
    for (index, winners) in winners.chunk_by(|a, b| a.device == b.device).enumerate() {
        console::print(format_args!(
            "{}{}",
            if index == 0 { "" } else { "\n" },
            winners[0].device
        ))?;
        print(winners, false, header, |winner| {
            let Winner { problem, median_us, .. } = winner;
            let busy = winner.busy_percent.filter(|percent| machine::is_busy(Some(*percent)));
            let busy = busy.map(|percent| format!(", busy ({percent:.0}%)"));
            let speedup = winner.default_us.map(|default| format!("{:.2}", default / median_us));
            [
                problem.name(),
                problem.activations.clone(),
                problem.size.to_string(),
                problem.threads.to_string(),
                winner.variant.clone(),
                format!("{median_us:.1}"),
                rounded(problem.size.shape().gflops(*median_us)),
                speedup.unwrap_or_else(|| "-".into()),
                String::from_iter(winner.started_at.chars().take(10)) + &busy.unwrap_or_default(),
            ]
        })?;
    }
    Ok(())
}

fn runs(path: &Path, json: bool) -> Result<()> {
    let runs = Archive::snapshot(path)?.runs()?;
    print(&runs, json, ["run", "started (UTC)", "command", "cases", "device"], |run| {
        [
            run.short_id(),
            run.moment(),
            run.invocation(),
            run.cases.to_string(),
            run.device.to_string(),
        ]
    })
}

fn import(path: &Path, files: &[PathBuf], device: Option<&str>, json: bool) -> Result<()> {
    let mut times = Vec::new();
    for file in files {
        let text = if file == Path::new("-") {
            io::read_to_string(io::stdin())
        } else {
            fs::read_to_string(file)
        };
        let parsed = text.map_err(Into::into).and_then(|text| peers::parse(&text));
        times.extend(parsed.with_context(|| format!("cannot import {}", file.display()))?);
    }
    let device = match device {
        Some(words) => Device::named(&Archive::snapshot(path)?.devices()?, words)?,
        None => Device::this_cpu(),
    };
    let mut backends = times.iter().filter_map(peers::PeerTime::gpu_backend);
    if let Some(backend) = backends.find(|backend| *backend != device.backend) {
        bail!(WrongUsage(format!(
            "these times are of {backend}, and not of {device}; name their GPU with --device"
        )));
    }
    let (read, added) = (times.len(), Archive::edit(path)?.import(&device, &times)?);
    if json {
        return console::print_json(
            &json!({ "device": device.device, "read": read, "added": added }),
        );
    }
    console::print(format_args!("added {added} of {read} times for {device}"))
}

fn print<T: Serialize, const N: usize>(
    records: &[T],
    json: bool,
    header: [&str; N],
    cells: impl Fn(&T) -> [String; N],
) -> Result<()> {
    if json {
        return records.iter().try_for_each(console::print_json);
    }
    let row = |record| cells(record).map(|cell| printable(&cell)).into();
    console::print_table(&header, &Vec::from_iter(records.iter().map(row)))
}

fn age(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text).map_err(|_| "write a number and a unit, such as 12h or 90d")
}
