//! Chooses each matrix's format, from what it loses in each and how long that takes.

pub mod times;

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use nibblesmith::model::Matrix;
use nibblesmith_dsl::stable_hash;
use nibblesmith_quantize::calibration::Calibration;
use nibblesmith_quantize::format::Format;
use nibblesmith_quantize::mix::{self, Cost, Limits};
use nibblesmith_quantize::sample::Sample;
use nibblesmith_quantize::source::{Source, weights};

use crate::base::console;
use crate::base::interrupt::Interrupt;
use crate::base::statistics::median;
use crate::db::archive::Archive;
use crate::db::archive::mixes::{Kind, Mix};
use crate::db::store::random_id;

/// The mixes on each curve of the report.
const CURVE_POINTS: i32 = 32;

/// The formats that each of a model's matrices can have, and what they cost.
pub struct Study<'a> {
    source: &'a Source,
    candidates: &'a [Rc<Format>],
    matrices: Vec<&'a Matrix>,
    formats: Vec<Vec<Rc<Format>>>,
    costs: Vec<Vec<Cost>>,
    /// A hash of all that the losses depend on.
    key: String,
    pub is_divergence: bool,
    /// The device and the threads, once times have been measured.
    timed_on: Option<String>,
}

impl<'a> Study<'a> {
    /// Knows only sizes so far.
    pub fn new(source: &'a Source, candidates: &'a [Rc<Format>]) -> Result<Self> {
        let (matrices, mut formats) = (Vec::from_iter(source.matrices()), Vec::new());
        for matrix in &matrices {
            let own = candidates.iter().map(|format| format.or_fallback(matrix));
            let mut own = own.collect::<Result<Vec<_>>>()?;
            // Formats that are rounded alike share a factor of the Hessian, if they are neighbours.
            own.sort_by_cached_key(|it| {
                (it.block(), it.scheme.numerics.decoding.is_stored(), it.key())
            });
            own.dedup_by_key(|format| format.key());
            formats.push(own);
        }
        let sizes = |(matrix, formats): (&&Matrix, &Vec<Rc<Format>>)| {
            formats
                .iter()
                .map(|it| Cost { bytes: it.bytes(matrix) as f64, ..Cost::default() })
                .collect()
        };
        let costs = matrices.iter().zip(&formats).map(sizes).collect();
        Ok(Self {
            source,
            candidates,
            matrices,
            formats,
            costs,
            key: String::new(),
            is_divergence: false,
            timed_on: None,
        })
    }

    /// The mean over all weights of the file, if its matrices take `bytes`.
    fn bits(&self, bytes: f64) -> f64 {
        let (weights, copied) = self.source.totals();
        8.0 * (bytes + copied as f64) / weights as f64
    }

    /// The bytes that a mean of `bits` leaves to the matrices. It is an error if no mix is so small.
    pub fn room(&self, bits: Option<f64>) -> Result<f64> {
        let Some(bits) = bits else { return Ok(f64::INFINITY) };
        let (weights, copied) = self.source.totals();
        let (room, least) =
            (bits * weights as f64 / 8.0 - copied as f64, self.extremes(|it| it.bytes)[0]);
        ensure!(
            least <= room,
            "no mix of these formats is within {bits} bits a weight; the smallest has {:.3}",
            (1000.0 * self.bits(least)).ceil() / 1000.0
        );
        Ok(room)
    }

    /// The least and the most that a mix can have of `part`.
    fn extremes(&self, part: fn(&Cost) -> f64) -> [f64; 2] {
        [f64::min, f64::max]
            .map(|pick| self.costs.iter().filter_map(|all| all.iter().map(part).reduce(pick)).sum())
    }

    /// Keeps the formats of a matrix to which `update` gives a cost.
    fn retain(&mut self, index: usize, update: impl Fn(&Format, Cost) -> Option<Cost>) -> bool {
        let all = self.formats[index].iter().zip(&self.costs[index]);
        let kept = all.filter_map(|(format, cost)| Some((format.clone(), update(format, *cost)?)));
        (self.formats[index], self.costs[index]) = kept.unzip();
        !self.formats[index].is_empty()
    }

    /// Measures the losses that the database lacks, or with `fresh` all.
    pub fn measure_losses(
        &mut self,
        calibration: &Calibration,
        archive: &mut Archive,
        fresh: bool,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let bar = console::progress("measuring", self.matrices.len() as u64);
        let (mut worths, mut keys, mut counts) = (Vec::new(), String::new(), [0, 0]);
        for (index, matrix) in self.matrices.clone().into_iter().enumerate() {
            bar.set_message(console::printable(matrix.name()));
            interrupt.check()?;
            let about = || format!("cannot measure {:?}", matrix.name());
            let sample = Sample::take(self.source, matrix, calibration).with_context(about)?;
            let (mut known, mut new) = (archive.losses(&sample.key)?, Vec::new());
            for format in
                self.formats[index].iter().filter(|it| fresh || !known.contains_key(&it.key()))
            {
                interrupt.check()?;
                new.push((format.key(), sample.relative_loss(format).with_context(about)?));
            }
            archive.add_losses(&sample.key, matrix.name(), &new)?;
            counts = [counts[0] + new.len(), counts[1] + self.formats[index].len()];
            known.extend(new);
            let is_held = self
                .retain(index, |format, cost| Some(Cost { loss: known[&format.key()]?, ..cost }));
            ensure!(is_held, "none of the formats can hold the weights of {:?}", matrix.name());
            keys += &format!("{} {:?} ", sample.key, sample.worth);
            worths.push(sample.worth);
            bar.inc(1);
        }
        drop(bar);
        let [new, all] = counts;
        if new < all {
            console::note(format_args!("note: the database had {} of {all} losses", all - new));
        }
        self.key = format!("{:016x}", stable_hash(&keys));
        self.weigh(&worths);
        Ok(())
    }

    /// Turns relative losses into parts of the model's. A matrix of unknown worth counts for its size.
    fn weigh(&mut self, worths: &[Option<f64>]) {
        let sizes = Vec::from_iter(self.matrices.iter().map(|matrix| weights(matrix) as f64));
        let known = Vec::from_iter(
            worths.iter().zip(&sizes).filter_map(|(worth, size)| Some((*worth)? / size)),
        );
        self.is_divergence = !known.is_empty();
        let usual = match self.is_divergence {
            true => median(&known),
            false => 1.0 / sizes.iter().sum::<f64>(),
        };
        for ((costs, worth), size) in self.costs.iter_mut().zip(worths).zip(sizes) {
            costs.iter_mut().for_each(|cost| cost.loss *= worth.unwrap_or(usual * size));
        }
    }

    /// A format for each matrix, and what they add up to.
    pub fn choose(
        &self,
        bits: Option<f64>,
        token_us: Option<f64>,
    ) -> Result<(Vec<Rc<Format>>, Cost)> {
        let limits =
            Limits { bytes: self.room(bits)?, microseconds: token_us.unwrap_or(f64::INFINITY) };
        let Some(choice) = mix::choose(&self.costs, limits) else {
            let fastest =
                mix::fastest(&self.costs, limits.bytes).context("no mix is small enough")?;
            bail!(
                "no mix of these formats{} takes at most {:.3} ms a token; the fastest takes {:.3}",
                bits.map_or(String::new(), |bits| format!(" within {bits} bits a weight")),
                limits.microseconds / 1e3,
                mix::total(&self.costs, &fastest).microseconds.ceil() / 1e3
            );
        };
        let formats = self.formats.iter().zip(&choice).map(|(all, at)| all[*at].clone());
        Ok((formats.collect(), mix::total(&self.costs, &choice)))
    }

    /// What the report draws: each format on its own, the best mixes, and the one that was written.
    pub fn record(
        &self,
        archive: &mut Archive,
        model: &str,
        file: &str,
        written: Cost,
    ) -> Result<()> {
        let mut all = Vec::new();
        for format in self.candidates {
            all.extend(self.alone(format)?.map(|cost| (Kind::Single, format.name(), cost)));
        }
        let steps = |[least, most]: [f64; 2]| {
            (0..=CURVE_POINTS)
                .map(move |at| least * (most / least).powf(f64::from(at) / f64::from(CURVE_POINTS)))
        };
        let sizes =
            steps(self.extremes(|it| it.bytes)).map(|bytes| (Kind::Size, bytes, f64::INFINITY));
        let times = steps(self.extremes(|it| it.microseconds)).filter(|_| self.timed_on.is_some());
        for (kind, bytes, microseconds) in
            sizes.chain(times.map(|it| (Kind::Time, f64::INFINITY, it)))
        {
            let choice = mix::by_prices(&self.costs, Limits { bytes, microseconds });
            all.extend(choice.map(|choice| (kind, "", mix::total(&self.costs, &choice))));
        }
        all.dedup();
        all.push((Kind::Written, file, written));
        let batch = random_id();
        let row = |(kind, label, cost): (Kind, &str, Cost)| Mix {
            batch: batch.clone(),
            study: self.key.clone(),
            model: model.into(),
            kind,
            label: label.into(),
            bits: self.bits(cost.bytes),
            loss: cost.loss,
            is_divergence: self.is_divergence.into(),
            token_us: self.timed_on.as_ref().map(|_| cost.microseconds),
            timed_on: self.timed_on.clone(),
        };
        archive.add_mixes(&Vec::from_iter(all.into_iter().map(row)))
    }

    /// The whole model in one format and its fallbacks, unless those would have most of the weights.
    fn alone(&self, format: &Rc<Format>) -> Result<Option<Cost>> {
        let (mut sum, mut majority) = (Cost::default(), 0);
        for ((matrix, formats), costs) in self.matrices.iter().zip(&self.formats).zip(&self.costs) {
            let key = format.or_fallback(matrix)?.key();
            let Some(at) = formats.iter().position(|it| it.key() == key) else { return Ok(None) };
            sum = sum + costs[at];
            majority += weights(matrix) as i64 * if format.fits(matrix) { 1 } else { -1 };
        }
        Ok((majority > 0).then_some(sum))
    }
}
