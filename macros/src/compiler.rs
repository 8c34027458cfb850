//! What Cargo does not tell a macro, but the compiler that it runs in was told.

use std::sync::LazyLock;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote};

const LIBRARY: &str = "nibblesmith";

/// The compiler's arguments, with the contents of argument files. An editor's macro server has none.
static ARGUMENTS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let expand = |argument: String| match argument.strip_prefix('@').map(std::fs::read_to_string) {
        Some(Ok(file)) => file.lines().map(String::from).collect(),
        _ => vec![argument],
    };
    std::env::args_os().map(|it| it.to_string_lossy().into_owned()).flat_map(expand).collect()
});

/// Stands in `quote!` for the path of the runtime, under the name that the user's manifest gives it.
pub struct Runtime;

impl ToTokens for Runtime {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        static NAME: LazyLock<&str> = LazyLock::new(|| name_of_runtime(&ARGUMENTS));
        let name = Ident::new(&NAME, Span::call_site());
        tokens.extend(quote!(::#name));
    }
}

fn name_of_runtime(arguments: &[String]) -> &str {
    let name = |argument| {
        let (name, path) = str::split_once(argument, '=')?;
        let file = path.rsplit(['/', '\\']).next()?;
        let library = file.strip_prefix("lib")?.split(['-', '.']).next()?;
        // Options such as `priv:` may come before the name.
        name.rsplit(':').next().filter(|_| library == LIBRARY)
    };
    let externs = arguments.windows(2).filter(|pair| pair[0] == "--extern");
    let names = externs.filter_map(|pair| name(&pair[1]));
    names.min_by_key(|name| *name != LIBRARY).unwrap_or(LIBRARY)
}

pub fn is_optimizing() -> bool {
    let level = ARGUMENTS.iter().rev().find_map(|argument| argument.split_once("opt-level="));
    level.map_or(ARGUMENTS.iter().any(|argument| argument == "-O"), |(_, level)| level != "0")
}

/// Whether the compiler will write no machine code, as in `cargo check` and `cargo clippy`.
pub fn is_only_checking() -> bool {
    emits_only_metadata(&ARGUMENTS)
}

fn emits_only_metadata(arguments: &[String]) -> bool {
    let apart = arguments.windows(2).filter(|pair| pair[0] == "--emit").map(|pair| &*pair[1]);
    let joined = arguments.iter().filter_map(|argument| argument.strip_prefix("--emit="));
    let outputs = apart.chain(joined).flat_map(|list| list.split(','));
    // An output may be followed by its path.
    let kinds = Vec::from_iter(outputs.filter_map(|output| output.split('=').next()));
    kinds.contains(&"metadata") && kinds.iter().all(|kind| ["metadata", "dep-info"].contains(kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_compiler_that_emits_no_code_is_checking() {
        for (arguments, expected) in [
            ("rustc --emit=dep-info,metadata", true),
            ("rustc --emit metadata=lib.rmeta", true),
            ("rustc --emit=dep-info,metadata,link", false),
            ("rustc --emit=dep-info,metadata --emit asm", false),
            ("rustc --emit=dep-info", false),
            ("rustc main.rs", false),
        ] {
            let list = Vec::from_iter(arguments.split(' ').map(String::from));
            assert_eq!(emits_only_metadata(&list), expected, "{arguments}");
        }
    }

    #[test]
    fn the_runtime_is_known_by_its_file() {
        for (externs, expected) in [
            ("", LIBRARY),
            ("dsl=/deps/libnibblesmith_dsl-1f.rlib proc_macro", LIBRARY),
            ("half=/deps/libhalf-1f.rlib quants=/a=b/libnibblesmith-1f.rmeta", "quants"),
            (r"priv:quants=C:\deps\libnibblesmith.rlib", "quants"),
            ("old=/libnibblesmith-1f.rlib nibblesmith=/libnibblesmith-2f.rlib", LIBRARY),
        ] {
            let arguments = externs.split(' ').flat_map(|it| ["--extern".into(), it.into()]);
            assert_eq!(name_of_runtime(&Vec::from_iter(arguments)), expected);
        }
    }
}
