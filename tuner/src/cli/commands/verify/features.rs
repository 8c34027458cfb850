//! The ways of decoding that a kernel uses, and a few kernels that have all of them between them.

use std::collections::BTreeSet;

use nibblesmith_dsl::ir::numerics::{Decoding, FloatFormat, Gain, Map, Numerics, States, Sum};
use nibblesmith_dsl::ir::signature::Signature;

/// A property of some numerics for which kernels have code of their own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Feature {
    pub name: String,
    /// The activation mode, unless all modes share that code.
    pub mode: Option<&'static str>,
}

pub type Features = BTreeSet<Feature>;

impl Feature {
    pub fn in_mode(name: impl Into<String>, signature: &Signature) -> Self {
        Self { name: name.into(), mode: Some(signature.mode().name()) }
    }
}

/// The features that a matmul's signature shows.
pub fn of(signature: &Signature) -> Features {
    let own = arithmetic(signature).into_iter().map(|name| Feature::in_mode(name, signature));
    let shared = unpacking(signature.numerics()).into_iter();
    own.chain(shared.map(|name| Feature { name, mode: None })).collect()
}

/// Each mode turns codes and group values into products in its own way.
fn arithmetic(signature: &Signature) -> Vec<String> {
    let numerics = signature.numerics();
    let levels = match &numerics.map {
        Map::Plain(format) => return vec![format!("plain {}", format.name())],
        Map::Linear(_) => "linear levels",
        Map::Integers(_) => "tables of integers",
        Map::Floats(_) => "tables of floats",
        Map::Given => "tables given at run time",
        Map::Rows => "tables of rows",
        Map::Computed => "computed levels",
    };
    // Without a byte dot product, levels that lie this far apart are multiplied as two digits.
    let integers = numerics.integer_levels().unwrap_or_default();
    let ends = integers.iter().max().zip(integers.iter().min());
    let has_digits = ends.is_some_and(|(high, low)| high - low > 129);
    let (offset, group) = (numerics.offset, signature.mode().group().unwrap_or(numerics.block));
    let decoding = match &numerics.decoding {
        Decoding::Stored => "stored codes",
        Decoding::Codebooks(_) => "compact codebooks",
        Decoding::Computed(computed) if computed.trellis().is_some() => "trellises",
        Decoding::Computed(_) => "computed codebooks",
    };
    let present = [
        (decoding, true),
        ("sub-scales", numerics.scale.small.is_some()),
        ("offsets", offset.is_some()),
        ("sub-offsets", offset.is_some_and(|offset| offset.small.is_some())),
        ("zero points", numerics.zero.is_some()),
        ("float zeros", numerics.float_zero.is_some()),
        ("groups of tensor schemes", numerics.repeats),
        ("several activation groups in a block", group < numerics.block),
        ("activation groups of several blocks", group > numerics.block),
    ];
    let names = present.into_iter().filter(|(_, is_present)| *is_present).map(|it| it.0.into());
    names.chain([format!("{levels}{}", if has_digits { " in two digits" } else { "" })]).collect()
}

/// All modes read packed codes, tables and group values with the same code.
fn unpacking(numerics: &Numerics) -> Vec<String> {
    let mut names = Vec::new();
    match &numerics.map {
        Map::Plain(_) => return names,
        Map::Integers(levels) => names.push(format!("tables of {} integers", levels.len())),
        Map::Floats(levels) => {
            let has_infinity = levels.iter().any(|level| level.is_infinite());
            let ending = if has_infinity { " with infinities" } else { "" };
            names.push(format!("tables of {} floats{ending}", levels.len()));
        }
        Map::Linear(_) | Map::Given | Map::Rows | Map::Computed => {}
    }
    if let Some(computed) = numerics.decoding.computed() {
        names.push(match &computed.states {
            States::Indices(weights) => {
                format!("hashed {}-bit indices of {weights}", computed.state_bits)
            }
            States::Trellis(trellis) => format!("{}-bit trellises", trellis.width()),
        });
        names.push(match computed.sum {
            Sum::Code => "codes that are sums of bytes".into(),
            Sum::SignedCode(_) => "signs beside a hash".into(),
            Sum::Bytes(_) => "levels that are sums of bytes".into(),
            Sum::Halves => "levels that are sums of halves".into(),
        });
    }
    match numerics.decoding.codebooks().first() {
        Some(codebook) => {
            names.push(format!("{}x{} codebooks", 1 << codebook.index_bits, codebook.dimension))
        }
        None if numerics.decoding.computed().is_some() => {}
        None => names.push(format!("{}-bit codes", numerics.code_bits)),
    }
    match numerics.gain {
        Gain::One => {}
        Gain::Fixed(_) => names.push("fixed gains".into()),
        Gain::Given => names.push("gains given at run time".into()),
    }
    names.push(match numerics.scale.float.format {
        FloatFormat::Given => "scales of a type given at run time".into(),
        format => format!("{} scales", format.name()),
    });
    let is_signed = numerics.scale.small.is_some_and(|small| small.is_signed());
    names.extend(is_signed.then(|| "signed sub-scales".into()));
    names
}

/// The indices of a few `candidates` that have every feature that any has, starting with `chosen`.
/// Each step takes the first candidate that adds the most features.
pub fn cover(candidates: &[&Features], mut chosen: Vec<usize>) -> Vec<usize> {
    let mut missing: BTreeSet<&Feature> = candidates.iter().copied().flatten().collect();
    loop {
        missing.retain(|feature| chosen.iter().all(|&index| !candidates[index].contains(feature)));
        let gain =
            |index: &usize| candidates[*index].iter().filter(|it| missing.contains(it)).count();
        match (0..candidates.len()).rev().max_by_key(gain) {
            Some(best) if !missing.is_empty() => chosen.push(best),
            _ => break,
        }
    }
    chosen.sort_unstable();
    chosen
}
