//! The nearest levels whose codes have the parities that a scheme demands.
//!
//! Each weight finds its nearest level with an even code, and its nearest with an odd one. Where the
//! nearer ones make a wrong parity, the weight that loses least takes its other.

use nibblesmith_dsl::gcd;
use nibblesmith_dsl::ir::encoding::{CodeWriter, Encoding, Parity};

use super::lanes::{Floats, Words, each, for_lanes, select};
use super::steps::{Steps, level};
use crate::Result;
use crate::sys::error::ensure;
use crate::sys::vectors::Vectors;

pub(super) struct ParitySearch {
    /// The weights that share all their parameters. Each such run has the same parities.
    pub span: usize,
    /// The parities of a span. In place of its mask, each weight has the place of that in `classes`.
    parities: Vec<Parity>,
    /// The weights of a span that no parity binds.
    free: Vec<usize>,
    /// For each mask, the levels whose codes are even under it, and those that are odd.
    classes: Vec<[Steps; 2]>,
}

fn of(encoding: &Encoding) -> Option<(&[Parity], usize)> {
    let CodeWriter::WithParities(all) = &encoding.writer else { return None };
    let span = encoding.parameters.iter().map(|it| it.group).fold(encoding.block, gcd);
    Some((&all[..], span)).filter(|_| !all.is_empty())
}

/// The parities that start in the span from `first` on, counted from there.
fn in_span(all: &[Parity], first: usize, span: usize) -> Vec<Parity> {
    let own = all.iter().filter(|parity| (first..first + span).contains(&parity.masks[0].0));
    let moved = |Parity { masks, remainder }: &Parity| Parity {
        masks: masks.iter().map(|&(weight, mask)| (weight - first, mask)).collect(),
        remainder: *remainder,
    };
    own.map(moved).collect()
}

/// Checks that the scheme `name` can be quantized to its parities, if it has any.
pub(super) fn check(name: &str, encoding: &Encoding) -> Result<()> {
    let Some((all, span)) = of(encoding) else { return Ok(()) };
    let (first, mut is_bound) = (in_span(all, 0, span), vec![false; span]);
    let masks = first.iter().flat_map(|parity| &parity.masks);
    let mut binds =
        |weight: usize| weight < span && !std::mem::replace(&mut is_bound[weight], true);
    ensure!(
        masks.clone().all(|&(weight, _)| binds(weight))
            && (0..encoding.block).step_by(span).all(|start| in_span(all, start, span) == first),
        "the exclusive ors of {name} bind its codes; to be quantized, each weight must be in at most \
         one parity, and each group must have the same parities, within itself"
    );
    let is_odd = |mask: u32| {
        encoding.levels.patterns.iter().map(move |code| (code & mask).count_ones() % 2 == 1)
    };
    ensure!(
        masks.into_iter().all(|&(_, mask)| is_odd(mask).any(|it| it) && !is_odd(mask).all(|it| it)),
        "the codes that {name} may write cannot change a parity that its exclusive ors demand"
    );
    Ok(())
}

impl ParitySearch {
    pub fn new(encoding: &Encoding) -> Option<Self> {
        let (all, span) = of(encoding)?;
        let (mut parities, mut free) = (in_span(all, 0, span), Vec::from_iter(0..span));
        let mut masks = Vec::new();
        for (weight, mask) in parities.iter_mut().flat_map(|parity| &mut parity.masks) {
            free.retain(|other| other != weight);
            if !masks.contains(mask) {
                masks.push(*mask);
            }
            *mask = masks.iter().take_while(|known| *known != mask).count() as u32;
        }
        let classes = masks.iter().map(|mask| {
            [0, 1].map(|odd| {
                Steps::new(&encoding.levels, |code| (code & mask).count_ones() % 2 == odd)
            })
        });
        Some(Self { span, parities, free, classes: classes.collect() })
    }

    /// Replaces a span of weights, in units of their scale, with their coded levels.
    #[inline(never)]
    pub fn round(
        &self,
        vectors: Vectors,
        all: &Steps,
        importance: Option<&[Floats]>,
        weights: &mut [Floats],
    ) {
        vectors.run_up_to_avx2(
            #[inline(always)]
            || self.round_inline(all, importance, weights),
        );
    }

    #[inline(always)]
    fn round_inline(&self, all: &Steps, importance: Option<&[Floats]>, weights: &mut [Floats]) {
        for &weight in &self.free {
            weights[weight] = all.coded(&weights[weight]);
        }
        for Parity { masks, remainder } in &self.parities {
            let (mut is_wrong, mut least) =
                (Words::splat(*remainder), Floats::splat(f32::INFINITY));
            let (mut cheapest, mut instead) = (Words::default(), Floats::default());
            for (index, &(weight, class)) in masks.iter().enumerate() {
                let (exact, [even, odd]) = (weights[weight], &self.classes[class as usize]);
                let (even, odd) = (even.coded(&exact), odd.coded(&exact));
                let counts = importance.map_or(Floats::splat(1.0), |all| all[weight]);
                for_lanes!(l => {
                    let (a, b) = (level(even[l]), level(odd[l]));
                    // The squared miss of the odd level, less that of the even one.
                    let more = (a - b) * (2.0 * exact[l] - a - b);
                    let (is_odd, cost) = (more < 0.0, counts[l] * more.abs());
                    let is_cheaper = (index == 0) | (cost < least[l]);
                    weights[weight][l] = select(is_odd, odd[l], even[l]);
                    is_wrong[l] ^= u32::from(is_odd);
                    least[l] = select(is_cheaper, cost, least[l]);
                    cheapest[l] = select(is_cheaper, weight as u32, cheapest[l]);
                    instead[l] = select(is_cheaper, select(is_odd, even[l], odd[l]), instead[l]);
                });
            }
            for &(weight, _) in masks {
                let own = &mut weights[weight];
                *own = each!(l => select((is_wrong[l] == 1) & (cheapest[l] == weight as u32), instead[l], own[l]));
            }
        }
    }
}
