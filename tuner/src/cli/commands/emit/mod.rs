//! `nibblesmith emit`, with a module for each back end. It needs no device.

mod cpu;
mod gpu;

use anyhow::Result;

use crate::cli::flags::Emit;

pub fn run(arguments: &Emit) -> Result<()> {
    match arguments.selection.backend.gpu() {
        None => cpu::run(arguments),
        Some(backend) => gpu::run(arguments, backend),
    }
}
