//! `nibblesmith report`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgAction, Args};
use serde_json::json;

use crate::base::console;
use crate::db::archive;
use crate::show::report;
use crate::source::project::Project;

#[derive(Args)]
pub struct Report {
    /// The database of measurements [default: .nibblesmith/measurements.db]
    #[arg(long, value_name = "FILE")]
    db: Option<PathBuf>,
    /// The folder for index.html and the plots [default: .nibblesmith/report]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Only devices whose name, back end or microarchitecture has these words
    #[arg(long, value_name = "WORDS")]
    device: Option<String>,
    /// Only this scheme or kernel; repeatable
    #[arg(long = "scheme", value_name = "NAME")]
    schemes: Vec<String>,
    /// Compare two devices, or two runs by the ids of `db runs` [default: the newest two]
    #[arg(long, num_args = 2, value_names = ["A", "B"], action = ArgAction::Set)]
    compare: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Report) -> Result<()> {
    let database = archive::locate(arguments.db.as_deref())?;
    let folder = match &arguments.out {
        Some(folder) => folder.clone(),
        None => Project::locate()?.state_folder()?.join("report"),
    };
    let compare = arguments.compare.first_chunk().map(|names| names.each_ref().map(String::as_str));
    let files = report::write(
        &database,
        arguments.device.as_deref(),
        &arguments.schemes,
        compare,
        &folder,
    )?;
    if arguments.json {
        return files
            .iter()
            .try_for_each(|file| console::print_json(&json!({ "file": file.to_string_lossy() })));
    }
    console::note(format_args!("wrote {} plots, and the page:", files.len() - 1));
    console::print(files[0].display())
}
