//! Plots and a page, drawn from the database alone.

mod comparison;
mod figures;
mod mixes;
mod page;
mod searches;
mod timing;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nibblesmith_dsl::same_name;

use self::figures::{Figure, Subject};
use self::page::Page;
use crate::db::archive::Archive;
use crate::db::archive::records::{Device, retain_schemes};

/// Keeps a path within every system's limit.
const MAX_NAME: usize = 80;

/// Writes the whole report into `folder`, and returns the files, the page first.
pub fn write(
    database: &Path,
    device: Option<&str>,
    schemes: &[String],
    compare: Option<[&str; 2]>,
    folder: &Path,
) -> Result<Vec<PathBuf>> {
    let mut archive = Archive::snapshot(database)?;
    let (mut history, mut devices) = (archive.history()?, archive.devices()?);
    retain_schemes(&mut history.attempts, |attempt| &attempt.problem, schemes)?;
    if !schemes.is_empty() {
        let kept =
            HashSet::<_>::from_iter(history.attempts.iter().map(|it| &it.problem.fingerprint));
        history.failures.retain(|failure| kept.contains(&failure.fingerprint));
        let kept = HashSet::<_>::from_iter(history.attempts.iter().map(|it| &it.problem.scheme));
        history.peers.retain(|peer| kept.iter().any(|scheme| same_name(scheme, &peer.time.scheme)));
    }
    if let Some(words) = device {
        devices = Device::matching(&devices, words)?;
    }
    let comparison = match compare {
        Some(names) => Some(comparison::asked(&history, names)?),
        None => comparison::unasked(&history, &devices)?,
    };
    let page = Page::new(&history, &devices, comparison, mixes::figures(&archive.mixes()?)?)?;

    let mut files = Files::default();
    files.save(folder.join("index.html"), &page.html()?)?;
    files.save_figures(folder, page.mixes.iter().chain(&page.comparison))?;
    for section in &page.sections {
        let own =
            files.unused(folder, &format!("{} {}", section.device.backend, section.device.device));
        files.save_figures(&own, &section.figures)?;
        files.save_figures(
            &own.join("searches"),
            section.folds.iter().flat_map(|fold| &fold.searches).flat_map(|search| &search.figures),
        )?;
    }
    Ok(files.written)
}

/// Writes the plots that sum up one run into `folder`, and returns the files.
pub fn draw_run(database: &Path, run_id: &str, folder: &Path) -> Result<Vec<PathBuf>> {
    let history = Archive::snapshot(database)?.history()?;
    let attempts =
        timing::representatives(history.attempts.iter().filter(|attempt| attempt.run_id == run_id));
    let mut files = Files::default();
    if let Some(device) = attempts.first().map(|attempt| &attempt.device) {
        let subject = Subject { history: &history, device, timings: &timing::finished(&attempts) };
        files.save_figures(
            folder,
            [subject.throughput()?, subject.roofline()?, subject.gains()?].iter().flatten(),
        )?;
    }
    Ok(files.written)
}

#[derive(Default)]
struct Files {
    written: Vec<PathBuf>,
    taken: HashSet<PathBuf>,
}

impl Files {
    /// A path within `folder` that resembles `name`, whatever that holds.
    fn unused(&mut self, folder: &Path, name: &str) -> PathBuf {
        let words = name
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty());
        let mut stem = Vec::from_iter(words).join("-").to_ascii_lowercase();
        stem.truncate(MAX_NAME);
        let numbered = (2..).map(|number| format!("{stem}-{number}"));
        let mut paths = [stem.clone()].into_iter().chain(numbered).map(|stem| folder.join(stem));
        paths.find(|path| self.taken.insert(path.clone())).expect("the numbers do not run out")
    }

    fn save_figures<'a>(
        &mut self,
        folder: &Path,
        figures: impl IntoIterator<Item = &'a Figure>,
    ) -> Result<()> {
        figures.into_iter().try_for_each(|figure| {
            let path = self.unused(folder, &figure.name).with_extension("svg");
            self.save(path, &figure.svg)
        })
    }

    fn save(&mut self, path: PathBuf, text: &str) -> Result<()> {
        let created = path.parent().map_or(Ok(()), fs::create_dir_all);
        created
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
        self.written.push(path);
        Ok(())
    }
}
