//! `nibblesmith explain`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nibblesmith_dsl::same_name;

use crate::base::console;
use crate::base::lists::distinct;
use crate::base::usage::{WrongUsage, did_you_mean};
use crate::carried;
use crate::scheme::{self, Choice, Scheme};
use crate::show::explain::Explanation;
use crate::source::checkpoint::Checkpoint;
use crate::source::project::Project;

#[derive(Args)]
pub struct Explain {
    /// Schemes, and a model on whose weights to measure their error [default: list the built-in
    /// schemes]
    #[arg(value_name = "SCHEME|MODEL")]
    subjects: Vec<String>,
    /// A format such as q4_k or gptq:width=4,group=64, a scheme of this crate, or a .rs file; repeatable
    #[arg(long = "scheme", value_name = "NAME|FILE")]
    schemes: Vec<String>,
    /// Print one JSON object for each scheme
    #[arg(long)]
    json: bool,
}

pub fn run(Explain { subjects, schemes, json }: &Explain) -> Result<()> {
    let (mut models, mut names): (Vec<_>, Vec<_>) = subjects.iter().partition(|it| is_model(it));
    if models.is_empty()
        && let Some(at) = names.iter().rposition(|name| Checkpoint::is_in(name.as_ref()))
    {
        let name = names.remove(at);
        console::note(format_args!(
            "note: {name} is taken for the model in that folder; --scheme {name} names the scheme"
        ));
        models.push(name);
    }
    ensure!(models.len() < 2, WrongUsage(format!("give one model, not {}", models.len())));
    let mut names = distinct(names.into_iter().chain(schemes).cloned());
    let is_list = names.is_empty() && models.is_empty();
    let project = if names.is_empty() { None } else { Some(Project::locate()?) };
    if names.is_empty() {
        names = if is_list {
            scheme::built_in_names()
        } else {
            carried::COMMON.map(String::from).into()
        };
    }
    let workspace = project.as_ref().and_then(Project::sources);
    let found = names.iter().map(|name| named(name, workspace)).collect::<Result<Vec<_>>>()?;
    let model = models.first().map(|path| Checkpoint::read(path.as_ref())).transpose()?;
    if model.is_some() {
        // Left to its first use, the pool would panic where the system refuses a thread its stack.
        rayon::ThreadPoolBuilder::new().build_global().context("cannot start threads")?;
    }
    let explanations = found.iter().flatten().map(|it| Explanation::new(it, model.as_ref()));
    if is_list && !json {
        return Explanation::print_table(&explanations.collect::<Result<Vec<_>>>()?);
    }
    for (index, explanation) in explanations.enumerate() {
        match explanation? {
            explanation if *json => console::print_json(&explanation)?,
            explanation if index == 0 => explanation.print()?,
            explanation => console::print("").and_then(|()| explanation.print())?,
        }
    }
    Ok(())
}

/// Whether it can only be a model. A folder with a scheme's name can be either.
fn is_model(subject: &str) -> bool {
    let is_known = || {
        let name = Choice::parse(subject).map_or(subject, |choice| choice.name);
        scheme::built_in_names().iter().any(|known| same_name(known, name))
            // A member of the workspace is often named after its scheme.
            || Path::new(subject).join("Cargo.toml").exists()
    };
    let is_path = subject.contains(['.', '/', '\\']) || Path::new(subject).exists() && !is_known();
    is_path && !subject.ends_with(".rs") && (!subject.contains('=') || Path::new(subject).exists())
}

pub(super) fn named(text: &str, workspace: Option<&Path>) -> Result<Vec<Scheme>> {
    let choice = Choice::parse(text)?;
    if choice.is_file() {
        return choice.in_file();
    }
    let own = workspace.map_or(Vec::new(), |folder| choice.in_folder(folder));
    if !own.is_empty() {
        return own.into_iter().collect();
    }
    let Some(scheme) = choice.built_in()? else {
        let (name, known) = (choice.name, scheme::built_in_names());
        let (list, hint) = (known.join(", "), did_you_mean(name, &known));
        bail!(WrongUsage(format!(
            "no scheme is named `{name}`; give a .rs file or one of {list}{hint}"
        )));
    };
    Ok(vec![scheme])
}
