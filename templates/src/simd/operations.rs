//! Each instruction set's table of operations: the files in `simd/isa`, which are Rust items
//! with a blank line after each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use nibblesmith_dsl::cpu::variant::Isa;

const PORTABLE: &str = include_str!("../../simd/isa/portable.rs");
const AVX2: &str = include_str!("../../simd/isa/avx2.rs");
const AVX_VNNI: &str = include_str!("../../simd/isa/avxvnni.rs");
const AVX512: &str = include_str!("../../simd/isa/avx512.rs");
const AVX512_VNNI: &str = include_str!("../../simd/isa/avx512vnni.rs");
const AVX512_VBMI: &str = include_str!("../../simd/isa/avx512vbmi.rs");
const NEON: &str = include_str!("../../simd/isa/neon.rs");
const DOT_PROD: &str = include_str!("../../simd/isa/dotprod.rs");
const I8MM: &str = include_str!("../../simd/isa/i8mm.rs");
const SIMD128: &str = include_str!("../../simd/isa/simd128.rs");
const RELAXED_SIMD: &str = include_str!("../../simd/isa/relaxedsimd.rs");
const WIDE_PARTIALS: &str = include_str!("../../simd/isa/wide_partials.rs");
const PREPARING: &str = include_str!("../../simd/isa/preparing.rs");
const AVX2_PREPARING: &str = include_str!("../../simd/isa/avx2_preparing.rs");

/// The set for which the prepare stage is compiled. Much of it is plain Rust, which LLVM would fill
/// with slow gathers for AVX-512.
pub(super) fn preparing_set(isa: Isa) -> Isa {
    if isa.architecture() == Isa::Avx2.architecture() { Isa::Avx2 } else { isa }
}

/// The files of the prepare stage. They call no operation of the others, which may need more features.
fn preparing_tables(isa: Isa) -> &'static [&'static str] {
    if preparing_set(isa) == Isa::Avx2 { &[AVX2_PREPARING, PREPARING] } else { &[PREPARING] }
}

/// The files of a set. An item hides those of its name in later files.
fn tables(isa: Isa) -> &'static [&'static str] {
    match isa {
        Isa::Portable => &[PORTABLE, WIDE_PARTIALS],
        Isa::Avx2 => &[AVX2],
        Isa::AvxVnni => &[AVX_VNNI, WIDE_PARTIALS, AVX2],
        Isa::Avx512 => &[AVX512, AVX2],
        Isa::Avx512Vnni => &[AVX512_VNNI, WIDE_PARTIALS, AVX512, AVX2],
        Isa::Avx512Vbmi => &[AVX512_VBMI, AVX512_VNNI, WIDE_PARTIALS, AVX512, AVX2],
        Isa::Neon => &[NEON, WIDE_PARTIALS],
        Isa::DotProd => &[DOT_PROD, NEON, WIDE_PARTIALS],
        Isa::I8mm => &[I8MM, DOT_PROD, NEON, WIDE_PARTIALS],
        Isa::Simd128 => &[SIMD128, WIDE_PARTIALS],
        Isa::RelaxedSimd => &[RELAXED_SIMD, SIMD128, WIDE_PARTIALS],
    }
}

/// Whether the set sums products of bytes in two `i16` to a lane, rather than one `i32`.
pub(super) fn has_narrow_partials(isa: Isa) -> bool {
    !tables(isa).contains(&WIDE_PARTIALS)
}

/// Whether expanded tiles multiply two rows of activations by two of weights at once, which takes
/// two quads. `weights` is how many weights are multiplied in one go.
pub(super) fn has_row_pairs(isa: Isa, weights: usize) -> bool {
    has(isa, "dot_row_pairs") && weights.is_multiple_of(8)
}

/// Whether `i8` tiles multiply signed bytes by signed bytes.
pub(super) fn has_signed_products(isa: Isa) -> bool {
    tables(isa).contains(&NEON)
}

/// Whether the set has an operation that not all have.
pub(super) fn has(isa: Isa, operation: &str) -> bool {
    Table::of(isa).places.contains_key(operation)
}

/// The line that enables the set's features for a function; empty if it has none.
pub(crate) fn target_feature(isa: Isa) -> String {
    match isa.features() {
        [] => String::new(),
        features => format!("#[target_feature(enable = \"{}\")]\n", features.join(",")),
    }
}

/// The functions, types and imports of a set.
struct Table {
    definitions: Vec<&'static str>,
    places: BTreeMap<&'static str, usize>,
    /// The place from which on they are the prepare stage's.
    first_preparing: usize,
}

impl Table {
    fn of(isa: Isa) -> &'static Self {
        static TABLES: [OnceLock<Table>; Isa::ALL.len()] = [const { OnceLock::new() }; _];
        TABLES[isa as usize].get_or_init(|| {
            let mut table =
                Self { definitions: Vec::new(), places: BTreeMap::new(), first_preparing: 0 };
            for files in [tables(isa), preparing_tables(isa)] {
                table.first_preparing = table.definitions.len();
                for definition in files.iter().flat_map(|file| file.trim().split("\n\n")) {
                    table.places.entry(name(definition)).or_insert_with(|| {
                        table.definitions.push(definition);
                        table.definitions.len() - 1
                    });
                }
            }
            table
        })
    }
}

/// Some of a set's definitions. Leaving out the rest saves users' build time and readers' attention.
pub(super) struct Operations {
    isa: Isa,
    places: BTreeSet<usize>,
}

impl Operations {
    pub fn none(isa: Isa) -> Self {
        Self { isa, places: BTreeSet::new() }
    }

    /// The functions that `source` calls and the types that it names, directly or through others.
    pub fn used_by(source: &str, isa: Isa) -> Self {
        let (table, mut used, mut pending) = (Table::of(isa), Self::none(isa), vec![source]);
        while let Some(text) = pending.pop() {
            for name in calls_and_types(text) {
                if let Some(&place) = table.places.get(name)
                    && used.places.insert(place)
                {
                    pending.push(table.definitions[place]);
                }
            }
        }
        used
    }

    pub fn add(&mut self, other: &Self) {
        self.places.extend(&other.places);
    }

    /// As the set's files have them.
    pub fn definitions(&self) -> impl Iterator<Item = &'static str> {
        self.places.iter().map(|place| Table::of(self.isa).definitions[*place])
    }

    /// The set's imports, then the types, then the functions with their attributes.
    pub fn source(&self) -> String {
        let (isa, table) = (self.isa, Table::of(self.isa));
        let (mut types, mut functions) = (String::new(), String::new());
        for (place, definition) in table.definitions.iter().enumerate() {
            if !self.places.contains(&place) && !definition.starts_with("use ") {
                continue;
            }
            if let Some((before, rest)) = definition.split_once("fn ") {
                let inline = if before.contains("#[inline") { "" } else { "#[inline]\n" };
                let set = if place < table.first_preparing { isa } else { preparing_set(isa) };
                let feature = target_feature(set);
                functions += &format!("\n{before}{inline}{feature}fn {rest}\n");
            } else {
                types += &format!("{definition}\n");
            }
        }
        format!("// The operations of {isa}.\n\n{types}{functions}")
    }
}

/// The word after `fn`, `type` or `use`.
fn name(definition: &str) -> &str {
    let head = definition.lines().find(|line| !line.starts_with(['/', '#'])).unwrap_or(definition);
    head.split([' ', '(', '<']).nth(1).unwrap_or(head)
}

/// The words that start with a capital, and those before `(` or `::<` unless they are methods.
fn calls_and_types(source: &str) -> BTreeSet<&str> {
    // Macros are built without optimization, where this is many times as fast as iterators.
    let (bytes, mut words, mut end) = (source.as_bytes(), BTreeSet::new(), 0);
    while end < bytes.len() {
        let start = end;
        while end < bytes.len()
            && matches!(bytes[end], b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_')
        {
            end += 1;
        }
        if end > start && (start == 0 || bytes[start - 1] != b'.') {
            let is_call = matches!(bytes[end..], [b'(', ..] | [b':', b':', b'<', ..]);
            if is_call || bytes[start].is_ascii_uppercase() {
                words.insert(&source[start..end]);
            }
        }
        end += 1;
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_needs_what_it_calls_and_no_namesake_of_a_method_or_a_variable() {
        let used = Operations::used_by("let mask = left::<1>(byte_sum(at.add(1)));", Isa::Avx2);
        let names = Vec::from_iter(used.definitions().map(name));
        assert_eq!(names, ["Ints", "splat", "left", "byte_pairs", "byte_sum"]);
    }
}
