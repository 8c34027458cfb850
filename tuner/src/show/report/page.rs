//! What the page says. `page.html.tera` lays it out.

use anyhow::{Context, Result};
use serde::Serialize;
use tera::Tera;

use super::figures::{Figure, Subject, count};
use super::searches::{Fold, MAX_DRAWN};
use super::timing::{finished, representatives};
use crate::base::console::printable;
use crate::base::lists::{self, distinct};
use crate::db::archive::history::History;
use crate::db::archive::records::Device;

/// A compiler's complaint can be very long.
const MAX_DETAIL: usize = 2000;
/// A longer table of results is folded by kernel.
const MAX_ROWS: usize = 40;

#[derive(Serialize)]
pub struct Page {
    summary: String,
    pub sections: Vec<Section>,
    pub comparison: Option<Figure>,
    pub mixes: Vec<Figure>,
    runs: Vec<[String; 6]>,
    release: &'static str,
}

#[derive(Serialize)]
pub struct Section {
    pub device: Device,
    pub figures: Vec<Figure>,
    pub folds: Vec<Fold>,
    is_folded: bool,
    /// How many searches are drawn, if not all.
    drawn: Option<usize>,
    has_busy: bool,
    /// The scheme, variant, kind and detail of each.
    failures: Vec<[String; 4]>,
}

impl Page {
    pub fn new(
        history: &History,
        devices: &[Device],
        comparison: Option<Figure>,
        mixes: Vec<Figure>,
    ) -> Result<Self> {
        let runs = Vec::from_iter(history.runs.iter().filter(|run| devices.contains(&run.device)));
        let days = distinct(
            [runs.last(), runs.first()]
                .into_iter()
                .flatten()
                .map(|run| String::from_iter(run.started_at.chars().take(10))),
        );
        let summary = match &days[..] {
            [] if !mixes.is_empty() => "The database has mixes of formats, and no times.".into(),
            [] => "The database has no runs.".into(),
            _ => format!(
                "{} on {}, {}.",
                count(runs.len(), "run"),
                count(devices.len(), "device"),
                days.join(" to ")
            ),
        };
        let runs = runs.iter().map(|run| {
            [
                run.short_id(),
                run.moment(),
                run.invocation(),
                run.device.to_string(),
                run.release.clone(),
                run.cases.to_string(),
            ]
        });
        let mut sections: Vec<Section> =
            devices.iter().map(|device| Section::new(history, device)).collect::<Result<_>>()?;
        sections.sort_by_key(|section| section.device.software);
        Ok(Self {
            summary,
            sections,
            comparison,
            mixes,
            runs: runs.collect(),
            release: env!("CARGO_PKG_VERSION"),
        })
    }

    pub fn html(&self) -> Result<String> {
        let mut tera = Tera::new();
        // The extension turns escaping on.
        tera.add_raw_templates([
            ("page.html", include_str!("page.html.tera")),
            ("page.css", include_str!("page.css")),
        ])?;
        let html = tera
            .render("page.html", &tera::Context::from_serialize(self)?)
            .context("cannot lay the page out")?;
        Ok(html
            .lines()
            .filter(|line| !line.trim().is_empty())
            .map(|line| printable(line) + "\n")
            .collect())
    }
}

impl Section {
    fn new(history: &History, device: &Device) -> Result<Self> {
        let failures =
            history.failures.iter().filter(|failure| failure.device == *device).map(|failure| {
                let detail = failure.detail.chars().take(MAX_DETAIL).collect();
                [failure.scheme.clone(), failure.variant.clone(), failure.kind.clone(), detail]
            });
        let mut section = Self {
            device: device.clone(),
            figures: Vec::new(),
            folds: Vec::new(),
            is_folded: false,
            drawn: None,
            has_busy: false,
            failures: lists::grouped(failures, Clone::clone)
                .into_iter()
                .map(|(row, _)| row)
                .collect(),
        };
        if device.software {
            return Ok(section);
        }
        let attempts =
            representatives(history.attempts.iter().filter(|attempt| attempt.device == *device));
        let subject = Subject { history, device, timings: &finished(&attempts) };
        section.figures.extend(
            [subject.throughput()?, subject.roofline()?, subject.gains()?].into_iter().flatten(),
        );
        section.figures.extend(subject.peers()?);
        section.folds = Fold::all(history, &attempts)?;
        section.is_folded = attempts.len() > MAX_ROWS;
        section.drawn = (attempts.len() > MAX_DRAWN).then_some(MAX_DRAWN);
        section.has_busy = attempts.iter().any(|attempt| attempt.is_busy());
        Ok(section)
    }
}
