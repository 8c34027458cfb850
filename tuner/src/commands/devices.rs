//! `nibblesmith devices`.

use anyhow::Result;
use nibblesmith::internal::{active_isa, device};
use nibblesmith_dsl::variant::Isa;
use serde::Serialize;

use crate::cli::{Backend, Devices};
use crate::{console, machine};

#[derive(Serialize)]
struct Line {
    backend: &'static str,
    device: Option<&'static str>,
    isa: Option<&'static str>,
    available: bool,
    reason: Option<String>,
}

pub fn run(arguments: &Devices) -> Result<()> {
    let (cpu, active) = (device(), active_isa()?);
    let sets = Isa::ALL.map(|isa| (Backend::Cpu, Some(isa), machine::obstacle(isa)));
    let others = [Backend::Wgsl, Backend::Cuda].map(|backend| (backend, None, backend.obstacle()));
    let lines = sets.into_iter().chain(others).map(|(backend, isa, reason)| Line {
        backend: backend.name(),
        device: isa.map(|_| cpu.name.as_str()),
        isa: isa.map(Isa::name),
        available: reason.is_none(),
        reason,
    });
    if arguments.json {
        return lines.into_iter().try_for_each(|line| console::print_json(&line));
    }
    let row = |line: Line| {
        let status = match line.reason {
            Some(reason) => format!("unavailable: {reason}"),
            None if line.isa == Some(active.name()) => "available, and used by default".into(),
            None => "available".into(),
        };
        vec![line.backend.into(), line.isa.unwrap_or_default().into(), status]
    };
    let threads = machine::threads(&[])?[0];
    console::print(format_args!("{} ({}), threads={threads}\n", cpu.name, cpu.microarchitecture))?;
    console::print_table(&["back end", "set", "status"], &Vec::from_iter(lines.map(row)))
}
