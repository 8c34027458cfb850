//! Everything that a report draws from. Figures that no clock could have given are left out.

use std::collections::HashMap;

use anyhow::Result;
use serde::Deserialize;

use super::Archive;
use super::peers::PeerTime;
use super::records::{Device, Problem, Run, flag};

/// In each list, the newest run comes first.
pub struct History {
    pub runs: Vec<Run>,
    pub attempts: Vec<Attempt>,
    /// The greatest of each kind.
    pub ceilings: Vec<Ceiling>,
    pub peers: Vec<Peer>,
    pub failures: Vec<Failure>,
    laps: HashMap<String, Vec<Lap>>,
}

/// A case.
#[derive(Deserialize)]
pub struct Attempt {
    pub case_id: String,
    pub run_id: String,
    pub command: String,
    #[serde(flatten)]
    pub device: Device,
    #[serde(flatten)]
    pub problem: Problem,
    pub generator: u32,
    pub default_variant: String,
    pub packed_bytes: f64,
    pub copies: f64,
    /// `None` if it was interrupted, or every variant failed.
    #[serde(flatten)]
    pub outcome: Option<Outcome>,
}

#[derive(Deserialize)]
pub struct Outcome {
    pub variant: String,
    pub median_us: f64,
    pub default_us: Option<f64>,
    /// How much of the processors other programs took, if that was measured.
    pub busy_percent: Option<f64>,
    /// Whether the view `best` has it.
    #[serde(deserialize_with = "flag")]
    pub is_best: bool,
}

/// One variant in one stage.
#[derive(Deserialize)]
pub struct Lap {
    case_id: String,
    pub stage: i64,
    pub variant: String,
    pub samples: f64,
    pub relative: f64,
}

#[derive(Deserialize)]
pub struct Ceiling {
    #[serde(flatten)]
    pub device: Device,
    pub isa: String,
    pub threads: usize,
    pub resource: String,
    pub giga_per_s: f64,
}

#[derive(Deserialize)]
pub struct Peer {
    #[serde(flatten)]
    pub device: Device,
    #[serde(flatten)]
    pub time: PeerTime,
}

#[derive(Deserialize)]
pub struct Failure {
    #[serde(flatten)]
    pub device: Device,
    pub fingerprint: String,
    /// The fingerprint, if no case gives a name.
    pub scheme: String,
    pub run_id: String,
    pub case_id: Option<String>,
    pub variant: String,
    pub kind: String,
    pub detail: String,
}

const POSSIBLE: &str = "BETWEEN 1e-6 AND 1e12";

impl History {
    /// In the order of their stages.
    pub fn laps(&self, attempt: &Attempt) -> &[Lap] {
        self.laps.get(&attempt.case_id).map_or(&[], Vec::as_slice)
    }
}

impl Archive {
    pub fn history(&mut self) -> Result<History> {
        let attempts = format!(
            "WITH outcomes AS (
                 SELECT case_id, variant, median_us, iif(default_us {POSSIBLE}, default_us, NULL) AS default_us,
                     busy_percent
                 FROM winners
                 UNION ALL
                 SELECT case_id, variant, min(median_us), NULL, busy_percent FROM measurements
                 WHERE phase = 'alone' AND case_id NOT IN (SELECT case_id FROM winners) GROUP BY case_id
             )
             SELECT attempts.*, variant, iif(median_us {POSSIBLE}, median_us, NULL) AS median_us, default_us,
                 busy_percent, case_id IN (SELECT case_id FROM best) AS is_best
             FROM attempts LEFT JOIN outcomes USING (case_id)
             WHERE min(m, n, k, packed_bytes) > 0 ORDER BY started_at DESC, case_id"
        );
        let laps = format!(
            "SELECT case_id, stage, variant, samples, relative FROM measurements
             WHERE relative {POSSIBLE} AND samples > 0 ORDER BY case_id, stage, variant"
        );
        let ceilings = format!(
            "SELECT backend, microarchitecture, device, software, isa, threads, resource,
                 max(giga_per_s) AS giga_per_s
             FROM ceilings JOIN runs ON runs.id = run_id WHERE giga_per_s {POSSIBLE}
             GROUP BY 1, 2, 3, 4, 5, 6, 7 ORDER BY resource"
        );
        let peers = format!(
            "SELECT * FROM peers JOIN runs ON runs.id = run_id
             WHERE min(m, n, k) > 0 AND median_us {POSSIBLE} AND coalesce(ours_us, 1) {POSSIBLE}
             ORDER BY started_at DESC, median_us, peers.id"
        );
        // A variant that was timed after its hang had only been kept from running.
        let failures = "
            WITH timed AS MATERIALIZED (
                SELECT device, fingerprint, variant, max(measured_at) AS last_timed
                FROM timings GROUP BY 1, 2, 3
            )
            SELECT *, coalesce(first_scheme, fingerprint) AS scheme
            FROM failures JOIN runs ON runs.id = run_id LEFT JOIN timed USING (device, fingerprint, variant)
            LEFT JOIN (SELECT fingerprint, min(scheme) AS first_scheme FROM cases GROUP BY 1) USING (fingerprint)
            WHERE kind != 'hang' OR failed_at >= coalesce(last_timed, '')
            ORDER BY started_at DESC, variant, failures.id";
        let mut history = History {
            runs: self.runs()?,
            attempts: self.select(&attempts, &[])?,
            ceilings: self.select(&ceilings, &[])?,
            peers: self.select(&peers, &[])?,
            failures: self.select(failures, &[])?,
            laps: HashMap::new(),
        };
        for lap in self.select::<Lap>(&laps, &[])? {
            history.laps.entry(lap.case_id.clone()).or_default().push(lap);
        }
        Ok(history)
    }
}
