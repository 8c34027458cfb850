//! `nibblesmith completions`.

use std::sync::LazyLock;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;
use nibblesmith_dsl::cpu::variant::Isa;
use serde_json::json;

use crate::base::console;
use crate::cli::flags::Cli;
use crate::scheme;

static NAMES: LazyLock<Vec<String>> = LazyLock::new(scheme::built_in_names);

#[derive(Args)]
pub struct Completions {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
    /// Print one JSON object, with the script as text
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Completions) -> Result<()> {
    let whole = Cli::command();
    let visible = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = Command::new("nibblesmith")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(visible.map(with_names));
    // Into memory, since the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "nibblesmith", &mut script);
    let script = String::from_utf8(script)?;
    if arguments.json {
        let shell = arguments.shell.to_string();
        return console::print_json(&json!({ "shell": shell, "script": script }));
    }
    console::print(script.trim_end())
}

/// Offers the names that are built in. The real flags take others too, so clap has no list.
fn with_names(command: Command) -> Command {
    command.mut_subcommands(with_names).mut_args(|argument| match argument.get_long() {
        Some("scheme") => {
            argument.value_parser(PossibleValuesParser::new(NAMES.iter().map(String::as_str)))
        }
        Some("isa") => argument.value_parser(Isa::ALL.map(Isa::name)),
        _ => argument,
    })
}
