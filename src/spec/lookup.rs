//! The entries of lock files that concern one kernel, on any back end.

use nibblesmith_dsl::lock::{Device, Entry, Lock};

/// One kernel's entries for devices of this one's design, each with a rank that is lower for an
/// earlier lock file, and then for this very device.
pub(crate) fn related<'a>(
    locks: &'a [&Lock],
    device: &'a Device,
    fingerprint: &'a str,
) -> impl Iterator<Item = (usize, &'a Entry)> {
    let devices = locks.iter().enumerate().flat_map(|(order, lock)| {
        lock.devices.iter().map(move |(other, entries)| (order, other, entries))
    });
    devices
        .filter(|(_, other, _)| other.microarchitecture == device.microarchitecture)
        .flat_map(move |(order, other, entries)| {
            entries.iter().map(move |entry| (2 * order + usize::from(other != device), entry))
        })
        .filter(move |(_, entry)| entry.fingerprint == fingerprint)
}

/// The greater of two sizes over the lesser.
pub(crate) fn ratio(a: usize, b: usize) -> f32 {
    a.max(b).max(1) as f32 / a.min(b).max(1) as f32
}
