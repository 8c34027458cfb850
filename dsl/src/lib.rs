//! What nibblesmith's derives, runtime and tuner agree on. Not a stable interface.
//!
//! The feature `parse` adds the front end, which turns declarations into these types.
#![forbid(unsafe_code)]

pub mod cpu;
pub mod description;
#[cfg(feature = "parse")]
pub mod front;
pub mod gpu;
pub mod ir;
pub mod lock;

use std::cmp::Ordering;

/// Part of every fingerprint. Raise it when a change to the templates or the driver makes
/// stored measurements obsolete.
pub const GENERATOR_VERSION: u32 = 1;

/// The greatest common divisor.
pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A stable sort for lists whose sorting takes no time that counts. Each use of the standard sort
/// adds half a second to a release build, and all uses of this one share one copy.
pub fn sort_by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let mut sources = sorted_indices(items.len(), &|a, b| compare(&items[a], &items[b]));
    for start in 0..items.len() {
        // Around one cycle of the permutation, marking each place as done.
        let mut at = start;
        while sources[at] != start {
            let source = std::mem::replace(&mut sources[at], at);
            items.swap(at, source);
            at = source;
        }
        sources[at] = at;
    }
}

/// [`sort_by`], in the order of a key.
pub fn sort_by_key<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    sort_by(items, |a, b| key(a).cmp(&key(b)));
}

fn sorted_indices(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..len);
    indices.sort_by(|a, b| compare(*a, *b));
    indices
}

/// Whether two spellings name the same scheme, as `Q4K` and `q4_k` do.
pub fn same_name(a: &str, b: &str) -> bool {
    fn plain(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|letter| !"_-".contains(*letter)).flat_map(char::to_lowercase)
    }
    plain(a).eq(plain(b))
}

/// FNV-1a, which unlike the standard hasher is the same in every Rust release.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_shared_sort_equals_the_standard_one() {
        let mut rng = fastrand::Rng::with_seed(0);
        for len in 0..60 {
            let mut ours = Vec::from_iter((0..len).map(|place| (rng.u8(..9), place)));
            let mut standard = ours.clone();
            super::sort_by_key(&mut ours, |item| item.0);
            standard.sort_by_key(|item| item.0);
            assert_eq!(ours, standard);
        }
    }
}
