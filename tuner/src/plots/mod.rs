//! SVG plots, drawn from what the database holds.

mod gains;
mod throughput;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plotters::prelude::*;

use crate::store::Winner;

/// Okabe and Ito's colours, which colour-blind readers can tell apart, without the pale yellow.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const GRID: RGBColor = RGBColor(225, 225, 225);

const TITLE: (&str, u32) = ("sans-serif", 22);
const TEXT: (&str, u32) = ("sans-serif", 16);

/// Writes every plot of some winners of one device into `folder`, and returns the files.
pub fn draw(device: &str, winners: &[Winner], folder: &Path) -> Result<Vec<PathBuf>> {
    let plots = [
        ("throughput.svg", throughput::svg(device, winners)?),
        ("default-vs-tuned.svg", gains::svg(device, winners)?),
    ];
    let write = |(name, svg)| {
        let path = folder.join(name);
        fs::write(&path, svg).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    };
    plots.into_iter().map(write).collect()
}

/// What times must share to be drawn together.
fn setting(winner: &Winner) -> String {
    match winner.threads {
        None => winner.isa.clone(),
        Some(1) => format!("{}, 1 thread", winner.isa),
        Some(threads) => format!("{}, {threads} threads", winner.isa),
    }
}

/// Room for the longest of `lines`. It is an estimate, since the viewer picks the font.
fn text_width(lines: &[impl AsRef<str>]) -> u32 {
    let longest = lines.iter().map(|line| line.as_ref().chars().count()).max().unwrap_or(0);
    8 * (longest as u32 + 2)
}
