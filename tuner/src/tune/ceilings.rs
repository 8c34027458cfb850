//! What a device can do at most, measured briefly for the roofline.

use anyhow::Result;

use crate::base::lists::distinct;
use crate::base::machine::clock;
use crate::db::store::Store;
use crate::target::backend::Toolchain;
use crate::target::case::Case;

/// Stores the ceilings of each set and thread count of `cases`, as far as the deadline allows.
/// Returns the GB/s at which the device copies, if that is its memory's ceiling.
pub fn measure(
    store: &mut Store,
    cases: &[Case],
    weight_mib: u64,
    toolchain: &Toolchain,
) -> Result<Option<f64>> {
    let (backends, mut memory) = (distinct(cases.iter().map(|case| case.backend)), None);
    for threads in distinct(cases.iter().map(|case| case.threads)) {
        memory = backends[0].memory_ceiling(threads, weight_mib, toolchain)?;
        for backend in &backends {
            let peaks =
                clock::time_left().map_or(Vec::new(), |_| backend.peaks(threads, toolchain));
            store.add_ceilings(&backend.set_name(), threads, peaks.into_iter().chain(memory))?;
        }
    }
    Ok(memory.filter(|(resource, _)| *resource == "copy").map(|(_, rate)| rate))
}
