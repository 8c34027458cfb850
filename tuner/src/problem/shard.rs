//! One of several parts of a search, which may run on different machines.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::str::FromStr;

use super::variant::Variant;

#[derive(Clone, Copy)]
pub struct Shard {
    /// Which shard this is, counted from 1.
    index: usize,
    count: usize,
}

impl Shard {
    /// The default, which comes first and is every shard's yardstick, and this shard's part of
    /// the others. Whole tiles are dealt out, so that the compiling is divided too.
    pub fn part(self, candidates: &[Variant]) -> Vec<Variant> {
        let tiles = BTreeSet::from_iter(candidates[1..].iter().map(|variant| variant.tile()));
        let own = BTreeSet::from_iter(tiles.into_iter().skip(self.index - 1).step_by(self.count));
        let others = candidates[1..].iter().filter(|variant| own.contains(&variant.tile()));
        candidates[..1].iter().chain(others).copied().collect()
    }
}

impl Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (index, count) = text.split_once('/')?;
            let (index, count) = (index.trim().parse().ok()?, count.trim().parse().ok()?);
            (1..=count).contains(&index).then_some(Self { index, count })
        };
        parse().ok_or("write I/N with I from 1 to N, such as 2/8")
    }
}
