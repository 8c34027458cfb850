//! What the times of similar problems suggest about this one.

use std::collections::BTreeMap;

use crate::problem::shape::Shape;
use crate::problem::variant::Variant;

/// Each variant's likely ratio to the baseline.
pub type Hints = BTreeMap<Variant, f64>;

/// What makes two problems of one instruction set and mode alike.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub microarchitecture: String,
    pub device: String,
    pub fingerprint: String,
    pub shape: Shape,
    pub threads: usize,
}

/// Another search, with each variant's ratio to its baseline.
pub struct Precedent {
    pub setting: Setting,
    pub ratios: BTreeMap<Variant, f64>,
}

impl Setting {
    /// 1 for the same problem, and less for any other. M decides most about a tile.
    fn likeness(&self, other: &Self) -> f64 {
        let apart = |a: usize, b: usize| a.max(b).max(1) as f64 / a.min(b).max(1) as f64;
        let unless = |is_same: bool, factor: f64| if is_same { 1.0 } else { factor };
        let (ours, theirs) = (self.shape, other.shape);
        let distance = apart(ours.m, theirs.m).powi(3)
            * apart(ours.n, theirs.n)
            * apart(ours.k, theirs.k)
            * apart(self.threads, other.threads)
            * unless(self.fingerprint == other.fingerprint, 16.0)
            * unless(self.device == other.device, 2.0)
            * unless(self.microarchitecture == other.microarchitecture, 16.0);
        1.0 / distance
    }
}

/// The geometric mean of each variant's ratios, weighted by likeness.
pub fn gather<'a>(
    setting: &Setting,
    baseline: Variant,
    precedents: impl IntoIterator<Item = &'a Precedent>,
) -> Hints {
    let mut sums: BTreeMap<Variant, (f64, f64)> = BTreeMap::new();
    for precedent in precedents {
        // Without our baseline among them, its ratios are on another scale, and count for little.
        let (scale, trust) = precedent.ratios.get(&baseline).map_or((1.0, 0.1), |own| (*own, 1.0));
        let weight = trust * setting.likeness(&precedent.setting);
        for (variant, ratio) in &precedent.ratios {
            let (sum, weights) = sums.entry(*variant).or_default();
            *sum += weight * (ratio / scale).ln();
            *weights += weight;
        }
    }
    sums.into_iter().map(|(variant, (sum, weights))| (variant, (sum / weights).exp())).collect()
}
