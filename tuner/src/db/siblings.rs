//! Kernels that differ only in `#[tiling]`. Their entries in a lock file share a key, and each
//! kernel takes the first that it allows. An entry's comment says whose it is.

use std::cmp::Reverse;

use nibblesmith_dsl::cpu::space::Space;
use nibblesmith_dsl::description::Description;
use nibblesmith_dsl::lock::{Device, Entry, Lock};

use crate::base::lists;
use crate::scheme;
use crate::source::discover::Derived;
use crate::source::note;

/// Like [`Lock::record`], but the siblings that were not tuned this time keep their entries. So do
/// structs that are unknown, if they could be in another package or behind a feature.
pub fn record(lock: &mut Lock, device: &Device, winners: Vec<Entry>, derived: &Derived) {
    let (siblings, schemes) = (Sibling::all(derived), scheme::built_in_names());
    let is_still_needed = |old: &Entry, winners: &[&Entry]| {
        let tiling = note::tiling(old);
        note::names(old).any(|name| {
            let tuned = winners.iter().filter(|new| note::names(new).any(|other| other == name));
            let owners = siblings.iter().filter(|it| it.description.name == name && it.owns(old));
            let is_own = |it: &Sibling| note::spelt(&it.description.tiling).as_deref() == tiling;
            let is_left_out = owners.clone().any(|it| is_own(it) || tuned.clone().next().is_none());
            let is_scheme = schemes.iter().any(|it| Some(&**it) == name.split([':', '-']).next());
            tuned.clone().all(|new| note::tiling(new) != tiling)
                && (is_left_out || derived.may_lack && !is_scheme)
        })
    };
    let old = lock.devices.remove(device).unwrap_or_default();
    let all = winners.iter().map(|it| (true, it)).chain(old.iter().map(|it| (false, it)));
    let mut entries = Vec::new();
    for (_, alike) in lists::grouped(all, |(_, entry)| entry.key()) {
        let new = alike.partition_point(|(is_new, _)| *is_new);
        let mut rivals = Vec::from_iter(alike.into_iter().map(|(_, entry)| entry));
        if new > 0 {
            let old = rivals.split_off(new);
            rivals
                .extend(Vec::from_iter(old.into_iter().filter(|it| is_still_needed(it, &rivals))));
            // A kernel that would accept its rivals' winners must come before them.
            let unordered = rivals.clone();
            rivals.sort_by_cached_key(|entry| {
                let owner = siblings.iter().find(|it| it.owns(entry) && it.allows(entry));
                let is_accepted = |rival: &&&Entry| owner.is_none_or(|owner| owner.allows(rival));
                Reverse(unordered.iter().filter(is_accepted).count())
            });
        }
        entries.extend(rivals.into_iter().cloned());
    }
    lock.record(device, entries);
}

pub struct Sibling<'a> {
    pub fingerprint: String,
    pub description: &'a Description,
}

impl<'a> Sibling<'a> {
    pub fn all(derived: &'a Derived) -> Vec<Self> {
        let sibling = |description: &'a Description| Self {
            fingerprint: description.op.fingerprint(&description.signature),
            description,
        };
        derived.kernels.iter().map(sibling).collect()
    }

    pub fn owns(&self, entry: &Entry) -> bool {
        self.fingerprint == entry.fingerprint
            && note::names(entry).any(|name| name == self.description.name)
    }

    /// A GPU's variants know no tiling.
    pub fn allows(&self, entry: &Entry) -> bool {
        let Description { signature, tiling, .. } = self.description;
        entry.variant().is_none_or(|it| Space::new(signature, it.tile.isa, tiling).allows(it))
    }
}

#[cfg(test)]
mod tests {
    use nibblesmith_dsl::cpu::space::Tiling;
    use nibblesmith_dsl::ir::signature::{Op, Signature};

    use super::*;

    #[test]
    fn tuning_one_sibling_keeps_the_other_and_drops_those_that_are_gone() {
        let signature: Signature =
            "block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32".parse().unwrap();
        let kernels = [("Any", vec![]), ("Narrow", vec![2])].map(|(name, m)| Description {
            name: name.into(),
            scheme: "Q4_0".into(),
            manifest_folder: Default::default(),
            source: Default::default(),
            signature: signature.clone(),
            op: Op::Matmul,
            backends: vec!["cpu".into()],
            tiling: Tiling { m, ..Tiling::default() },
        });
        let device = Device { microarchitecture: "zen".into(), name: "Mine".into() };
        let mut lock = Lock::default();
        let mut tune = |name: &str, tile: &str, known: &[usize]| {
            let derived = Derived {
                kernels: known.iter().map(|at| kernels[*at].clone()).collect(),
                may_lack: known.len() < kernels.len(),
                failure: None,
            };
            let winner = Entry {
                fingerprint: signature.fingerprint(),
                shape: [4, 64, 64],
                threads: 1,
                variant: format!("avx2_{tile}_direct_k4096"),
                note: name.into(),
            };
            record(&mut lock, &device, vec![winner], &derived);
            let line = |entry: &Entry| format!("{} {}", entry.note, &entry.variant[5..9]);
            Vec::from_iter(lock.devices[&device].iter().map(line))
        };
        let both = &[0, 1];
        assert_eq!(tune("Renamed", "1x16", both), ["Renamed 1x16"]);
        assert_eq!(tune("Any", "4x16", both), ["Any 4x16"]);
        assert_eq!(tune("Narrow", "2x32", both), ["Any 4x16", "Narrow 2x32"]);
        assert_eq!(tune("Any", "3x16", both), ["Any 3x16", "Narrow 2x32"]);
        assert_eq!(tune("Narrow", "2x16", both), ["Any 3x16", "Narrow 2x16"]);
        // The other one is behind a feature, or the crate is broken.
        assert_eq!(tune("Any", "4x16", &[0]), ["Any 4x16", "Narrow 2x16"]);
        assert_eq!(tune("Narrow", "2x32", &[1]), ["Any 4x16", "Narrow 2x32"]);
        assert_eq!(tune("q4_0", "1x16", &[]), ["q4_0 1x16", "Any 4x16", "Narrow 2x32"]);
        assert_eq!(tune("Any", "3x16", &[0]), ["Any 3x16", "Narrow 2x32"]);
    }
}
