//! Gets ready to time what a build would run: each case's winner, or else its default.

use anyhow::Result;

use super::candidates::{self, CandidatePool};
use crate::db::lock_file;
use crate::db::store::Store;
use crate::problem::variant::Variant;
use crate::source::project::Project;
use crate::target::backend::Toolchain;
use crate::target::case::Case;

/// The lock file's entry for each case. As in a prebuilt program, one that cannot be compiled gives
/// way to the default.
pub fn winners(cases: &[Case]) -> Result<Vec<Option<Variant>>> {
    let winner = |case: &Case| {
        let is_carried =
            |it: &Variant| CandidatePool::new(case.kernel, case.backend, [*it]).is_carried();
        Ok(lock_file::winner(case)?.filter(|it| case.backend.can_compile() || is_carried(it)))
    };
    cases.iter().map(winner).collect()
}

pub fn chosen(case: &Case, winner: Option<Variant>) -> Variant {
    winner.unwrap_or_else(|| case.default_variant())
}

/// Compiles and checks one variant for each of at least one case.
pub fn prepare<'a>(
    wanted: impl Iterator<Item = (&'a Case<'a>, Variant)>,
    threads: &[usize],
    project: &Project,
    store: &mut Store,
) -> Result<(Vec<CandidatePool<'a>>, Toolchain)> {
    let wanted = Vec::from_iter(wanted.map(|(case, variant)| (case, vec![variant])));
    let (mut pools, backend) = (CandidatePool::covering(&wanted), wanted[0].0.backend);
    let is_carried = pools.iter().all(CandidatePool::is_carried);
    let toolchain = if is_carried { Toolchain::default() } else { backend.toolchain(project)? };
    candidates::fill_and_check(&wanted, &mut pools, threads, &toolchain, store)?;
    Ok((pools, toolchain))
}
