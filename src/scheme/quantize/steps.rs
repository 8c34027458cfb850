//! The nearest of some uneven levels.

use nibblesmith_dsl::ir::encoding::Table;

use super::lanes::{Floats, ROUNDER, each, greater, lesser, select};

/// Up to this many levels, comparing all lanes with each is faster than a search in each lane.
const MAX_SCANNED: usize = 32;

/// More levels than this are found by their place, if they are integers that a byte spans.
const MAX_UNPLACED: usize = 16;
const PLACES: usize = 512;

pub(super) struct Steps {
    /// In rising order.
    levels: Vec<f32>,
    /// Each level with its code in place of its lowest byte, so that one look-up gives both.
    /// The 16 bits that remain of the level are enough to judge the loss by.
    pub coded_levels: Vec<f32>,
    /// Halfway between each level and the next.
    borders: Vec<f32>,
    /// The coded level for each half of a unit from the least level on. Integers have no border within one.
    by_place: Option<Box<[f32; PLACES]>>,
}

impl Steps {
    /// The levels of `table` whose codes are wanted. There is at least one.
    pub fn new(table: &Table, is_wanted: impl Fn(u32) -> bool) -> Self {
        let entries =
            table.values.iter().zip(&table.patterns).filter(|(_, code)| is_wanted(**code));
        let coded = |(&level, &code): (&f32, &u32)| {
            (level, f32::from_bits(level.to_bits() & !0xff | code & 0xff))
        };
        let (levels, coded_levels): (Vec<f32>, Vec<f32>) = entries.map(coded).unzip();
        let borders: Vec<f32> =
            levels.windows(2).map(|pair| 0.5 * pair[0] + 0.5 * pair[1]).collect();
        let is_placed =
            |level: &f32| level.fract() == 0.0 && level.abs() < 256.0 && level - levels[0] < 256.0;
        let by_place = (levels.len() > MAX_UNPLACED && levels.iter().all(is_placed)).then(|| {
            let middle = |place: usize| levels[0] + 0.5 * place as f32 - 0.25;
            Box::new(std::array::from_fn(|place| {
                coded_levels[borders.partition_point(|&border| middle(place) > border)]
            }))
        });
        Self { levels, coded_levels, borders, by_place }
    }

    /// The nearest of the levels from the `first` on.
    #[inline(always)]
    pub fn nearest(&self, first: usize, exact: &Floats) -> Floats {
        if self.by_place.is_some() {
            let coded = self.coded(exact);
            return each!(l => level(coded[l]));
        }
        look_up(&self.borders[first..], exact, &self.levels[first..])
    }

    /// The nearest level, with its code.
    #[inline(always)]
    pub fn coded(&self, exact: &Floats) -> Floats {
        let Some(table) = &self.by_place else {
            return look_up(&self.borders, exact, &self.coded_levels);
        };
        let (start, last) = (0.5 - 2.0 * self.levels[0], (PLACES - 1) as f32);
        let places = each!(l => lesser(greater(2.0 * exact[l] + start, 0.0), last) + ROUNDER);
        each!(l => table[places[l].to_bits() as usize % PLACES])
    }
}

/// A coded level without its code.
#[inline(always)]
pub(super) fn level(coded: f32) -> f32 {
    f32::from_bits(coded.to_bits() & !0xff)
}

/// The entry of `results` for the level that is nearest in each lane.
#[inline(always)]
fn look_up(borders: &[f32], exact: &Floats, results: &[f32]) -> Floats {
    if results.len() > MAX_SCANNED {
        return search(borders, *exact, results);
    }
    let mut nearest = Floats::splat(results[0]);
    for (&border, &result) in borders.iter().zip(&results[1..]) {
        nearest = each!(l => select(exact[l] > border, result, nearest[l]));
    }
    nearest
}

#[inline(never)]
fn search(borders: &[f32], exact: Floats, results: &[f32]) -> Floats {
    each!(l => results[borders.partition_point(|&border| exact[l] > border)])
}
