//! Other libraries' times, read from the JSON lines that their benchmarks print.

use anyhow::{Context, Result, anyhow, ensure};
use nibblesmith::gpu::Backend;
use nibblesmith_dsl::gpu::BACKENDS;
use nibblesmith_dsl::same_name;
use serde::Deserialize;
use serde_json::json;

use super::records::Device;
use super::{Archive, trouble};
use crate::db::store::random_id;
use crate::problem::shape::{MAX_SIZE, Shape};

/// One time of a peer. Other fields of its line are ignored.
#[derive(Deserialize)]
pub struct PeerTime {
    pub peer: String,
    #[serde(alias = "format")]
    pub scheme: String,
    pub activations: Option<String>,
    pub isa: Option<String>,
    #[serde(flatten)]
    pub shape: Shape,
    pub threads: Option<u32>,
    pub median_us: f64,
    /// Our time, if it was taken in alternation with the peer's.
    pub ours_us: Option<f64>,
}

impl PeerTime {
    /// The GPU back end that its `isa` names, if any.
    pub fn gpu_backend(&self) -> Option<&'static str> {
        let first_word = self.isa.as_ref()?.split('-').next()?;
        BACKENDS.into_iter().map(Backend::name).find(|name| same_name(name, first_word))
    }
}

/// An error names the line.
pub fn parse(text: &str) -> Result<Vec<PeerTime>> {
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    let lines = lines.filter(|(line, _)| !line.trim().is_empty());
    lines.map(|(line, number)| parse_line(line).with_context(|| format!("line {number}"))).collect()
}

fn parse_line(line: &str) -> Result<PeerTime> {
    ensure!(
        line.trim_start().starts_with('{') && line.trim_end().ends_with('}'),
        "each line must be one whole JSON object, with no array around them and no comma after"
    );
    let mut time: PeerTime = serde_json::from_str(line)
        .map_err(|error| anyhow!(error.to_string().replace(" at line 1 ", " at ")))?;
    for (field, name) in [("peer", &mut time.peer), ("format", &mut time.scheme)] {
        *name = Vec::from_iter(name.split_whitespace()).join(" ");
        ensure!(!name.is_empty(), "`{field}` is empty");
    }
    for size in time.shape.sizes() {
        ensure!((1..=MAX_SIZE).contains(&size), "a size is from 1 to {MAX_SIZE}, not {size}");
    }
    for us in [time.median_us].into_iter().chain(time.ours_us) {
        ensure!((1e-3..=1e12).contains(&us), "a time is from 0.001 to 1e12 microseconds, not {us}");
    }
    Ok(time)
}

impl Archive {
    /// Adds those of `times` that the device does not have yet, as one run, and counts them.
    pub fn import(&mut self, device: &Device, times: &[PeerTime]) -> Result<u64> {
        let added = self.transaction(|archive| {
            let Device { backend, microarchitecture, device: name, software } = device;
            let (run_id, release) = (random_id(), env!("CARGO_PKG_VERSION"));
            archive.execute(
                "INSERT INTO runs (id, command, release, backend, microarchitecture, device, software)
                 VALUES (?, 'import', ?, ?, ?, ?, ?)",
                &[json!(run_id), json!(release), json!(backend), json!(microarchitecture), json!(name), json!(software)],
            )?;
            let added = times.iter().map(|time| archive.add_peer(&run_id, time)).sum::<Result<u64>>()?;
            if added == 0 {
                archive.execute("DELETE FROM runs WHERE id = ?", &[json!(run_id)])?;
            }
            Ok(added)
        });
        added.with_context(|| trouble(&self.path))
    }

    fn add_peer(&mut self, run_id: &str, time: &PeerTime) -> Result<u64> {
        let PeerTime { peer, scheme, activations, isa, shape, threads, median_us, ours_us } = time;
        let Shape { m, n, k } = shape;
        let values = json!([
            random_id(),
            run_id,
            peer,
            scheme,
            activations,
            isa,
            m,
            n,
            k,
            threads,
            median_us,
            ours_us
        ]);
        self.execute(
            "INSERT INTO peers
                 (id, run_id, peer, scheme, activations, isa, m, n, k, threads, median_us, ours_us)
             SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12
             WHERE NOT EXISTS (
                 SELECT 1 FROM peers JOIN runs ON runs.id = run_id
                 WHERE (backend, microarchitecture, device)
                         = (SELECT backend, microarchitecture, device FROM runs WHERE id = ?2)
                     AND (peer, scheme, activations, isa, m, n, k, threads, median_us, ours_us)
                         IS (?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)
             )",
            values.as_array().expect("it is an array"),
        )
    }
}
