//! Shortens lists of tensors that differ only in their layer.

use std::collections::BTreeSet;

use crate::base::lists;

/// Each kind of tensor as `blk.{0-2,5}.attn_q.weight`, with the places in `names` that it stands
/// for. Of several numbers in a name, the first is the layer's, and the others become `*`.
pub fn kinds(names: &[&str]) -> Vec<(String, Vec<usize>)> {
    let parts = Vec::from_iter(names.iter().map(|name| split_layer(name)));
    let kind = |((before, after), places): ((&String, &String), Vec<usize>)| {
        let layers =
            Vec::from_iter(BTreeSet::from_iter(places.iter().filter_map(|at| parts[*at].1)));
        let layers = if layers.is_empty() { String::new() } else { ranges(&layers) };
        (format!("{}{layers}{}", before.escape_debug(), after.escape_debug()), places)
    };
    lists::grouped(0..names.len(), |at| (&parts[*at].0, &parts[*at].2))
        .into_iter()
        .map(kind)
        .collect()
}

/// What comes before the layer's number, that number, and the rest.
fn split_layer(name: &str) -> (String, Option<u32>, String) {
    let words = Vec::from_iter(name.split('.'));
    let number = |word: &str| word.parse::<u32>().ok();
    let Some(at) = words.iter().position(|word| number(word).is_some()) else {
        return (name.into(), None, String::new());
    };
    let rest = words[at + 1..].iter().flat_map(|word| [".", number(word).map_or(word, |_| "*")]);
    (words[..at].iter().flat_map(|word| [word, "."]).collect(), number(words[at]), rest.collect())
}

/// Ascending numbers as `{0-2,5}`.
fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let list = Vec::from_iter(runs).join(",");
    if numbers.len() == 1 { list } else { format!("{{{list}}}") }
}
