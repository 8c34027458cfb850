//! Each instruction set's table of operations: the files in `simd/isa`, which are Rust items
//! with a blank line after each.

use std::collections::HashSet;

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
/// two quads. `run` is how many weights are multiplied in one go.
pub(super) fn has_row_pairs(isa: Isa, run: usize) -> bool {
    has(isa, "dot_row_pairs") && run.is_multiple_of(8)
}

/// Whether `i8` tiles multiply signed bytes by signed bytes.
pub(super) fn has_signed_products(isa: Isa) -> bool {
    tables(isa).contains(&NEON)
}

/// Whether the set has an operation that not all have.
pub(super) fn has(isa: Isa, operation: &str) -> bool {
    items(isa).any(|item| name(item) == operation)
}

fn items(isa: Isa) -> impl Iterator<Item = &'static str> {
    tables(isa).iter().flat_map(|table| table.trim().split("\n\n"))
}

/// The line that enables the set's features for a function; empty if it has none.
pub(crate) fn target_feature(isa: Isa) -> String {
    match isa.features() {
        [] => String::new(),
        features => format!("#[target_feature(enable = \"{}\")]\n", features.join(",")),
    }
}

/// The operations that `source` calls, directly or through others. Leaving out the rest saves
/// users' build time and readers' attention.
pub(super) fn used_by(source: &str, isa: Isa) -> String {
    let mut defined = HashSet::new();
    let items = items(isa).filter(|item| defined.insert(name(item)));
    let (functions, types): (Vec<&str>, Vec<&str>) = items.partition(|item| item.contains("fn "));

    let mut used = HashSet::new();
    let mut pending: Vec<&str> = calls(source).collect();
    while let Some(called) = pending.pop() {
        if used.insert(called) {
            pending.extend(
                functions.iter().filter(|item| name(item) == called).flat_map(|item| calls(item)),
            );
        }
    }
    let functions = functions.into_iter().filter(|item| used.contains(name(item))).map(|item| {
        let inline = if item.contains("#[inline") { "" } else { "#[inline]\n" };
        format!("\n{}\n", item.replacen("fn ", &format!("{inline}{}fn ", target_feature(isa)), 1))
    });
    let functions: String = functions.collect();
    let is_used = |item: &&str| {
        let is_in = |text: &str| text.contains(name(item));
        !item.starts_with("type ") || is_in(source) || is_in(&functions)
    };
    types.into_iter().filter(is_used).map(|item| format!("{item}\n")).collect::<String>()
        + &functions
}

/// The word after `fn`, `type` or `use`.
fn name(item: &str) -> &str {
    let head = item.lines().find(|line| !line.starts_with(['/', '#'])).unwrap_or(item);
    head.split([' ', '(', '<']).nth(1).unwrap_or(head)
}

/// The names that stand before `(` or `::<`, unless they are methods.
fn calls(source: &str) -> impl Iterator<Item = &str> {
    source.split_inclusive(['(', '<']).filter_map(|text| {
        let text = text.strip_suffix('(').or(text.strip_suffix("::<"))?;
        let name = text.rsplit(|c: char| !c.is_alphanumeric() && !"_.".contains(c)).next()?;
        (!name.contains('.')).then_some(name)
    })
}
