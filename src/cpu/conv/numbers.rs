//! Weights as plain numbers, for the methods that have tiles of their own.

use nibblesmith_dsl::ir::conv::{Filter, Integers, Walk, positions};

use crate::Result;
use crate::sys::memory;

pub(super) enum Numbers {
    Floats(Vec<f32>),
    Integers(Integers),
}

/// What is packed for each set of taps that a phase can have.
#[derive(Clone)]
pub(super) struct Sets<T> {
    /// Row-major, and then an entry for phases without taps.
    parts: Vec<T>,
    counts: [usize; 3],
}

impl<T> Sets<T> {
    /// `pack` gets the columns of the weights that a set has, in the order of a patch.
    pub fn new(
        filter: &Filter,
        channels_last: bool,
        mut pack: impl FnMut(&[usize]) -> Result<T>,
    ) -> Result<Self> {
        let counts = filter.sets();
        let sets = positions(counts).map(|set| columns(filter, set, channels_last));
        let parts = sets.chain([Ok(Vec::new())]).map(|columns| pack(&columns?));
        Ok(Self { parts: memory::try_collect(parts, "packed weights")?, counts })
    }

    pub fn of(&self, walks: &[Walk; 3]) -> &T {
        let index = (0..3).fold(0, |index, at| index * self.counts[at] + walks[at].set);
        let is_empty = walks.iter().any(|walk| walk.taps == 0);
        &self.parts[if is_empty { self.parts.len() - 1 } else { index }]
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.parts.iter()
    }
}

/// The columns of a set of taps, in the order of a patch: `[tap, channel]` or `[channel, tap]`.
pub(super) fn columns(filter: &Filter, set: [usize; 3], channels_last: bool) -> Result<Vec<usize>> {
    let what = "the order of a patch";
    let lists = [0, 1, 2].map(|axis| filter.taps_of(axis, set[axis]));
    let taps = positions(lists.each_ref().map(Vec::len));
    let taps = taps.map(|index| Ok([0, 1, 2].map(|axis| lists[axis][index[axis]])));
    let taps = memory::try_collect(taps, what)?;
    let channels = filter.group_inputs;
    let column = |at: usize| match channels_last {
        true => filter.column(at % channels, taps[at / channels]),
        false => filter.column(at / taps.len(), taps[at % taps.len()]),
    };
    memory::collect((0..channels * taps.len()).map(column), what)
}
