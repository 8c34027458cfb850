//! What the database knows of a case before it is searched.

use std::collections::BTreeMap;

use anyhow::Result;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use super::candidates::CandidatePool;
use crate::base::machine;
use crate::base::statistics::Summary;
use crate::db::store::Store;
use crate::problem::shape::Shape;
use crate::problem::variant::Variant;
use crate::search::hints::{self, Precedent, Setting};
use crate::search::{Knowledge, Outcome, prior};
use crate::target::case::Case;
use crate::target::finding::Finding;
use crate::target::worker::{Footprint, copies_to_fill};

/// The cases whose times can stand for those of case `?1`.
const TWINS: &str = "
    WITH keyed AS (
        SELECT cases.*, release, microarchitecture, device, command, shard, started_at
        FROM cases JOIN runs ON runs.id = run_id
    ), twins AS (
        SELECT old.id AS case_id, old.started_at, device, fingerprint,
            old.shard IS new.shard AS is_same_shard
        FROM keyed AS new JOIN keyed AS old USING (
            fingerprint, n, k, m, repeat, threads, isa, packed_bytes, copies, release,
            microarchitecture, device, command
        )
        WHERE new.id = ?1 AND old.kernel IS new.kernel AND old.tensor IS new.tensor
            AND old.conv IS new.conv AND old.default_variant = new.default_variant
    )";

/// The newest searches in the set and mode of case `?1`, on any device.
const PRECEDENTS: &str = "
    WITH similar AS (
        SELECT old.* FROM attempts AS new JOIN attempts AS old USING (isa, activations, software, command)
        WHERE new.case_id = ?1 AND old.case_id IN (SELECT case_id FROM measurements)
        ORDER BY old.started_at DESC LIMIT 500
    )
    SELECT case_id, microarchitecture, device, fingerprint, m, n, k, threads, variant,
        sum(relative * samples) / sum(samples) AS relative
    FROM similar JOIN measurements USING (case_id)
    WHERE relative > 0 AND samples > 0 GROUP BY case_id, variant ORDER BY case_id";

/// A stored measurement of code that has not changed since.
struct Lap {
    stage: (String, u32),
    started_at: String,
    is_heat: bool,
    variant: Variant,
    time: Summary,
    relative: f64,
    busy_percent: Option<f64>,
}

/// A finished search whose outcome still holds.
struct Verdict {
    started_at: String,
    outcome: Outcome,
    busy_percent: Option<f64>,
}

/// Which of the earlier runs' times may be used again. The others give only hints.
#[derive(Clone, Copy, PartialEq)]
pub enum Reuse {
    All,
    /// The times of a quiet machine.
    Quiet,
    None,
}

impl Reuse {
    fn admits(self, busy_percent: Option<f64>) -> bool {
        self == Self::All || self == Self::Quiet && !machine::is_busy(busy_percent)
    }
}

/// Whether some times of this case's problem come from a busy machine.
pub fn has_busy_times(store: &mut Store, case_id: &str) -> Result<bool> {
    let sql =
        format!("{TWINS} SELECT max(busy_percent) FROM twins JOIN measurements USING (case_id)");
    let rows = store.rows_about(case_id, sql)?;
    Ok(rows.iter().any(|row| machine::is_busy(row.get(0))))
}

/// The last result of each case, a quiet one if there is one. It needs no weights and no code, and
/// so cannot tell if either has changed: it is good for planning and for showing, not for locking.
pub fn earlier<'a>(
    store: &mut Store,
    cases: &'a [Case<'a>],
    weight_mib: u64,
) -> Result<Vec<Option<Finding<'a>>>> {
    let sql = "
        SELECT cases.*, winners.*, samples, best_us, spread_us
        FROM runs AS new JOIN runs AS old USING (release, microarchitecture, device, command)
        JOIN cases ON run_id = old.id JOIN winners ON winners.case_id = cases.id
        JOIN measurements USING (case_id, variant)
        WHERE new.id = ?1 AND old.shard IS new.shard AND phase != 'heat' AND winners.median_us > 0
        ORDER BY old.started_at";
    let (run_id, mut results) = (store.run_id().to_owned(), BTreeMap::new());
    for row in store.rows_about(&run_id, sql.into())? {
        let [packed_bytes, copies, repeat] =
            ["packed_bytes", "copies", "repeat"].map(|it| count(&row, it));
        let footprint = Footprint { packed_bytes: packed_bytes?, copies: copies?, repeat: repeat? };
        if footprint.copies as u64 != copies_to_fill(weight_mib, footprint.packed_bytes as u64) {
            continue;
        }
        let names = ["fingerprint", "scheme", "kernel", "isa", "conv", "tensor"];
        let key = (
            names.map(|name| row.get::<Option<String>, _>(name)),
            ["m", "n", "k", "threads"].map(|name| row.get::<i64, _>(name)),
        );
        let is_busy = |row: &SqliteRow| machine::is_busy(row.get("busy_percent"));
        if !is_busy(&row) || results.get(&key).is_none_or(|(last, _)| is_busy(last)) {
            results.insert(key, (row, footprint));
        }
    }
    let finding = |case: &'a Case<'a>| {
        let (Case { kernel, threads, .. }, Shape { m, n, k }) = (case, case.shape());
        let names = [
            Some(kernel.fingerprint()),
            Some(kernel.scheme.clone()),
            kernel.struct_names(),
            Some(case.backend.set_name()),
            case.size.conv().map(String::from),
            case.tensor.as_ref().map(|tensor| tensor.layer.name().into()),
        ];
        let key = (names, [m, n, k, *threads].map(|size| size as i64));
        let Some((row, footprint)) = results.get(&key) else { return Ok(None) };
        let Some(variant) = variant(row)? else { return Ok(None) };
        Ok(Some(Finding {
            case,
            case_id: row.try_get("case_id")?,
            footprint: *footprint,
            variant,
            time: summary(row)?,
            default_us: row.try_get("default_us")?,
            untimed: 0,
            busy_percent: row.try_get("busy_percent")?,
        }))
    };
    cases.iter().map(finding).collect()
}

/// `candidates` work, and the first is the baseline. Also returns how busy the machine was in the
/// search that is settled.
pub fn knowledge(
    store: &mut Store,
    (case, case_id): (&Case, &str),
    pool: &CandidatePool,
    candidates: &[Variant],
    reuse: Reuse,
) -> Result<(Knowledge, Option<f64>)> {
    let baseline = candidates[0];
    let mut laps = laps(store, case_id, pool, candidates)?;
    laps.retain(|lap| reuse.admits(lap.busy_percent) || lap.stage.0 == case_id);
    let verdict = verdict(store, case_id, &laps, reuse)?;
    let mut knowledge = Knowledge::default();
    for lap in laps.iter().filter(|lap| lap.variant != baseline) {
        if verdict.as_ref().is_some_and(|verdict| lap.started_at <= verdict.started_at) {
            knowledge.judged.insert(lap.variant, lap.relative);
        } else {
            let ratios = std::iter::repeat_n(lap.relative, lap.time.samples.clamp(1, 100));
            knowledge.pending.entry(lap.variant).or_default().extend(ratios);
        }
    }
    knowledge.judged.retain(|variant, _| !knowledge.pending.contains_key(variant));
    // A winner that was timed again must win again.
    let settled = verdict.as_ref().map(|verdict| verdict.outcome);
    knowledge.settled = settled.filter(|outcome| !knowledge.pending.contains_key(&outcome.winner));
    let device = case.backend.device();
    let setting = Setting {
        microarchitecture: device.microarchitecture.clone(),
        device: device.name.clone(),
        fingerprint: case.kernel.fingerprint(),
        shape: case.shape(),
        threads: case.threads,
    };
    knowledge.hints = hints::gather(&setting, baseline, &precedents(store, case_id)?);
    let l1_bytes = machine::cache_bytes(1).unwrap_or(prior::USUAL_L1_BYTES);
    knowledge.prior = prior::guess(&case.kernel.signature, case.size.key(), candidates, l1_bytes);
    Ok((knowledge, verdict.and_then(|verdict| verdict.busy_percent)))
}

/// The stored measurements, oldest first, of the stages that had today's baseline. A variant that has
/// hung or crashed since has none: it dropped out of a search, perhaps through no fault of its own, and is tried again.
fn laps(
    store: &mut Store,
    case_id: &str,
    pool: &CandidatePool,
    candidates: &[Variant],
) -> Result<Vec<Lap>> {
    let sql = format!(
        "{TWINS}, mishaps AS MATERIALIZED (
             SELECT device, fingerprint, variant, max(failed_at) AS failed_at
             FROM failures JOIN runs ON runs.id = run_id WHERE kind IN ('hang', 'crash') GROUP BY 1, 2, 3
         )
         SELECT * FROM twins JOIN measurements USING (case_id)
         LEFT JOIN mishaps USING (device, fingerprint, variant)
         WHERE relative > 0 AND median_us > 0 AND started_at > coalesce(failed_at, '')
         ORDER BY started_at, case_id, stage"
    );
    let mut laps = Vec::new();
    for row in store.rows_about(case_id, sql)? {
        let variant = variant(&row)?.filter(|variant| candidates.contains(variant));
        let Some(candidate) = variant.and_then(|variant| pool.working(variant)) else { continue };
        let code: (&str, &str) = (row.try_get("source_hash")?, row.try_get("compiler")?);
        if code != (&candidate.source_hash, &candidate.compiler) {
            continue;
        }
        laps.push(Lap {
            stage: (row.try_get("case_id")?, row.try_get("stage")?),
            started_at: row.try_get("started_at")?,
            is_heat: row.try_get::<&str, _>("phase")? == "heat",
            variant: candidate.variant,
            time: summary(&row)?,
            relative: row.try_get("relative")?,
            busy_percent: row.try_get("busy_percent")?,
        });
    }
    let anchors = laps.iter().filter(|lap| lap.variant == candidates[0] && lap.relative == 1.0);
    let stages = Vec::from_iter(anchors.map(|lap| lap.stage.clone()));
    laps.retain(|lap| stages.contains(&lap.stage));
    Ok(laps)
}

/// The verdict of the last finished search that may be reused.
fn verdict(
    store: &mut Store,
    case_id: &str,
    laps: &[Lap],
    reuse: Reuse,
) -> Result<Option<Verdict>> {
    let sql = format!(
        "{TWINS} SELECT variant, started_at, busy_percent FROM twins JOIN winners USING (case_id)
         WHERE is_same_shard ORDER BY started_at DESC"
    );
    for row in store.rows_about(case_id, sql)? {
        let (winner, busy_percent) = (variant(&row)?, row.try_get("busy_percent")?);
        if !reuse.admits(busy_percent) {
            continue;
        }
        let started_at: String = row.try_get("started_at")?;
        let is_decisive = |lap: &&Lap| {
            !lap.is_heat && Some(lap.variant) == winner && lap.started_at <= started_at
        };
        return Ok(laps.iter().rfind(is_decisive).map(
            |&Lap { variant, time, relative, .. }| {
                let baseline_us = time.median / relative;
                let outcome = Outcome { winner: variant, time, baseline_us, untimed: 0 };
                Verdict { started_at, outcome, busy_percent }
            },
        ));
    }
    Ok(None)
}

fn precedents(store: &mut Store, case_id: &str) -> Result<Vec<Precedent>> {
    let mut precedents: BTreeMap<String, Precedent> = BTreeMap::new();
    for row in store.rows_about(case_id, PRECEDENTS.into())? {
        let setting = Setting {
            microarchitecture: row.try_get("microarchitecture")?,
            device: row.try_get("device")?,
            fingerprint: row.try_get("fingerprint")?,
            shape: Shape { m: count(&row, "m")?, n: count(&row, "n")?, k: count(&row, "k")? },
            threads: count(&row, "threads")?,
        };
        let empty = Precedent { setting, ratios: BTreeMap::new() };
        let precedent = precedents.entry(row.try_get("case_id")?).or_insert(empty);
        precedent.ratios.extend(variant(&row)?.zip(Some(row.try_get::<f64, _>("relative")?)));
    }
    Ok(precedents.into_values().collect())
}

/// `None` for a variant of another release.
fn variant(row: &SqliteRow) -> Result<Option<Variant>> {
    Ok(row.try_get::<&str, _>("variant")?.parse().ok())
}

fn summary(row: &SqliteRow) -> Result<Summary> {
    Ok(Summary {
        samples: count(row, "samples")?,
        median: row.try_get("median_us")?,
        best: row.try_get("best_us")?,
        spread: row.try_get("spread_us")?,
    })
}

fn count(row: &SqliteRow, column: &str) -> Result<usize> {
    Ok(row.try_get::<i64, _>(column)?.try_into().unwrap_or(0))
}
