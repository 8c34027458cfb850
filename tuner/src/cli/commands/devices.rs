//! `nibblesmith devices`.

use anyhow::Result;
use nibblesmith::gpu::Backend;
use nibblesmith::internal::{active_isa, device};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::gpu::BACKENDS;
use serde::Serialize;

use crate::base::{console, machine};
use crate::cli::flags::Devices;
use crate::target::gpu::{Gpu, Listing};

#[derive(Default, Serialize)]
struct Line {
    backend: &'static str,
    device: Option<String>,
    isa: Option<&'static str>,
    available: bool,
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    software: Option<bool>,
    /// What the table says of one that is available.
    #[serde(skip)]
    remarks: Vec<String>,
}

pub fn run(arguments: &Devices) -> Result<()> {
    let (cpu, active) = (device(), active_isa()?);
    let set = |isa: Isa| Line {
        backend: "cpu",
        device: Some(cpu.name.clone()),
        isa: Some(isa.name()),
        available: machine::obstacle(isa).is_none(),
        reason: machine::obstacle(isa),
        remarks: Vec::from_iter((isa == active).then(|| "and used by default".into())),
        ..Line::default()
    };
    let mut lines = Isa::native().map(set).chain(BACKENDS.into_iter().flat_map(gpus));
    if arguments.json {
        return lines.try_for_each(|line| console::print_json(&line));
    }
    let row = |line: Line| {
        let gpu = || Some(format!("{}: {}", line.index?, line.device.as_deref().unwrap_or("?")));
        let name = line.isa.map(Into::into).or_else(gpu).unwrap_or_default();
        let status = match line.reason {
            Some(reason) => format!("unavailable: {reason}"),
            None => [vec!["available".into()], line.remarks].concat().join(", "),
        };
        vec![line.backend.into(), name, status]
    };
    let threads = machine::threads(&[])?[0];
    console::print(format_args!("{} ({}), threads={threads}\n", cpu.name, cpu.microarchitecture))?;
    console::print_table(&["back end", "set or device", "status"], &Vec::from_iter(lines.map(row)))
}

/// A line for each device, or one that says why there is none.
fn gpus(backend: Backend) -> Vec<Line> {
    let blank = || Line { backend: backend.name(), ..Line::default() };
    let unavailable = |error: anyhow::Error| Line { reason: Some(format!("{error:#}")), ..blank() };
    let line = |(index, Listing { name, gpu })| {
        let line = gpu.map_or_else(unavailable, |gpu| {
            let software = gpu.software.then(|| "software and not a GPU".into());
            let untimed = gpu.lacks_clock.map(|reason| format!("but not for timing: {reason}"));
            let remarks = [Some(gpu.compiler), software, untimed].into_iter().flatten().collect();
            Line { available: true, software: Some(gpu.software), remarks, ..blank() }
        });
        Line { device: name, index: Some(index), ..line }
    };
    match Gpu::list(backend) {
        Ok(listings) => listings.into_iter().enumerate().map(line).collect(),
        Err(error) => vec![unavailable(error)],
    }
}
