//! Imports run only downward: each folder names only those that are listed before it.

use std::fs;
use std::path::Path;

/// Each crate's folders and files, from the lowest up. `docs/architecture.md` has the same map.
const FLOORS: [(&str, &str); 3] = [
    ("dsl/src", "ir cpu lock description gpu front"),
    ("src", "sys values scheme model spec cpu kernel gpu cuda wgpu"),
    ("tuner/src", "base scheme carried problem source target search db tune show cli"),
];

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|it| !it.is_empty())
}

/// The code of a file, without its comments and its tests.
fn code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.split("\nmod tests {").next().unwrap().lines();
    let lines = lines.filter(|line| !line.trim_start().starts_with("//"));
    Vec::from_iter(lines).join("\n").replace("$crate", "")
}

/// The names at the crate's root that `code` uses, in a module that lies `depth` below the root.
fn root_names(code: &str, depth: usize) -> Vec<&str> {
    // An indented `super` may belong to a module within the file, and `$crate` to a macro's caller.
    let paths = ["crate::".to_owned(), format!("\nuse {}", "super::".repeat(depth))];
    let rests = paths.into_iter().flat_map(|path| Vec::from_iter(code.split(&path).skip(1)));
    let entries = rests.flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => Vec::from_iter(list.split(';').next().unwrap().split(',')),
        None => vec![rest],
    });
    entries.filter_map(|entry| words(entry).next()).collect()
}

/// Calls `look` with each file at or under `path`, and the depth of its module.
fn visit(path: &Path, depth: usize, look: &mut dyn FnMut(&Path, usize)) {
    if path.is_dir() {
        fs::read_dir(path)
            .unwrap()
            .for_each(|entry| visit(&entry.unwrap().path(), depth + 1, look));
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        look(path, depth - usize::from(path.ends_with("mod.rs")));
    }
}

#[test]
fn imports_run_only_downward() {
    let mut upward = Vec::new();
    for (folder, floors) in FLOORS {
        let is_library = folder == "src";
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
        let root = code(&folder.join("lib.rs"));
        let level = |name: &str| words(floors).position(|floor| floor == name);
        // What the root exports belongs to the floor that it comes from.
        let exported = |name: &str| {
            let mut exports =
                root.split("\npub use ").skip(1).filter_map(|it| it.split(';').next());
            level(words(exports.find(|export| words(export).any(|word| word == name))?).next()?)
        };
        for entry in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
            let floor = entry.file_stem().unwrap().to_str().unwrap();
            if matches!(floor, "lib" | "main") {
                continue;
            }
            let own = level(floor).unwrap_or_else(|| panic!("{entry:?} is on no floor"));
            visit(&entry, 1, &mut |file, depth| {
                for name in root_names(&code(file), depth) {
                    // These two modules of the library's root gather names from every floor.
                    let is_facade = ["conv", "internal"].contains(&name) && is_library;
                    if is_facade || level(name).or_else(|| exported(name)) > Some(own) {
                        upward.push(format!("{} uses {name}", file.display()));
                    }
                }
            });
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}
