//! The product that IREE's reassociation was made for: u4 weights with float zero points.

use std::ffi::OsStr;

use nibblesmith::formats::Grouped;
use nibblesmith::{Context, Kernel};

use crate::peers::Peers;
use crate::{Result, U4F32, U4I16, median, seconds};

pub const N: usize = 11008;
pub const K: usize = 4096;
pub const GROUP: usize = 128;

pub struct Comparison {
    pub version: String,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub m: usize,
    /// IREE in `f32` and reassociated, then our `f32` and `i16`.
    pub seconds: [f64; 4],
    /// How much faster `i16` is than the faster of IREE's forms, and than our `f32`.
    pub ratios: [f64; 2],
}

pub fn measure(python: &OsStr, rounds: usize) -> Result<Comparison> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut codes = vec![0; N * K / 2];
    rng.fill(&mut codes);
    let mut floats = |len| Vec::from_iter((0..len).map(|_| rng.f32()));
    let [scales, zero_points] = [(); 2].map(|()| floats(N * K / GROUP));
    let (scales, zero_points) = (scales[..].into(), zero_points[..].into());
    let weights = Grouped { width: 4, group: GROUP, codes: &codes, scales, zero_points };
    let (float, wide) = (U4F32::pack(weights, [N, K])?, U4I16::pack(weights, [N, K])?);

    let mut iree = Peers::start(python, "modes/iree_peer.py", 1)?;
    let (mut context, mut rows) = (Context::with_threads(1)?, Vec::new());
    for m in [1, 32] {
        iree.ask(&format!("{m} {N} {K} {GROUP}"))?;
        let (x, mut y, mut times) = (floats(m * K), vec![0.0; m * N], Vec::new());
        let mut ours = |w| seconds(|| Ok(context.matmul(w, &x, &mut y)?));
        for _ in 0..rounds {
            let theirs = iree.ask("run")?;
            times.push([theirs[0], theirs[1], ours(&float)?, ours(&wide)?]);
        }
        let ratios = [
            median(times.iter().map(|time| time[0].min(time[1]) / time[3])),
            median(times.iter().map(|time| time[2] / time[3])),
        ];
        let seconds = [0, 1, 2, 3].map(|side| median(times.iter().map(|time| time[side])));
        rows.push(Row { m, seconds, ratios });
    }
    Ok(Comparison { version: iree.versions, rows })
}
