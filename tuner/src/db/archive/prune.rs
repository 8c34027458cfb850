//! Drops stale cases. `docs/reports.md` defines them.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nibblesmith_dsl::GENERATOR_VERSION;
use serde::Serialize;

use super::{Archive, trouble};

/// What went for one reason.
#[derive(Serialize)]
pub struct Dropped {
    pub reason: &'static str,
    pub cases: u64,
    pub measurements: u64,
}

/// A tuner may still be writing to a run that began since.
const YESTERDAY: &str = "strftime('%Y-%m-%dT%H:%M:%fZ', 'now', '-1 day')";

/// Cases that will get no more rows.
const CLOSED: &str = "
    SELECT case_id FROM winners UNION SELECT case_id FROM measurements WHERE phase = 'alone'";

/// The tuner may reuse any variant's newest measurement, so a case stays while it holds one.
const SUPERSEDED: &str = "
    WITH dated AS (
        SELECT case_id, dense_rank() OVER (
            PARTITION BY problem, command, variant, cases.kernel, cases.copies, tensor
            ORDER BY started_at DESC, cases.run_id
        ) AS age
        FROM measurements JOIN attempts USING (case_id) JOIN cases ON cases.id = case_id
    ), needed AS (
        SELECT case_id FROM dated WHERE age = 1
        UNION SELECT case_id FROM failures WHERE case_id IS NOT NULL
    )
    SELECT case_id FROM attempts WHERE case_id NOT IN needed";

/// Make the table `spared`: each current winner's case, and the case that last timed it, since a run
/// that only recalls a winner has no times. A view has no index, so the times are copied first.
const SPARING: [&str; 3] = [
    "CREATE TEMP TABLE timed AS
     SELECT DISTINCT problem, kernel, copies, command, variant, started_at, case_id
     FROM attempts JOIN measurements USING (case_id)",
    "CREATE INDEX timed_by_problem ON timed (problem, kernel, copies, command, variant, started_at)",
    "CREATE TEMP TABLE spared AS
     SELECT case_id FROM best
     UNION SELECT coalesce((
         SELECT old.case_id FROM timed AS old
         WHERE old.problem = new.problem AND old.kernel IS new.kernel AND old.copies = new.copies
             AND old.command = new.command AND old.variant = best.variant
             AND old.started_at <= new.started_at
         ORDER BY old.started_at DESC LIMIT 1
     ), case_id)
     FROM best JOIN attempts AS new USING (case_id)",
];

/// A dry run does the same to a copy.
pub fn prune(path: &Path, older_than: Option<Duration>, dry_run: bool) -> Result<Vec<Dropped>> {
    let snapshot = Archive::snapshot(path)?;
    let mut archive = if dry_run { snapshot } else { Archive::edit(path)? };
    let dropped = archive.transaction(|archive| archive.drop_stale(older_than));
    let dropped = dropped.with_context(|| trouble(path))?;
    if dropped.iter().any(|dropped| dropped.cases > 0) {
        archive.execute("VACUUM", &[]).context("the rows are gone, but the file cannot shrink")?;
    }
    Ok(dropped)
}

impl Archive {
    fn drop_stale(&mut self, older_than: Option<Duration>) -> Result<Vec<Dropped>> {
        SPARING.iter().try_for_each(|sql| self.execute(sql, &[]).map(drop))?;
        let outdated =
            format!("SELECT fingerprint FROM kernels WHERE generator < {GENERATOR_VERSION}");
        let spare = format!(
            "case_id NOT IN spared
             AND (case_id IN ({CLOSED}) OR started_at < {YESTERDAY})"
        );
        let mut rules = vec![
            ("outdated", format!("SELECT id FROM cases WHERE fingerprint IN ({outdated})")),
            ("superseded", format!("{SUPERSEDED} AND {spare}")),
        ];
        rules.extend(older_than.map(|age| {
            let is_old = format!(
                "unixepoch('subsec') - unixepoch(started_at, 'subsec') > {}",
                age.as_secs()
            );
            ("old", format!("SELECT case_id FROM attempts WHERE {is_old} AND {spare}"))
        }));
        let mut dropped = Vec::new();
        for (reason, cases) in rules {
            let measurements =
                format!("SELECT count(*) FROM measurements WHERE case_id IN ({cases})");
            let measurements = self.count(&measurements, &[])?;
            let cases = self.execute(&format!("DELETE FROM cases WHERE id IN ({cases})"), &[])?;
            dropped.push(Dropped { reason, cases, measurements });
        }
        self.execute(&format!("DELETE FROM failures WHERE fingerprint IN ({outdated})"), &[])?;
        self.execute(&format!("DELETE FROM kernels WHERE fingerprint IN ({outdated})"), &[])?;
        let emptied = format!(
            "DELETE FROM runs WHERE started_at < {YESTERDAY} AND id NOT IN (
                 SELECT run_id FROM cases UNION SELECT run_id FROM failures
                 UNION SELECT run_id FROM peers UNION SELECT run_id FROM ceilings
             )"
        );
        self.execute(&emptied, &[])?;
        Ok(dropped)
    }
}
