//! The `nibblesmith` command. `docs/tuning.md` is its manual.

mod archive;
mod budget;
mod builtin;
mod candidate;
mod case;
mod catalog;
mod ceilings;
mod cli;
mod commands;
mod compiler;
mod console;
mod convolution;
mod discover;
mod draft;
mod examples;
mod explain;
mod filter;
mod gpu;
mod group;
mod hardware;
mod kernel;
mod lock_file;
mod machine;
mod memory;
mod model;
mod note;
mod plots;
mod pool;
mod project;
mod recall;
mod relock;
mod report;
mod scheme;
mod search;
mod session;
mod shape;
mod shard;
mod siblings;
mod size;
mod statistics;
mod store;
mod suggest;
mod supply;
mod variant;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use crate::cli::{Backend, Cli, Command, WrongUsage};

fn main() -> ExitCode {
    let matches = examples::attach(Cli::command()).get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let result = command.check_flags().and_then(|()| match command {
        Command::Tune(arguments) if arguments.check => commands::check::run(&arguments),
        Command::Why(arguments) => commands::why::run(&arguments),
        Command::Tune(arguments) => commands::tune::run(&arguments),
        Command::Bench(arguments) => commands::bench::run(&arguments),
        Command::Verify(arguments) if arguments.selection.backend != Backend::Cpu => {
            commands::verify_gpu::run(&arguments)
        }
        Command::Verify(arguments) => commands::verify::run(&arguments),
        Command::Emit(arguments) if arguments.selection.backend != Backend::Cpu => {
            commands::emit_gpu::run(&arguments)
        }
        Command::Emit(arguments) => commands::emit::run(&arguments),
        Command::Explain(arguments) => commands::explain::run(&arguments),
        Command::Devices(arguments) => commands::devices::run(&arguments),
        Command::Report(arguments) => commands::report::run(&arguments),
        Command::Completions(arguments) => commands::completions::run(&arguments),
        Command::Db(arguments) => commands::db::run(&arguments),
        Command::Worker => worker::serve(),
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    console::note(format_args!("error: {error:#}"));
    ExitCode::from(if error.is::<WrongUsage>() { 2 } else { 1 })
}
