//! Ratios between the series of the comparison.

use std::collections::BTreeSet;

use nibblesmith_dsl::cpu::variant::Isa;

use super::layer::{MODELS, PROMPT};
use super::records::{Case, Series, Side};
use super::subject::Subject;

pub struct Figures<'a> {
    pub isa: Isa,
    pub subjects: &'a [Subject],
    pub series: Vec<Series>,
}

/// One speed over another, in one case.
#[derive(Clone, Copy)]
pub struct Ratio<'a> {
    pub subject: &'a Subject,
    pub case: &'a Case,
    pub value: f64,
}

/// A model's name and a number of threads.
pub type Setting = (&'static str, usize);

impl Figures<'_> {
    /// The settings that every side has.
    pub fn settings(&self) -> Vec<Setting> {
        let counts = BTreeSet::from_iter(self.of(Side::Read).map(|series| series.case.threads));
        MODELS
            .iter()
            .flat_map(|model| counts.iter().map(|&threads| (model.name, threads)))
            .collect()
    }

    pub fn of(&self, side: Side) -> impl Iterator<Item = &Series> {
        self.series.iter().filter(move |series| series.side == side)
    }

    pub fn find(&self, side: Side, case: &Case) -> Option<&Series> {
        self.of(side).find(|series| series.case == *case)
    }

    /// The speed of `side` over that of `other`, in every case that has both.
    pub fn ratios(&self, side: Side, other: Side) -> Vec<Ratio<'_>> {
        self.of(side).filter_map(|own| self.ratio(own, self.find(other, &own.case)?)).collect()
    }

    /// Shares of the FMA peak. Plain floats have `f32` activations anyway.
    pub fn float_shares(&self) -> Vec<Ratio<'_>> {
        let mut plain = self.ratios(Side::Ours, Side::FmaPeak);
        plain.retain(|ratio| ratio.subject.activations == "f32");
        [self.ratios(Side::OursInF32, Side::FmaPeak), plain].concat()
    }

    pub fn int8_shares(&self) -> Vec<Ratio<'_>> {
        let mut all = self.ratios(Side::Ours, Side::Int8Peak);
        all.retain(|ratio| ratio.subject.activations == "i8");
        all
    }

    /// The speed of `side` on two threads over that on one, for a prompt.
    pub fn scaling(&self, side: Side) -> Vec<Ratio<'_>> {
        let two = self.of(side).filter(|two| (two.case.m, two.case.threads) == (PROMPT, 2));
        two.filter_map(|two| {
            self.ratio(two, self.find(side, &Case { threads: 1, ..two.case.clone() })?)
        })
        .collect()
    }

    /// Our speed over ours with the next fewer threads.
    pub fn over_fewer_threads(&self) -> Vec<Ratio<'_>> {
        let fewer = |own: &Series| {
            let with = |threads| self.find(Side::Ours, &Case { threads, ..own.case.clone() });
            (1..own.case.threads).rev().find_map(with)
        };
        self.of(Side::Ours).filter_map(|own| self.ratio(own, fewer(own)?)).collect()
    }

    /// Our speed over that of `other`.
    pub fn over(&self, other: Side, case: &Case) -> Option<f64> {
        Some(self.find(Side::Ours, case)?.speed_over(self.find(other, case)?, None))
    }

    pub fn error(&self, side: Side, case: &Case) -> Option<f64> {
        self.find(side, case)?.notes.error
    }

    fn ratio<'a>(&'a self, own: &'a Series, other: &Series) -> Option<Ratio<'a>> {
        let subject = self.subjects.iter().find(|subject| subject.name == own.case.subject)?;
        Some(Ratio { subject, case: &own.case, value: own.speed_over(other, None) })
    }
}

/// The value of one case among `ratios`.
pub fn pick(ratios: &[Ratio], subject: &Subject, setting: Setting, m: usize) -> Option<f64> {
    ratios.iter().find(|ratio| ratio.case.is(subject, setting, m)).map(|ratio| ratio.value)
}

pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let logarithms = Vec::from_iter(values.into_iter().map(f64::ln));
    (!logarithms.is_empty())
        .then(|| (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp())
}

pub fn title((model, threads): Setting) -> String {
    format!("{model}, {threads} thread{}", if threads == 1 { "" } else { "s" })
}

impl Case {
    pub fn is(&self, subject: &Subject, setting: Setting, m: usize) -> bool {
        self.subject == subject.name && (&*self.model, self.threads) == setting && self.m == m
    }
}
