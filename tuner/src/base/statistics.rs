//! Summaries of timings that a few disturbed samples do not move.

/// Microseconds a call, over some samples.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub samples: usize,
    pub median: f64,
    pub best: f64,
    /// The interquartile range.
    pub spread: f64,
}

impl Summary {
    /// `samples` is not empty.
    pub fn of(samples: &[f64]) -> Self {
        Self {
            samples: samples.len(),
            median: median(samples),
            best: quantile(samples, 0.0),
            spread: quantile(samples, 0.75) - quantile(samples, 0.25),
        }
    }
}

/// `None` if there are no values.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, count), it| (sum + it, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// Of two middle values the lesser, since a disturbance only ever adds time.
pub fn lower_median(values: &[f64]) -> f64 {
    sorted(values)[(values.len() - 1) / 2]
}

/// A value that the true median exceeds with a chance of about 3% or less, whatever the
/// distribution. It takes five values or more.
pub fn median_upper_bound(values: &[f64]) -> f64 {
    let count = values.len() as f64;
    let rank = (count / 2.0 + count.sqrt() + 0.5).ceil() as usize;
    sorted(values)[rank.min(values.len()) - 1]
}

fn quantile(values: &[f64], fraction: f64) -> f64 {
    let values = sorted(values);
    let at = fraction * (values.len() - 1) as f64;
    let (below, above) = (values[at.floor() as usize], values[at.ceil() as usize]);
    below + (above - below) * at.fract()
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        let summary = Summary::of(&[4.0, 1.0, 900.0, 3.0, 2.0]);
        assert_eq!((summary.best, summary.median, summary.spread), (1.0, 3.0, 2.0));
    }

    #[test]
    fn the_bound_nears_the_median_as_samples_grow() {
        let bound = |count: u32| median_upper_bound(&Vec::from_iter((1..=count).map(f64::from)));
        assert_eq!([bound(5), bound(20), bound(100)], [5.0, 15.0, 61.0]);
    }
}
