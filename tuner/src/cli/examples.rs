//! The examples that end each command's help.

use clap::Command;

/// What follows `nibblesmith`. A command shows those that start with its name.
const EXAMPLES: &[&str] = &[
    "tune",
    "tune model.gguf --budget 2m",
    "tune models/llama --scheme q4_k",
    "tune --scheme q4_k --shape 1x4096x4096 --shape 512x4096x4096 --threads 8",
    "tune --scheme gptq:width=4,group=64 --activations i16",
    "tune --conv 1x64x56x56,128x64x3x3,stride=2,padding=1",
    "tune --backend cuda --element bf16",
    "tune --strategy exhaustive --fresh",
    "tune --shard 2/8 --db shard-2.db",
    "tune -p engine --features gptq",
    "tune --check",
    "quantize model.gguf --scheme q4_0 --out small.gguf",
    "quantize model.gguf --scheme my4.rs --calibration stats.gguf --out mine.gguf",
    "quantize model.gguf --calibration stats.gguf --bits 4.5 --out mix.gguf",
    "quantize model.gguf --calibration stats.gguf --bits 4.5 --time-per-token 20ms --out fast.gguf",
    "quantize models/llama --scheme q4_k --out models/llama-q4_k",
    "why --scheme q4_k --shape 1x4096x4096",
    "why model.gguf",
    "bench --scheme q4_k --shape 1x4096x4096 --threads 1 --json",
    "bench --backend wgsl",
    "verify --backend cuda",
    "verify --scheme my_format.rs",
    "emit --scheme my_format.rs --isa avx2",
    "emit --scheme q4_0 --backend wgsl --out shaders",
    "explain q4_k",
    "explain my_format.rs model.safetensors",
    "devices",
    "devices --json",
    "report",
    "report --scheme q4_k",
    "report --db fleet.db --out site --compare epyc h100",
    "db list",
    "db list --scheme q4_k --device h100 --json",
    "db runs",
    "db export",
    "db export best --json",
    "db merge laptop.db server.db",
    "db merge --db fleet.db shard-1.db shard-2.db",
    "db lock",
    "db lock --db fleet.db --device epyc",
    "db import ggml.jsonl",
    "db import --device h100 pytorch.jsonl",
    "db prune --dry-run",
    "db prune --older-than 90d",
    "completions bash",
    "completions zsh",
];

pub fn attach(command: Command) -> Command {
    attach_under(command, &[])
}

/// A command that has others under it shows the first example of each.
fn attach_under(command: Command, path: &[&str]) -> Command {
    let mut shown =
        Vec::from_iter(EXAMPLES.iter().map(|example| Vec::from_iter(example.split(' '))));
    shown.retain(|words| words.starts_with(path));
    if command.has_subcommands() {
        shown.dedup_by_key(|words| words.get(path.len()).copied());
    }
    let lines =
        String::from_iter(shown.iter().map(|words| format!("\n  nibblesmith {}", words.join(" "))));
    let command =
        if shown.is_empty() { command } else { command.after_help(format!("Examples:{lines}")) };
    command.mut_subcommands(|under| {
        let name = under.get_name().to_owned();
        attach_under(under, &[path, &[&name]].concat())
    })
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::cli::flags::Cli;

    #[test]
    fn every_example_is_accepted() {
        for example in EXAMPLES {
            let parsed = Cli::try_parse_from(["nibblesmith"].into_iter().chain(example.split(' ')));
            parsed
                .unwrap_or_else(|error| panic!("{example}: {error}"))
                .command
                .check_flags()
                .unwrap();
        }
    }

    #[test]
    fn every_command_has_an_example_of_its_own() {
        let mut commands = vec![attach(Cli::command())];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let name = command.get_name();
            assert!(help.contains(&format!(" {name}")), "`{name}` has no example");
            commands
                .extend(command.get_subcommands().filter(|under| !under.is_hide_set()).cloned());
        }
    }
}
