//! Chooses one option for each matrix, to lose the least within a size and a time.
//!
//! That is a knapsack problem with two limits. Bytes and time each get a price, at which every
//! matrix takes its own best option; the prices are the lowest that keep the limits.

use std::ops::Add;

/// Halvings of the range of a price's logarithm.
const STEPS: usize = 40;
/// Prices lie within this factor of 1, either way.
const PRICE_RANGE: f64 = 1e30;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub loss: f64,
    pub bytes: f64,
    pub microseconds: f64,
}

/// Either may be infinite.
#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: f64,
    pub microseconds: f64,
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            loss: self.loss + other.loss,
            bytes: self.bytes + other.bytes,
            microseconds: self.microseconds + other.microseconds,
        }
    }
}

impl Limits {
    fn admit(&self, cost: Cost) -> bool {
        cost.bytes <= self.bytes && cost.microseconds <= self.microseconds
    }
}

/// The options of each matrix. Each has at least one.
pub type Options<'a> = &'a [Vec<Cost>];

pub fn total(options: Options, choice: &[usize]) -> Cost {
    options.iter().zip(choice).map(|(all, at)| all[*at]).fold(Cost::default(), Add::add)
}

/// An index into each matrix's options. `None` if no mix was found within the limits.
pub fn choose(options: Options, limits: Limits) -> Option<Vec<usize>> {
    search(options, limits).or_else(|| {
        // Prices can step over the few mixes that keep two tight limits.
        let choice = fastest(options, limits.bytes)?;
        limits.admit(total(options, &choice)).then(|| spend_the_rest(options, limits, choice))
    })
}

fn search(options: Options, limits: Limits) -> Option<Vec<usize>> {
    // Prices leave a gap as large as a step of the largest matrix, which may be a fifth of the
    // model. So each of its options is tried.
    let size = |at: &usize| options[*at].iter().map(|it| it.bytes).fold(0.0, f64::max);
    let largest = (0..options.len()).max_by(|a, b| size(a).total_cmp(&size(b)))?;
    let mut fixed = options.to_vec();
    let mixes = options[largest].iter().enumerate().filter_map(|(index, option)| {
        fixed[largest] = vec![*option];
        let mut choice = by_prices(&fixed, limits)?;
        choice[largest] = index;
        Some(spend_the_rest(options, limits, choice))
    });
    mixes.min_by(|a, b| total(options, a).loss.total_cmp(&total(options, b).loss))
}

/// The mix that takes the least time within a size, if any is that small.
pub fn fastest(options: Options, bytes: f64) -> Option<Vec<usize>> {
    let as_loss =
        |all: &Vec<Cost>| all.iter().map(|it| Cost { loss: it.microseconds, ..*it }).collect();
    search(
        &Vec::from_iter(options.iter().map(as_loss)),
        Limits { bytes, microseconds: f64::INFINITY },
    )
}

/// Quicker than [`choose`], but it may leave some of the limits unused.
pub fn by_prices(options: Options, limits: Limits) -> Option<Vec<usize>> {
    let at_prices = |per_byte: f64, per_microsecond: f64| {
        let price = |it: &Cost| it.loss + per_byte * it.bytes + per_microsecond * it.microseconds;
        let best = |all: &Vec<Cost>| {
            (0..all.len()).min_by(|a, b| price(&all[*a]).total_cmp(&price(&all[*b])))
        };
        Vec::from_iter(options.iter().filter_map(best))
    };
    let within_size = |per_microsecond: f64| {
        lowest_price(|per_byte| {
            // Bytes must be able to outbid time.
            let choice = at_prices(per_byte * (1.0 + per_microsecond), per_microsecond);
            (total(options, &choice).bytes <= limits.bytes).then_some(choice)
        })
    };
    lowest_price(|price| within_size(price).filter(|choice| limits.admit(total(options, choice))))
}

/// What `attempt` gives at the lowest price at which it succeeds.
fn lowest_price(attempt: impl Fn(f64) -> Option<Vec<usize>>) -> Option<Vec<usize>> {
    if let Some(free) = attempt(0.0) {
        return Some(free);
    }
    let (mut low, mut high, mut best) = (1.0 / PRICE_RANGE, PRICE_RANGE, attempt(PRICE_RANGE)?);
    for _ in 0..STEPS {
        let price = (low * high).sqrt();
        match attempt(price) {
            Some(choice) => (high, best) = (price, choice),
            None => low = price,
        }
    }
    Some(best)
}

/// Makes the change that gains the most for its bytes, for as long as one fits.
fn spend_the_rest(options: Options, limits: Limits, mut choice: Vec<usize>) -> Vec<usize> {
    loop {
        let (sum, mut best) = (total(options, &choice), None);
        for (matrix, all) in options.iter().enumerate() {
            let now = all[choice[matrix]];
            for (index, other) in all.iter().enumerate().filter(|(_, it)| it.loss < now.loss) {
                let (bytes, time) =
                    (other.bytes - now.bytes, other.microseconds - now.microseconds);
                let gain = (now.loss - other.loss) / bytes.max(1.0);
                if limits.admit(sum + Cost { loss: 0.0, bytes, microseconds: time })
                    && best.is_none_or(|(most, _, _)| gain > most)
                {
                    best = Some((gain, matrix, index));
                }
            }
        }
        let Some((_, matrix, index)) = best else { return choice };
        choice[matrix] = index;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Six matrices, one of them large, each with four widths whose times are not in order.
    fn problem(random: &mut fastrand::Rng) -> Vec<Vec<Cost>> {
        let mut matrix = |size: f64| {
            let worth = size * (0.1 + random.f64()).powi(3);
            let option = |bits: f64| Cost {
                loss: worth * 0.25f64.powf(bits),
                bytes: size * bits,
                microseconds: size * bits * (0.5 + random.f64()),
            };
            [3.0, 4.0, 5.0, 6.0].map(option).to_vec()
        };
        [100.0, 100.0, 800.0, 200.0, 100.0, 200.0].map(&mut matrix).into()
    }

    #[test]
    fn a_mix_keeps_its_limits_and_is_near_the_best_of_all() {
        let (mut random, mut ratios) = (fastrand::Rng::with_seed(0), Vec::new());
        for round in 0..24 {
            let options = problem(&mut random);
            let bytes = 1500.0 * (3.5 + 2.0 * random.f64());
            let limits = Limits { bytes, microseconds: [f64::INFINITY, bytes][round % 2] };
            let every = (0..4096).map(|code| [0, 2, 4, 6, 8, 10].map(|shift| code >> shift & 3));
            let admitted = every.map(|it| total(&options, &it)).filter(|it| limits.admit(*it));
            let best = admitted.map(|it| it.loss).reduce(f64::min);
            let found = choose(&options, limits).map(|choice| total(&options, &choice));
            assert_eq!(found.is_some(), best.is_some(), "round {round}");
            assert!(found.is_none_or(|cost| limits.admit(cost)));
            ratios.extend(found.zip(best).map(|(found, best)| found.loss / best));
        }
        let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
        assert!(ratios.len() > 12 && mean < 1.03, "{ratios:?}");
    }

    #[test]
    fn no_mix_is_smaller_than_the_smallest_options() {
        let options = problem(&mut fastrand::Rng::with_seed(1));
        let within = |bytes| choose(&options, Limits { bytes, microseconds: f64::INFINITY });
        assert_eq!([within(4499.0), within(4500.0)], [None, Some(vec![0; 6])]);
    }
}
