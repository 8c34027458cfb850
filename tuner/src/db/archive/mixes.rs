//! What `quantize` keeps: each matrix's loss in each format, and the mixes that it weighed up.

use std::collections::HashMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Archive;
use crate::db::store::random_id;
use crate::problem::variant::Variant;
use crate::target::case::Case;
use crate::target::worker::copies_to_fill;

const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// A row of `mixes`.
#[derive(Clone, Deserialize)]
pub struct Mix {
    pub batch: String,
    pub study: String,
    pub model: String,
    pub kind: Kind,
    pub label: String,
    pub bits: f64,
    pub loss: f64,
    pub is_divergence: u8,
    pub token_us: Option<f64>,
    pub timed_on: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Single,
    Size,
    Time,
    Written,
}

impl Archive {
    /// The newest relative loss of a sample in each format.
    pub fn losses(&mut self, sample: &str) -> Result<HashMap<String, Option<f64>>> {
        #[derive(Deserialize)]
        struct Row {
            format: String,
            relative: Option<f64>,
        }
        let rows: Vec<Row> = self.select(
            "SELECT format, relative FROM losses WHERE sample = ? AND release = ? ORDER BY measured_at, id",
            &[sample.into(), RELEASE.into()],
        )?;
        Ok(rows.into_iter().map(|row| (row.format, row.relative)).collect())
    }

    pub fn add_losses(
        &mut self,
        sample: &str,
        tensor: &str,
        losses: &[(String, Option<f64>)],
    ) -> Result<()> {
        let sql = "INSERT INTO losses (id, sample, format, release, tensor, relative) VALUES (?, ?, ?, ?, ?, ?)";
        self.transaction(|archive| {
            losses.iter().try_for_each(|(format, relative)| {
                let texts = [&random_id(), sample, format, RELEASE, tensor].map(Into::into);
                archive.execute(sql, &[&texts[..], &[json!(relative)]].concat()).map(drop)
            })
        })
    }

    /// The newest microseconds of `variant` on its own, from a quiet machine if there are such.
    pub fn time_alone(
        &mut self,
        case: &Case,
        variant: Variant,
        weight_mib: u64,
    ) -> Result<Option<f64>> {
        #[derive(Deserialize)]
        struct Row {
            median_us: f64,
            packed_bytes: u64,
            copies: u64,
        }
        let (backend, shape) = (case.backend, case.shape());
        let (device, fingerprint) = (backend.device(), case.kernel.fingerprint());
        let texts = [
            backend.name(),
            &device.microarchitecture,
            &device.name,
            &fingerprint,
            &case.name_of(variant),
        ]
        .map(Into::into);
        let sizes = [shape.m, shape.n, shape.k, case.threads].map(Into::into);
        let rows: Vec<Row> = self.select(
            "SELECT median_us, packed_bytes, copies FROM attempts JOIN measurements USING (case_id)
             WHERE (backend, microarchitecture, device, fingerprint, variant, m, n, k, threads)
                 = (?, ?, ?, ?, ?, ?, ?, ?, ?) AND conv IS NULL AND phase = 'alone'
             ORDER BY coalesce(busy_percent, 0) >= 25, measured_at DESC",
            &[&texts[..], &sizes].concat(),
        )?;
        let is_alike = |row: &&Row| row.copies == copies_to_fill(weight_mib, row.packed_bytes);
        Ok(rows.iter().find(is_alike).map(|row| row.median_us))
    }

    /// The oldest first.
    pub fn mixes(&mut self) -> Result<Vec<Mix>> {
        self.select("SELECT * FROM mixes ORDER BY made_at, batch, place", &[])
    }

    pub fn add_mixes(&mut self, mixes: &[Mix]) -> Result<()> {
        let sql = "INSERT INTO mixes (batch, place, study, model, kind, label, bits, loss,
                       is_divergence, token_us, timed_on) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        self.transaction(|archive| {
            mixes.iter().enumerate().try_for_each(|(place, mix)| {
                let Mix {
                    batch,
                    study,
                    model,
                    kind,
                    label,
                    bits,
                    loss,
                    is_divergence,
                    token_us,
                    timed_on,
                } = mix;
                let row = json!([
                    batch,
                    place,
                    study,
                    model,
                    kind,
                    label,
                    bits,
                    loss,
                    is_divergence,
                    token_us,
                    timed_on
                ]);
                archive.execute(sql, row.as_array().expect("it is a list")).map(drop)
            })
        })
    }
}
