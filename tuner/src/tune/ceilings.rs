//! What a device can do at most, measured briefly for the roofline.

use anyhow::Result;

use crate::base::console;
use crate::base::lists::distinct;
use crate::base::machine::{self, clock};
use crate::db::store::Store;
use crate::target::case::Case;
use crate::target::gpu::{Cubins, Gpu};
use crate::target::hardware::Set;
use crate::target::roofline::bandwidth;
#[cfg(target_arch = "x86_64")]
use crate::target::roofline::peak;
use crate::target::worker::Worker;

/// With less to read, a thread's pass is too short to time.
const MIN_MIB_A_THREAD: u64 = 16;
/// How fast a slow machine gets through filling a buffer and reading it in every way.
const BYTES_A_SECOND: f64 = 5e8;

/// Stores the CPU's ceilings for each setting of `cases`. Memory is no limit to one hot copy of
/// the weights, so with a `weight_mib` of 0 it is not measured. Nor is what would pass the deadline.
pub fn measure_cpu(store: &mut Store, cases: &[Case], weight_mib: u64) -> Result<()> {
    let (sets, counts) = (
        distinct(cases.iter().map(|case| case.set)),
        distinct(cases.iter().map(|case| case.threads)),
    );
    for threads in counts {
        let read = (weight_mib > 0).then(|| read_bandwidth(threads)).flatten();
        for &set in sets.iter().take_while(|_| clock::time_left().is_ok()) {
            let ceilings = peaks(set, threads).into_iter().chain(read.map(|read| ("read", read)));
            store.add_ceilings(&set.name(), threads, ceilings)?;
        }
    }
    Ok(())
}

/// Stores a GPU's copy bandwidth for each setting of `cases`, and returns it in GB/s.
pub fn measure_gpu(
    store: &mut Store,
    cases: &[Case],
    gpu: &Gpu,
    cubins: Option<&Cubins>,
) -> Result<f64> {
    gpu.require_memory("measuring the copy bandwidth", 2 * gpu.copy_bytes() as u64)?;
    let copy = Worker::for_gpu(gpu, cubins).copy_bandwidth(gpu.copy_bytes())?;
    for (set, threads) in distinct(cases.iter().map(|case| (case.set, case.threads))) {
        store.add_ceilings(&set.name(), threads, [("copy", copy)])?;
    }
    Ok(copy)
}

fn read_bandwidth(threads: usize) -> Option<f64> {
    let wanted = machine::uncached_weight_mib().max(MIN_MIB_A_THREAD * threads as u64) << 20;
    let bytes = wanted.min(machine::memory().map_or(u64::MAX, |all| all / 4));
    if clock::time_left().ok()?.as_secs_f64() < bytes as f64 / BYTES_A_SECOND {
        return None;
    }
    let warn = |error: &_| {
        console::note(format_args!("warning: cannot measure the memory's bandwidth: {error}"))
    };
    Some(bandwidth::Memory::new(bytes as usize).inspect_err(warn).ok()?.fastest(threads, 1).1)
}

#[cfg(target_arch = "x86_64")]
fn peaks(set: Set, threads: usize) -> Vec<(&'static str, f64)> {
    let Set::Cpu(isa) = set else { return Vec::new() };
    let speeds = peak::Peak::of(isa).into_iter().flatten().map(|peak| peak.gflops(threads));
    ["i8", "f32"].into_iter().zip(speeds).collect()
}

/// No roof is better than one that is too low, as a loop in plain Rust would give.
#[cfg(not(target_arch = "x86_64"))]
fn peaks(_: Set, _: usize) -> Vec<(&'static str, f64)> {
    Vec::new()
}
