//! Kernels that differ only in `#[tiling]`. Their entries in a lock file share a key, and each
//! kernel takes the first that it allows. An entry's comment says whose it is.

use std::cmp::Reverse;

use nibblesmith_dsl::description::Description;
use nibblesmith_dsl::lock::{Device, Entry, Lock};
use nibblesmith_dsl::signature::Op;
use nibblesmith_dsl::space::Space;

use crate::kernel;

/// Like [`Lock::record`], but the siblings that were not tuned this time keep their entries.
pub fn record(lock: &mut Lock, device: &Device, mut winners: Vec<Entry>, derived: &[Description]) {
    let derived = Vec::from_iter(derived.iter().map(|found| Sibling {
        fingerprint: kernel::fingerprint(&found.signature, found.op == Op::Conv),
        description: found,
    }));
    let is_still_needed = |old: &&Entry| {
        let rivals = rivals(old, &winners);
        let is_left_out = |it: &Sibling| it.owns(old) && !rivals.iter().any(|new| it.owns(new));
        !rivals.is_empty() && derived.iter().any(is_left_out)
    };
    let old = lock.devices.get(device).into_iter().flatten();
    let kept = Vec::from_iter(old.filter(is_still_needed).cloned());
    winners.extend(kept);

    // A kernel that would accept its rivals' winners must come before them.
    let mut ordered = winners.clone();
    ordered.sort_by_cached_key(|entry| {
        let owner = derived.iter().find(|sibling| sibling.owns(entry));
        let is_accepted = |rival: &&Entry| owner.is_none_or(|owner| owner.allows(rival));
        Reverse(rivals(entry, &winners).into_iter().filter(is_accepted).count())
    });
    lock.record(device, ordered);
}

fn rivals<'a>(entry: &Entry, others: &'a [Entry]) -> Vec<&'a Entry> {
    others.iter().filter(|other| other.key() == entry.key()).collect()
}

struct Sibling<'a> {
    fingerprint: String,
    description: &'a Description,
}

impl Sibling<'_> {
    fn owns(&self, entry: &Entry) -> bool {
        self.fingerprint == entry.fingerprint
            && entry.note.split([',', ' ']).any(|name| name == self.description.name)
    }

    /// A GPU's variants know no tiling.
    fn allows(&self, entry: &Entry) -> bool {
        let Description { signature, tiling, .. } = self.description;
        entry.variant().is_none_or(|it| Space::new(signature, it.tile.isa, tiling).allows(it))
    }
}

#[cfg(test)]
mod tests {
    use nibblesmith_dsl::signature::Signature;
    use nibblesmith_dsl::space::Tiling;

    use super::*;

    #[test]
    fn tuning_one_sibling_keeps_the_other_and_drops_those_that_are_gone() {
        let signature: Signature =
            "block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32".parse().unwrap();
        let derived = [("Any", vec![]), ("Narrow", vec![2])].map(|(name, m)| Description {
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
        let mut tune = |name: &str, tile: &str| {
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
        assert_eq!(tune("Renamed", "1x16"), ["Renamed 1x16"]);
        assert_eq!(tune("Any", "4x16"), ["Any 4x16"]);
        assert_eq!(tune("Narrow", "2x32"), ["Any 4x16", "Narrow 2x32"]);
        assert_eq!(tune("Any", "3x16"), ["Any 3x16", "Narrow 2x32"]);
        assert_eq!(tune("Narrow", "2x16"), ["Any 3x16", "Narrow 2x16"]);
    }
}
