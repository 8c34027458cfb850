//! The comparison as a table, a plot and JSON.

use std::fmt::Write;
use std::path::Path;

use nibblesmith::internal::device;
use plotters::prelude::*;
use serde_json::json;

use super::{BATCHES, FORMATS, Result, Row, SIZE, Table, WEIGHT_MIB, median};

const PEER: &str = "ggml 0.26";

/// One for each batch size, from Okabe and Ito's palette for colour-blind readers.
const COLOURS: [RGBColor; 4] =
    [RGBColor(86, 180, 233), RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(213, 94, 0)];

pub fn write(tables: &[Table], rounds: usize, folder: &Path) -> Result<()> {
    let mut page = format!(
        "# Against ggml\n\n\
         Written by `cargo bench --bench ggml` on {} ({}).\n\n\
         ![Speed as a multiple of ggml's](ggml.svg)\n\n\
         N = K = {SIZE} with `i8` activations, whose quantization is timed on both sides. Ours is tuned and rebuilt; {PEER}\n\
         is built for the same instruction set and uses the fastest of its weight layouts. Up to M = 16,\n\
         {WEIGHT_MIB} MiB of weights rotate, so they come from memory. The two programs alternate for {rounds} rounds.\n\
         Times are the median round, *ratio* is the median of the rounds' ratios, and *best* compares each\n\
         side's fastest round. GB/s counts the file's bytes. Read bandwidth is the fastest of twelve plain read\n\
         loops, as the median of five measurements, one after each format's M = 1.\n",
        device().name,
        device().microarchitecture
    );
    for table in tables {
        describe(table, &mut page)?;
    }
    print!("{page}");
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join("ggml.md"), page)?;
    plot(tables, &folder.join("ggml.svg"))
}

/// For `nibblesmith db import`. Our time comes from the rounds' ratio, as in the table.
pub fn json_lines(tables: &[Table]) -> String {
    let line = |table: &Table, row: &Row| {
        let theirs = median(&row.theirs);
        let object = json!({
            "peer": PEER, "format": row.format, "activations": "i8", "isa": table.isa.name(),
            "m": row.m, "n": SIZE, "k": SIZE, "threads": table.threads,
            "median_us": theirs, "ours_us": theirs / row.ratio(),
        });
        format!("{object}\n")
    };
    tables.iter().flat_map(|table| table.rows.iter().map(move |row| line(table, row))).collect()
}

fn title(table: &Table) -> String {
    format!("{}, {} thread{}", table.isa, table.threads, if table.threads == 1 { "" } else { "s" })
}

fn describe(table: &Table, page: &mut String) -> std::fmt::Result {
    let bandwidth = median(&table.bandwidths);
    let means = BATCHES.map(|m| {
        let logs = table.rows.iter().filter(|row| row.m == m).map(|row| row.ratio().ln());
        format!("{:.2}x at M = {m}", (logs.sum::<f64>() / FORMATS.len() as f64).exp())
    });
    writeln!(
        page,
        "\n## {}\n\nGeometric mean: {}.\nRead bandwidth: {bandwidth:.1} GB/s.\n",
        title(table),
        means.join(", ")
    )?;
    writeln!(
        page,
        "| format | M | ggml, µs | ours, µs | ratio | best | our speed | variant |\n|---|--:|--:|--:|--:|--:|---|---|"
    )?;
    for row @ Row { format, m, variant, .. } in &table.rows {
        let (ours, theirs) = (median(&row.ours), median(&row.theirs));
        let fastest = |times: &[f64]| times.iter().copied().fold(f64::INFINITY, f64::min);
        let (ratio, best) = (row.ratio(), fastest(&row.theirs) / fastest(&row.ours));
        let read = row.file_bytes as f64 / ours / 1e3;
        let speed = match m {
            ..=4 => format!("{read:.1} GB/s, {:.0}% of read", 100.0 * read / bandwidth),
            _ => format!("{:.0} GFLOP/s", (2 * m * SIZE * SIZE) as f64 / ours / 1e3),
        };
        writeln!(
            page,
            "| {format} | {m} | {theirs:.0} | {ours:.0} | {ratio:.2} | {best:.2} | {speed} | `{variant}` |"
        )?;
    }
    Ok(())
}

fn plot(tables: &[Table], path: &Path) -> Result<()> {
    let area = SVGBackend::new(path, (860, 270 * tables.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let top = 1.3 * tables.iter().flat_map(|table| &table.rows).map(Row::ratio).fold(1.0, f64::max);
    let (left, right) = (-0.5, FORMATS.len() as f64 + 0.1);
    for (table, area) in tables.iter().zip(area.split_evenly((tables.len(), 1))) {
        let mut chart = ChartBuilder::on(&area)
            .caption(
                format!("{} ({}), {}", device().name, device().microarchitecture, title(table)),
                ("sans-serif", 19),
            )
            .margin(10)
            .x_label_area_size(26)
            .y_label_area_size(50)
            .build_cartesian_2d(left..right, 0.0..top)?;
        let format_at = |x: &f64| {
            FORMATS.get(*x as usize).map_or(String::new(), |format| format.0.to_uppercase())
        };
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .x_labels(FORMATS.len() + 2)
            .x_label_formatter(&format_at)
            .y_labels(6)
            .y_desc("speed, times ggml's")
            .label_style(("sans-serif", 15))
            .draw()?;
        for (index, (m, colour)) in BATCHES.into_iter().zip(COLOURS).enumerate() {
            let rows = table.rows.iter().filter(|row| row.m == m).enumerate();
            let bars: Vec<_> = rows
                .map(|(format, row)| (format as f64 - 0.4 + 0.2 * index as f64, row.ratio()))
                .collect();
            chart
                .draw_series(bars.iter().map(|&(x, ratio)| {
                    Rectangle::new([(x, 0.0), (x + 0.19, ratio)], colour.filled())
                }))?
                .label(format!("M = {m}"))
                .legend(move |(x, y)| {
                    Rectangle::new([(x, y - 5), (x + 12, y + 5)], colour.filled())
                });
            chart.draw_series(bars.iter().map(|&(x, ratio)| {
                EmptyElement::at((x, ratio))
                    + Text::new(format!("{ratio:.1}"), (4, -13), ("sans-serif", 14))
            }))?;
        }
        chart.draw_series(LineSeries::new([(left, 1.0), (right, 1.0)], BLACK))?;
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .label_font(("sans-serif", 15))
            .draw()?;
    }
    Ok(area.present()?)
}
