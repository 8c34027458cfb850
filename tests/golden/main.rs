//! This crate against the output of other implementations: every case in `tests/golden`, or in
//! the folder that `NIBBLESMITH_GOLDEN` names. A case's family is the folder that it lies in.

mod affine;
mod case;
#[path = "../common/formats.rs"]
mod formats;
mod ggml;

use std::collections::BTreeMap;
use std::io::Write;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use case::Case;

/// Panics if the case fails, and if it cannot be run.
fn check(family: &str, case: &Case) {
    match family {
        "affine" => affine::check(case),
        "ggml" => ggml::check(case),
        _ => panic!("nothing runs the family `{family}`"),
    }
}

#[test]
fn every_case_gives_the_expected_values() {
    let own = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden");
    let named = env::var_os("NIBBLESMITH_GOLDEN").filter(|folder| !folder.is_empty());
    let root = named.map_or_else(own, PathBuf::from);
    let root = root.canonicalize().unwrap_or_else(|error| panic!("{}: {error}", root.display()));

    let mut families = BTreeMap::<String, Vec<PathBuf>>::new();
    find_cases(&root, &mut families);
    assert!(!families.is_empty(), "there is no case in {}", root.display());

    let mut failed = Vec::new();
    for (family, mut paths) in families {
        paths.sort();
        let total = paths.len();
        paths.retain(|path| {
            let outcome = catch_unwind(|| check(&family, &Case::read(path)));
            outcome.inspect_err(|_| eprintln!("in {}", path.display())).is_err()
        });
        // Past the test runner's capture.
        let line = format!("golden {family}: {} of {total} cases pass\n", total - paths.len());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
        failed.extend(paths);
    }
    assert!(failed.is_empty(), "these cases failed: {failed:#?}");
}

fn find_cases(folder: &Path, families: &mut BTreeMap<String, Vec<PathBuf>>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            find_cases(&path, families);
        } else if path.extension().is_some_and(|extension| extension == "safetensors") {
            let family = folder.file_name().unwrap_or_default().to_string_lossy();
            families.entry(family.into_owned()).or_default().push(path);
        }
    }
}
