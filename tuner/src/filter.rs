//! `--scheme`, for the commands that read the database.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use nibblesmith_dsl::same_name;

use crate::archive::records::{Problem, printable};
use crate::cli::WrongUsage;
use crate::suggest::did_you_mean;

/// Keeps the records of the schemes and kernels that are `asked` for, or all if none are.
pub fn retain_schemes<T>(
    records: &mut Vec<T>,
    problem: impl Fn(&T) -> &Problem,
    asked: &[String],
) -> Result<()> {
    if asked.is_empty() {
        return Ok(());
    }
    let names = |record: &T| {
        let Problem { kernel, scheme, .. } = problem(record);
        let structs = kernel.iter().flat_map(|names| names.split(", "));
        Vec::from_iter(structs.chain([&**scheme]).chain(scheme.split(':').next()).map(printable))
    };
    let known = BTreeSet::from_iter(records.iter().flat_map(names));
    for name in asked {
        let complaint = format!("`{name}` has no result{}", did_you_mean(name, &known));
        ensure!(known.iter().any(|other| same_name(other, name)), WrongUsage(complaint));
    }
    let is_asked = |name: &String| asked.iter().any(|asked| same_name(asked, name));
    records.retain(|record| names(record).iter().any(is_asked));
    Ok(())
}
