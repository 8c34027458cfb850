//! Results on standard output, notes and progress on standard error.

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// A reader such as `head` may leave early. The command then goes on unheard, so that it still
/// writes its files, and its exit status still tells the truth.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn print_json(object: &impl Serialize) -> Result<()> {
    print(serde_json::to_string(object)?)
}

pub fn note(line: impl Display) {
    // With standard error closed, there is nowhere left to complain.
    let _ = writeln!(io::stderr(), "{line}");
}

/// For a result that goes to a file, whose folder this creates.
pub fn write_file(path: &Path, text: &str) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, text))
        .with_context(|| format!("cannot write {}", path.display()))?;
    note(format_args!("wrote {}", path.display()));
    Ok(())
}

/// Prints aligned columns. Those that hold only numbers are aligned to the right.
pub fn print_table(header: &[&str], rows: &[Vec<String>]) -> Result<()> {
    let is_number = |cell: &str| cell == "-" || cell.parse::<f64>().is_ok();
    let columns: Vec<(usize, bool)> = (0..header.len())
        .map(|column| {
            let mut cells = rows.iter().map(|row| row[column].as_str());
            let widths = cells.clone().map(|cell| cell.chars().count());
            (widths.fold(header[column].len(), usize::max), cells.all(is_number))
        })
        .collect();
    let header: Vec<String> = header.iter().map(ToString::to_string).collect();
    for row in [&header].into_iter().chain(rows) {
        let cells = row.iter().zip(&columns).map(|(cell, &(width, numeric))| {
            if numeric { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        print(cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

/// A bar that is drawn only on a terminal, and vanishes when dropped.
pub fn progress(activity: &'static str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:>9} [{bar:30}] {percent:>3}% {wide_msg}")
        .expect("the template is valid")
        .progress_chars("=> ");
    let bar = ProgressBar::new(length).with_style(style).with_prefix(activity);
    bar.with_finish(ProgressFinish::AndClear)
}

/// Like [`progress`], for work of unknown length.
pub fn status(activity: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:>9} {wide_msg}");
    progress(activity, 0).with_style(style.expect("the template is valid"))
}

/// `text` without the characters that would steer a terminal or break XML.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}
