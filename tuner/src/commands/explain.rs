//! `nibblesmith explain`.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::Args;

use crate::cli::{WrongUsage, distinct};
use crate::explain::Explanation;
use crate::model::Checkpoint;
use crate::project::Project;
use crate::scheme::{self, Scheme};
use crate::suggest::did_you_mean;
use crate::{builtin, console};

#[derive(Args)]
pub struct Explain {
    /// Schemes, and a model on whose weights to measure their error [default: list the built-in
    /// schemes]
    #[arg(value_name = "SCHEME|MODEL")]
    subjects: Vec<String>,
    /// A format such as q4_k, a scheme of this crate, or a .rs file; repeatable
    #[arg(long = "scheme", value_name = "NAME|FILE")]
    schemes: Vec<String>,
    /// Print one JSON object for each scheme
    #[arg(long)]
    json: bool,
}

pub fn run(Explain { subjects, schemes, json }: &Explain) -> Result<()> {
    let (models, names): (Vec<_>, Vec<_>) = subjects.iter().partition(|it| is_model(it));
    ensure!(models.len() < 2, WrongUsage(format!("give one model, not {}", models.len())));
    let mut names = distinct(names.into_iter().chain(schemes).map(String::as_str));
    let is_list = names.is_empty() && models.is_empty();
    let project = if names.is_empty() { None } else { Some(Project::locate()?) };
    if names.is_empty() {
        names = if is_list { scheme::built_in_names() } else { builtin::COMMON.into() };
    }
    let workspace = project.as_ref().filter(|it| it.workspace.is_some()).map(|it| &*it.root);
    let found = names.iter().map(|name| named(name, workspace)).collect::<Result<Vec<_>>>()?;
    let model = models.first().map(|path| Checkpoint::read(path.as_ref())).transpose()?;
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

fn is_model(subject: &str) -> bool {
    let is_folder = || Path::new(subject).exists() && Scheme::built_in(subject).is_none();
    !scheme::is_file(subject) && (subject.contains(['.', '/', '\\']) || is_folder())
}

fn named(name: &str, workspace: Option<&Path>) -> Result<Vec<Scheme>> {
    if scheme::is_file(name) {
        return Scheme::in_file(name.as_ref());
    }
    let own = workspace.map_or(Vec::new(), |folder| Scheme::in_folder(folder, name));
    if !own.is_empty() {
        return own.into_iter().collect();
    }
    let known = scheme::built_in_names();
    let Some(scheme) = Scheme::built_in(name) else {
        let (list, hint) = (known.join(", "), did_you_mean(name, &known));
        bail!(WrongUsage(format!(
            "no scheme is named `{name}`; give a .rs file or one of {list}{hint}"
        )));
    };
    Ok(vec![scheme])
}
