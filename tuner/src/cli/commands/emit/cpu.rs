//! `nibblesmith emit` for the CPU.

use std::path::PathBuf;

use anyhow::Result;
use nibblesmith_dsl::cpu::variant::{Isa, Tile};
use serde_json::json;

use crate::base::lists::distinct;
use crate::base::{console, machine};
use crate::cli::flags::Emit;
use crate::db::lock_file;
use crate::problem::kernel::Kernel;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::source::catalog::{Catalog, Modes};
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::target::case::Case;

pub fn run(arguments: &Emit) -> Result<()> {
    let Emit { selection, out, json, .. } = arguments;
    // Any set can be printed, whether or not it runs here.
    let isas = if selection.isas.is_empty() { machine::isas(&[])? } else { selection.isas.clone() };
    let project = Project::locate()?;
    let kernels = Catalog::load(&project, selection)?.selected(Modes::Fastest)?;
    let mut written: Vec<PathBuf> = Vec::new();
    for (kernel, sizes) in kernels.iter().zip(Size::asked(&kernels, selection)?) {
        if sizes.is_empty() && selection.has_sizes() {
            continue;
        }
        for isa in distinct(isas.iter().copied()) {
            let tiles = tiles(kernel, isa, &sizes)?;
            let source = nibblesmith_templates::source(&kernel.signature, isa, &tiles);
            let name = kernel
                .name()
                .to_lowercase()
                .replace(", ", "_")
                .replace([':', ','], "_")
                .replace('=', "");
            let stem = format!("{name}_{}_{isa}", kernel.activations().name());
            if *json {
                console::print_json(&json!({ "name": format!("{stem}.rs"), "source": source }))?;
                continue;
            }
            let Some(folder) = out else {
                console::print(source.trim_end())?;
                continue;
            };
            // Kernels in different modules may have one name.
            let mut paths = (1..).map(|count| match count {
                1 => folder.join(format!("{stem}.rs")),
                _ => folder.join(format!("{stem}_{count}.rs")),
            });
            let path = paths.find(|path| !written.contains(path)).expect("the names never end");
            console::write_file(&path, &source)?;
            written.push(path);
        }
    }
    Ok(())
}

/// The tiles that would run at `sizes`, or without any, the default tiles.
fn tiles(kernel: &Kernel, isa: Isa, sizes: &[Size]) -> Result<Vec<Tile>> {
    if sizes.is_empty() {
        return Ok(kernel.space(isa).default_tiles());
    }
    let threads = machine::threads(&[])?[0];
    let tile = |&size| {
        let case = Case::new(kernel, Backend::Cpu(isa), threads, size);
        let winner = lock_file::winner(&case)?.and_then(Variant::cpu);
        Ok(winner.unwrap_or_else(|| kernel.space(isa).default_for(case.shape().m)).tile)
    };
    Ok(distinct(sizes.iter().map(tile).collect::<Result<Vec<_>>>()?))
}
