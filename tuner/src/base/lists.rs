//! Groups lists and drops their repeats, keeping their order.

use std::collections::HashMap;
use std::hash::Hash;

/// The items of each key. Keys and items keep the order in which they first appear.
pub fn grouped<T, K: Hash + Eq + Clone>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let (mut groups, mut places) = (Vec::new(), HashMap::new());
    for item in items {
        let place = places.entry(key(&item)).or_insert_with_key(|key| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[*place].1.push(item);
    }
    groups
}

/// Each value once, in the order given. It takes quadratic time, so long lists need [`grouped`].
pub fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(&value) {
            kept.push(value);
        }
    }
    kept
}
