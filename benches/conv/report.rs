//! The comparison as a page and a plot.

use std::fmt::Write;
use std::path::Path;

use nibblesmith::internal::{active_isa, device};
use nibblesmith_dsl::cpu::variant::Isa;
use plotters::prelude::*;

use super::{Result, Row, Table, median};

/// For one thread and for all, from Okabe and Ito's palette for colour-blind readers.
const COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(230, 159, 0)];

const SATURATES: &str =
    "Without VNNI, oneDNN saturates sums of products at 16 bits, where ours are exact.";

impl Row {
    fn ratio(&self) -> f64 {
        let ratios = self.theirs.iter().zip(&self.ours).map(|(theirs, ours)| theirs / ours);
        median(&ratios.collect::<Vec<_>>())
    }
}

fn threads(count: usize) -> String {
    format!("{count} thread{}", if count == 1 { "" } else { "s" })
}

pub fn page(tables: &[Table], peer: &str, rounds: usize) -> Result<String> {
    let isa = active_isa()?;
    let mut page = format!(
        "# Convolutions against oneDNN\n\n\
         Written by `cargo bench --bench conv` on {} ({}), with {isa}.\n\n\
         ![Speed as a multiple of oneDNN's](conv.svg)\n\n\
         Each distinct layer runs on one image: `u8` in and out with the channels last, `i8` weights with a\n\
         scale for each output channel, bias and ReLU. Ours is untuned. {peer} is called from C++, with its\n\
         primitive, reordered weights, scratchpad and output made beforehand. The two alternate for {rounds} rounds.\n\
         Times are the median round, and *ratio* is the median of the rounds' ratios.\n",
        device().name,
        device().microarchitecture
    );
    if saturates(isa) {
        writeln!(page, "\n{SATURATES}\nIts inner loop so takes three instructions for our four.")?;
    }
    writeln!(page, "\n| layers | threads | geometric mean | lowest |\n|---|--:|--:|--:|")?;
    for tables in tables.chunk_by(|a, b| a.threads == b.threads) {
        let each = tables.iter().map(|table| (table.network, std::slice::from_ref(table)));
        for (name, tables) in each.chain([("all", tables)]) {
            let ratios: Vec<f64> =
                tables.iter().flat_map(|table| &table.rows).map(Row::ratio).collect();
            let mean =
                (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
            let lowest = ratios.into_iter().fold(f64::INFINITY, f64::min);
            writeln!(page, "| {name} | {} | {mean:.2}x | {lowest:.2}x |", tables[0].threads)?;
        }
    }
    for table in tables {
        writeln!(page, "\n## {}, {}\n", table.network, threads(table.threads))?;
        writeln!(page, "| layer | oneDNN, µs | ours, µs | ratio | our GOP/s | method |")?;
        writeln!(page, "|---|--:|--:|--:|--:|---|")?;
        for row @ Row { layer, method, .. } in &table.rows {
            let (ours, theirs, ratio) = (median(&row.ours), median(&row.theirs), row.ratio());
            let speed = (2 * layer.output_len() * layer.depth()) as f64 / ours / 1e3;
            writeln!(
                page,
                "| {layer} | {theirs:.0} | {ours:.0} | {ratio:.2} | {speed:.0} | `{method}` |"
            )?;
        }
    }
    Ok(page)
}

fn saturates(isa: Isa) -> bool {
    matches!(isa, Isa::Avx2 | Isa::Avx512)
}

pub fn plot(tables: &[Table], path: &Path) -> Result<()> {
    let root = SVGBackend::new(path, (1060, 760)).into_drawing_area();
    root.fill(&WHITE)?;
    let title = format!("{} ({}), {}", device().name, device().microarchitecture, active_isa()?);
    let mut area = root.titled(&title, ("sans-serif", 19))?;
    if saturates(active_isa()?) {
        area = area.titled(SATURATES, ("sans-serif", 15))?;
    }
    let networks = tables.iter().filter(|table| table.threads == 1);
    for (first, area) in networks.zip(area.split_evenly((1, 2))) {
        let series = tables.iter().filter(|table| table.network == first.network);
        let right =
            series.clone().flat_map(|table| &table.rows).map(Row::ratio).fold(1.0, f64::max);
        // The first layer is at the top.
        let (top, bottom) = (0.5, 0.5 - first.rows.len() as f64);
        let mut chart = ChartBuilder::on(&area)
            .caption(first.network, ("sans-serif", 17))
            .margin(10)
            .x_label_area_size(40)
            .y_label_area_size(210)
            .build_cartesian_2d(0.0..1.1 * right, bottom..top)?;
        let layer_at = |y: &f64| {
            let row = first.rows.get(-y.round() as usize).filter(|_| y.fract() == 0.0);
            row.map_or(String::new(), |row| row.layer.to_string())
        };
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .x_labels(5)
            .y_labels(first.rows.len() + 2)
            .y_label_formatter(&layer_at)
            .x_desc("speed, times oneDNN's")
            .label_style(("sans-serif", 15))
            .draw()?;
        for (index, (table, colour)) in series.zip(COLOURS).enumerate() {
            let bars = table.rows.iter().enumerate().map(|(layer, row)| {
                let y = 0.4 - 0.4 * index as f64 - layer as f64;
                Rectangle::new([(0.0, y), (row.ratio(), y - 0.38)], colour.filled())
            });
            chart.draw_series(bars)?.label(threads(table.threads)).legend(move |(x, y)| {
                Rectangle::new([(x, y - 5), (x + 12, y + 5)], colour.filled())
            });
        }
        chart.draw_series(LineSeries::new([(1.0, bottom), (1.0, top)], BLACK))?;
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .label_font(("sans-serif", 15))
            .draw()?;
    }
    Ok(root.present()?)
}
