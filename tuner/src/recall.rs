//! What the database knows of a case before it is searched.

use std::collections::BTreeMap;

use anyhow::Result;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::case::Case;
use crate::machine;
use crate::pool::Pool;
use crate::search::hints::{self, Precedent, Setting};
use crate::search::{Knowledge, Outcome, prior};
use crate::shape::Shape;
use crate::statistics::Summary;
use crate::store::Store;
use crate::variant::Variant;

/// The cases whose times can stand for those of case `?1`.
const TWINS: &str = "
    WITH keyed AS (
        SELECT cases.*, release, microarchitecture, device, command, shard, started_at
        FROM cases JOIN runs ON runs.id = run_id
    ), twins AS (
        SELECT old.id AS case_id, old.started_at, old.shard IS new.shard AS is_same_shard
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
}

/// `candidates` work, and the first is the baseline. With `fresh`, earlier runs give only hints.
pub fn knowledge(
    store: &mut Store,
    (case, case_id): (&Case, &str),
    pool: &Pool,
    candidates: &[Variant],
    fresh: bool,
) -> Result<Knowledge> {
    let baseline = candidates[0];
    let mut laps = laps(store, case_id, pool, candidates)?;
    laps.retain(|lap| !fresh || lap.stage.0 == case_id);
    let verdict = if fresh { None } else { verdict(store, case_id, &laps)? };
    let mut knowledge = Knowledge::default();
    for lap in laps.iter().filter(|lap| lap.variant != baseline) {
        if verdict.as_ref().is_some_and(|(at, _)| lap.started_at <= *at) {
            knowledge.judged.insert(lap.variant, lap.relative);
        } else {
            let ratios = std::iter::repeat_n(lap.relative, lap.time.samples.clamp(1, 100));
            knowledge.pending.entry(lap.variant).or_default().extend(ratios);
        }
    }
    knowledge.judged.retain(|variant, _| !knowledge.pending.contains_key(variant));
    // A winner that was timed again must win again.
    let settled = verdict.map(|(_, outcome)| outcome);
    knowledge.settled = settled.filter(|outcome| !knowledge.pending.contains_key(&outcome.winner));
    let device = case.set.gpu().map_or(nibblesmith::internal::device(), |gpu| gpu.device());
    let setting = Setting {
        microarchitecture: device.microarchitecture.clone(),
        device: device.name.clone(),
        fingerprint: case.kernel.fingerprint(),
        shape: case.shape,
        threads: case.threads,
    };
    knowledge.hints = hints::gather(&setting, baseline, &precedents(store, case_id)?);
    let l1_bytes = machine::cache_bytes(1).unwrap_or(prior::USUAL_L1_BYTES);
    knowledge.prior = prior::guess(&case.kernel.signature, case.size().key(), candidates, l1_bytes);
    Ok(knowledge)
}

/// Oldest first, from the stages that had today's baseline.
fn laps(store: &mut Store, case_id: &str, pool: &Pool, candidates: &[Variant]) -> Result<Vec<Lap>> {
    let sql = format!(
        "{TWINS} SELECT * FROM twins JOIN measurements USING (case_id)
         WHERE relative > 0 AND median_us > 0 ORDER BY started_at, case_id, stage"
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
            time: Summary {
                samples: count(&row, "samples")?,
                median: row.try_get("median_us")?,
                best: row.try_get("best_us")?,
                spread: row.try_get("spread_us")?,
            },
            relative: row.try_get("relative")?,
        });
    }
    let anchors = laps.iter().filter(|lap| lap.variant == candidates[0] && lap.relative == 1.0);
    let stages = Vec::from_iter(anchors.map(|lap| lap.stage.clone()));
    laps.retain(|lap| stages.contains(&lap.stage));
    Ok(laps)
}

/// When the last finished search began, and its outcome, if that still holds.
fn verdict(store: &mut Store, case_id: &str, laps: &[Lap]) -> Result<Option<(String, Outcome)>> {
    let sql = format!(
        "{TWINS} SELECT variant, started_at FROM twins JOIN winners USING (case_id)
         WHERE is_same_shard ORDER BY started_at DESC LIMIT 1"
    );
    let Some(row) = store.rows_about(case_id, sql)?.pop() else { return Ok(None) };
    let (winner, started_at) = (variant(&row)?, row.try_get("started_at")?);
    let decisive = laps.iter().rfind(|lap| !lap.is_heat && Some(lap.variant) == winner);
    Ok(decisive.map(|&Lap { variant, time, relative, .. }| {
        (
            started_at,
            Outcome { winner: variant, time, baseline_us: time.median / relative, untimed: 0 },
        )
    }))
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

/// `None` for one of another release.
fn variant(row: &SqliteRow) -> Result<Option<Variant>> {
    Ok(row.try_get::<&str, _>("variant")?.parse().ok())
}

fn count(row: &SqliteRow, column: &str) -> Result<usize> {
    Ok(row.try_get::<i64, _>(column)?.try_into().unwrap_or(0))
}
