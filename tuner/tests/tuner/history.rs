//! Databases with made-up times, for tests that need to know the figures.

use nibblesmith_dsl::GENERATOR_VERSION;

use crate::sandbox::{DATABASE, Sandbox};

pub const DEFAULT: &str = "avx2_1x16_direct_k4096";
pub const WIDE: &str = "avx2_1x32_direct_k4096";
pub const WIDEST: &str = "avx2_1x64_direct_k4096";

/// Leaves a database of the third schema, but without the view `best`.
pub const UNDO_FOURTH_MIGRATION: &str = "
    DROP VIEW best; DROP INDEX failures_by_case; DROP INDEX failures_by_run; DROP INDEX peers_by_time;
    ALTER TABLE winners DROP busy_percent; ALTER TABLE measurements DROP busy_percent;
    ALTER TABLE runs DROP usual_sizes; DROP TABLE losses; DROP TABLE mixes;
    DELETE FROM _sqlx_migrations WHERE version >= 4;";

/// One run with one case, whose id is also the run's.
#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub id: &'a str,
    pub days_ago: u32,
    pub backend: &'a str,
    pub device: &'a str,
    pub software: bool,
    pub shard: Option<&'a str>,
    pub scheme: &'a str,
    pub generator: u32,
    pub m: usize,
    /// Variants and their microseconds, the default first. The fastest wins.
    pub times: &'a [(&'a str, f64)],
    pub finished: bool,
    pub busy_percent: Option<f64>,
}

/// 2 MFLOP a row, so 100 microseconds are 20 GFLOP/s.
pub const SEARCH: Search = Search {
    id: "first",
    days_ago: 5,
    backend: "cpu",
    device: "Alpha 9",
    software: false,
    shard: None,
    scheme: "q4_k",
    generator: GENERATOR_VERSION,
    m: 1,
    times: &[(DEFAULT, 100.0), (WIDE, 80.0)],
    finished: true,
    busy_percent: None,
};

pub fn with(searches: &[Search]) -> Sandbox {
    let sandbox = Sandbox::without_rustc();
    sandbox.write("none.jsonl", "");
    sandbox.run("db import none.jsonl").succeeds();
    sandbox.sql(&searches.iter().map(Search::sql).collect::<String>());
    sandbox
}

/// The sandbox's database, as another sandbox names it.
pub fn file(sandbox: &Sandbox) -> String {
    sandbox.path(DATABASE).display().to_string()
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

impl Search<'_> {
    fn sql(&self) -> String {
        let Self { id, days_ago, backend, software, generator, m, .. } = *self;
        let (device, scheme) = (literal(self.device), literal(self.scheme));
        let shard = self.shard.map_or("NULL".into(), literal);
        let fingerprint = format!("lower(hex(substr({scheme}, 1, 4))) || '_{generator}'");
        let moment = format!("strftime('%Y-%m-%dT%H:%M:%fZ', 'now', '-{days_ago} days')");
        let (default, default_us) = self.times[0];
        let isa = literal(default.split('_').next().unwrap());
        let default = literal(default);
        let mut sql = format!(
            "INSERT INTO runs (id, command, release, backend, microarchitecture, device, software, shard, started_at)
             VALUES ('{id}', 'tune', '0.1.0', '{backend}', 'design-1', {device}, {software}, {shard}, {moment});
             INSERT OR IGNORE INTO kernels (fingerprint, signature, activations, generator)
             VALUES ({fingerprint}, '', 'i8', {generator});
             INSERT INTO cases (id, run_id, fingerprint, scheme, isa, m, n, k, threads, default_variant, packed_bytes, copies)
             VALUES ('{id}', '{id}', {fingerprint}, {scheme}, {isa}, {m}, 1000, 1000, 1, {default}, 492000, 500);"
        );
        for &(variant, us) in self.times {
            let (variant, relative) = (literal(variant), us / default_us);
            sql += &format!(
                "INSERT INTO measurements (case_id, stage, variant, source_hash, compiler, phase, samples, median_us, best_us, spread_us, relative)
                 VALUES ('{id}', 0, {variant}, 'hash', 'rustc', 'heat', 5, {us}, {us}, 0, {relative});"
            );
        }
        let (winner, us) = self.times.iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
        if self.finished {
            let busy = self.busy_percent.map_or("NULL".into(), |percent| percent.to_string());
            sql += &format!(
                "INSERT INTO winners (case_id, variant, median_us, default_us, busy_percent)
                 VALUES ('{id}', {}, {us}, {default_us}, {busy});",
                literal(winner)
            );
        }
        sql
    }
}
