//! Several matrices at once, gated products and experts: the seeded cases of `nibblesmith verify`,
//! and the launchers' public calls.

use std::ops::Range;

use nibblesmith_check::gpu::Device;
use nibblesmith_check::gpu::engines::{self, KINDS};
use nibblesmith_check::seeds;

use crate::{browser, cuda, wgsl};

fn check_seeded(device: &mut impl Device, usual: Range<usize>) {
    for seed in seeds(usual.start as u64..usual.end as u64) {
        engines::check(device, seed as usize).unwrap_or_else(|error| panic!("{error:#}"));
    }
}

#[test]
fn seeded_cases_on_cuda() {
    let Some(mut gpu) = cuda::open() else { return };
    check_seeded(&mut gpu, 0..KINDS);
}

#[test]
fn seeded_cases_in_wgsl() {
    let Some(mut gpu) = wgsl::open() else { return };
    check_seeded(&mut gpu, KINDS..2 * KINDS);
}

#[test]
#[ignore = "long"]
fn seeded_cases_in_a_browser() {
    let Some(mut browser) = browser::open() else { return };
    check_seeded(&mut browser, 0..KINDS);
}
