//! Looking a call up in lock files.

use nibblesmith_dsl::cpu::space::Space;
use nibblesmith_dsl::cpu::variant::{Isa, Variant};

use crate::spec::lookup::{ratio, related};
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::{Device, Entry, Lock};

/// The entries that can apply to one matrix, gathered when it is packed so that a call only
/// compares a few numbers.
#[derive(Clone, Default)]
pub(crate) struct Winners(Vec<Winner>);

#[derive(Clone)]
struct Winner {
    m: usize,
    threads: usize,
    /// Lower for an earlier lock file, then for this very device.
    rank: usize,
    /// How unlike the matrix that was tuned is to this one.
    distance: f32,
    variant: Variant,
}

impl Winners {
    pub fn new(
        locks: &[&Lock],
        device: &Device,
        fingerprint: &str,
        [n, k]: [usize; 2],
        usable: impl Fn(Variant) -> bool,
    ) -> Self {
        let winner = |(rank, entry): (usize, &Entry)| {
            let [m, tuned_n, tuned_k] = entry.shape;
            let variant = entry.variant().filter(|variant| usable(*variant))?;
            let distance = ratio(n, tuned_n) * ratio(k, tuned_k);
            Some(Winner { m, threads: entry.threads, rank, distance, variant })
        };
        let mut winners: Vec<_> = related(locks, device, fingerprint).filter_map(winner).collect();
        let key = |winner: &Winner| (winner.m, winner.threads, winner.rank);
        nibblesmith_dsl::sort_by(&mut winners, |a, b| {
            key(a).cmp(&key(b)).then(a.distance.total_cmp(&b.distance))
        });
        winners.dedup_by_key(|winner| key(winner));
        Self(winners)
    }

    /// The winner of the nearest shape among those that carry over to `m` rows.
    pub fn nearest(&self, space: &Space, m: usize, threads: usize) -> Option<Variant> {
        let distance = |winner: &Winner| {
            winner.distance * ratio(m, winner.m).powi(2) * ratio(threads, winner.threads)
        };
        let comparable = self.0.iter().filter(|winner| space.carries_over(winner.m, m));
        comparable
            .min_by(|a, b| a.rank.cmp(&b.rank).then(distance(a).total_cmp(&distance(b))))
            .map(|winner| winner.variant)
    }
}

/// The variant that `lock` gives a call on this processor, if every tile of `space` is compiled.
pub fn choose(
    lock: &Lock,
    signature: &Signature,
    space: &Space,
    isa: Isa,
    [m, n, k]: [usize; 3],
    threads: usize,
) -> Option<Variant> {
    let usable = |variant: Variant| variant.tile.isa == isa && space.allows(variant);
    Winners::new(&[lock], crate::sys::detect::device(), &signature.fingerprint(), [n, k], usable)
        .nearest(space, m, threads)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The depth of the winner, which tells the entries apart.
    fn depth(locks: &[&str], [m, n]: [usize; 2], threads: usize) -> Option<usize> {
        let signature =
            "block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32".parse().unwrap();
        let space = Space::new(&signature, Isa::Avx2, &Default::default());
        let locks: Vec<Lock> =
            locks.iter().map(|text| format!("version 1\n{text}").parse().unwrap()).collect();
        let device = Device { microarchitecture: "zen".into(), name: "Mine".into() };
        let winners =
            Winners::new(&locks.iter().collect::<Vec<_>>(), &device, "f", [n, 64], |variant| {
                space.allows(variant)
            });
        winners.nearest(&space, m, threads).map(|variant| variant.depth)
    }

    #[test]
    fn the_nearest_shape_of_the_same_regime_wins() {
        let lock = "device zen Mine
            f 64x100x64 threads=1 avx2_6x16_expanded_k1
            f 64x900x64 threads=1 avx2_6x16_expanded_k2
            f 64x900x64 threads=8 avx2_6x16_expanded_k3
            f 512x900x64 threads=1 avx2_6x16_expanded_k4";
        assert_eq!(depth(&[lock], [80, 200], 1), Some(1));
        assert_eq!(depth(&[lock], [80, 500], 1), Some(2));
        assert_eq!(depth(&[lock], [80, 500], 6), Some(3));
        assert_eq!(depth(&[lock], [400, 500], 1), Some(4));
        assert_eq!(depth(&[lock], [1, 900], 1), None);
        // A tile of four rows is the default for 4 and 8 rows, but not for those between.
        let lock = "device zen Mine\nf 4x900x64 threads=1 avx2_4x16_direct_k5";
        assert_eq!([5, 8].map(|m| depth(&[lock], [m, 900], 1)), [None, Some(5)]);
        // Expanding for 24 rows says nothing of 4, which have the same default.
        let lock = "device zen Mine\nf 24x900x64 threads=1 avx2_6x16_expanded_k6";
        assert_eq!([4, 23].map(|m| depth(&[lock], [m, 900], 1)), [None, Some(6)]);
    }

    #[test]
    fn this_device_goes_before_its_microarchitecture_and_others_are_ignored() {
        let entry = |device, n, depth| {
            format!("device {device}\nf 1x{n}x64 threads=1 avx2_1x16_direct_k{depth}\n")
        };
        let (mine, sibling, foreign) =
            (entry("zen Mine", 9, 1), entry("zen Cousin", 64, 2), entry("lake Mine", 64, 3));
        assert_eq!(depth(&[&format!("{foreign}{sibling}{mine}")], [1, 64], 1), Some(1));
        assert_eq!(depth(&[&format!("{foreign}{sibling}")], [1, 64], 1), Some(2));
        assert_eq!(depth(&[&foreign], [1, 64], 1), None);
        assert_eq!(depth(&[&sibling, &mine], [1, 64], 1), Some(2));
    }

    #[test]
    fn stale_and_illegal_entries_are_skipped() {
        let lock = "device zen Mine
            stale 1x64x64 threads=1 avx2_1x16_direct_k1
            f 1x64x64 threads=1 avx2_99x16_direct_k2
            f 1x64x64 threads=1 avx2_1x16_direct_k0
            f 1x64x64 threads=1 avx2_1x16_direct_k999999999
            f 1x64x64 threads=1 portable_1x16_direct_k3
            f 1x64x64 threads=1 avx2_1x16_direct_k4
            f 1x64x64 threads=1 avx2_1x16_direct_k5";
        assert_eq!(depth(&[lock], [1, 64], 1), Some(4));
    }
}
