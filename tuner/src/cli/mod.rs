//! The command line: its flags, and one module for each command.

pub mod commands;
mod examples;
pub mod flags;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use self::flags::{Cli, Command};
use crate::base::console;
use crate::base::usage::WrongUsage;
use crate::target::worker;

/// Does what the process's arguments ask, and returns its exit status.
pub fn run() -> ExitCode {
    let matches = examples::attach(Cli::command()).get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let result = command.check_flags().and_then(|()| match command {
        Command::Tune(arguments) if arguments.check => commands::check::run(&arguments),
        Command::Why(arguments) => commands::why::run(&arguments),
        Command::Tune(arguments) => commands::tune::run(&arguments),
        Command::Quantize(arguments) => commands::quantize::run(&arguments),
        Command::Bench(arguments) => commands::bench::run(&arguments),
        Command::Verify(arguments) if arguments.selection.backend.gpu().is_some() => {
            commands::verify_gpu::run(&arguments)
        }
        Command::Verify(arguments) => commands::verify::run(&arguments),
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
