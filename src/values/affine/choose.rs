//! Scales and zero points from the range of the data.

use crate::Result;
use crate::sys::error::ensure;
use crate::sys::memory;

/// How [`Affine::choose`](super::Affine::choose) turns the range of a block into its parameters.
///
/// `lo <= 0 <= hi` is that range, `peak` its largest magnitude, and `qmin..=qmax` the range of the
/// codes. The arithmetic is PyTorch's: in `f32`, with ties to even. `ε` is [`f32::EPSILON`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// `scale = max((hi - lo) / (qmax - qmin), ε)`, and `lo` gets the code `qmin`.
    MinMax,
    /// The same scale. The zero point is worked out from whichever end of the range loses less to
    /// rounding, as in PyTorch's asymmetric choice per token.
    MinMaxNudged,
    /// `scale = max(peak / ((qmax - qmin) / 2), ε)`. The zero point is 0, or for unsigned codes the
    /// middle of their range.
    Symmetric,
    /// `scale = max(peak, 1e-5) / qmax`, and the zero point is 0.
    AbsMax,
}

impl Method {
    /// The scales and the zero points for blocks with these `ranges`.
    pub(crate) fn parameters(
        self,
        ranges: &[[f32; 2]],
        codes: [i64; 2],
    ) -> Result<(Vec<f32>, Vec<i64>)> {
        let [least, greatest] = codes;
        ensure!(
            greatest > 0 || matches!(self, Self::MinMax | Self::MinMaxNudged),
            "{self:?} needs codes above 0, but the range is {least}..={greatest}"
        );
        let mut scales = memory::reserved(ranges.len(), "the scales")?;
        let mut zero_points = memory::reserved(ranges.len(), "the zero points")?;
        for (at, &[lo, hi]) in ranges.iter().enumerate() {
            let (scale, zero_point) = self.apply([lo, hi], codes);
            ensure!(
                scale.is_finite(),
                "block {at} spans {lo:?} to {hi:?}, so its scale is {scale}"
            );
            scales.push(scale);
            zero_points.push(zero_point);
        }
        Ok((scales, zero_points))
    }

    fn apply(self, [lo, hi]: [f32; 2], [least, greatest]: [i64; 2]) -> (f32, i64) {
        let (qmin, qmax, span) = (least as f32, greatest as f32, (greatest - least) as f32);
        let (peak, spanning) = (hi.max(-lo), ((hi - lo) / span).max(f32::EPSILON));
        let code = |value: f32| (value.round_ties_even() as i64).clamp(least, greatest);
        match self {
            Self::MinMax => (spanning, code(qmin - (lo / spanning).round_ties_even())),
            Self::MinMaxNudged => {
                let (lo, hi) = (lo / spanning, hi / spanning);
                let from_below = (qmin + lo) + (qmax + hi) > 0.0;
                (spanning, code(if from_below { qmin - lo } else { qmax - hi }))
            }
            Self::Symmetric => {
                let middle = if least < 0 { 0 } else { (least + greatest + 1) / 2 };
                ((peak / (span / 2.0)).max(f32::EPSILON), middle)
            }
            Self::AbsMax => (peak.max(1e-5) / qmax, 0),
        }
    }
}
