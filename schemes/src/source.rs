//! Finds the declarations of schemes in Rust source.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nibblesmith::internal::DECLARATIONS;
use nibblesmith_dsl::same_name;
use syn::DeriveInput;
use syn::spanned::Spanned;

use super::items::{self, Item};

/// A struct that derives `Scheme`.
#[derive(Clone)]
pub struct Declaration {
    pub name: String,
    pub input: DeriveInput,
}

impl Declaration {
    /// As it was written, without comments of their own lines.
    pub fn text(&self) -> String {
        let text = self.input.span().source_text().unwrap_or_default();
        Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n")
    }
}

/// There is at least one.
pub fn in_file(path: &Path) -> Result<Vec<Declaration>> {
    in_text(&fs::read_to_string(path)?)
}

/// There is at least one.
pub fn in_text(text: &str) -> Result<Vec<Declaration>> {
    let found = parse(text).map_err(located)?;
    ensure!(!found.is_empty(), "it has no struct with #[derive(Scheme)]");
    Ok(found)
}

pub fn alone_in_text(text: &str) -> Result<Declaration> {
    let mut all = in_text(text)?;
    ensure!(all.len() == 1, "it declares {} schemes, not one", all.len());
    Ok(all.remove(0))
}

pub fn built_in() -> Vec<Declaration> {
    thread_local! {
        static ALL: Vec<Declaration> =
            DECLARATIONS.iter().flat_map(|text| parse(text).expect("the library compiles")).collect();
    }
    ALL.with(Vec::clone)
}

pub fn named(declarations: Vec<Declaration>, name: &str) -> Result<Declaration> {
    let found = declarations.into_iter().find(|declaration| same_name(&declaration.name, name));
    found.with_context(|| format!("it does not declare {name}"))
}

/// The files in and below `folder` that declare a scheme of this name. Build folders are skipped.
pub fn files_declaring(folder: &Path, name: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        let is_skipped = entry.file_name().as_encoded_bytes().starts_with(b".")
            || path.join("CACHEDIR.TAG").exists();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) && !is_skipped {
            found.extend(files_declaring(&path, name));
        } else if path.extension().is_some_and(|extension| extension == "rs")
            && path.is_file()
            && let Ok(text) = fs::read_to_string(&path)
            && text.contains("#[scheme")
            && items::schemes(&text).is_ok_and(|all| all.iter().any(|it| same_name(&it.name, name)))
        {
            found.push(path);
        }
    }
    found.sort();
    found
}

/// Where the tables that `file` includes are looked for: at its crate's root, or else beside it.
pub fn crate_folder(file: &Path) -> Result<PathBuf> {
    let file = std::path::absolute(file)?;
    let root = file.ancestors().skip(1).find(|folder| folder.join("Cargo.toml").is_file());
    Ok(root.or(file.parent()).unwrap_or(&file).into())
}

/// A line for each of the front end's messages.
pub fn located(errors: syn::Error) -> anyhow::Error {
    let line = |error: syn::Error| format!("line {}: {error}", error.span().start().line);
    anyhow!(Vec::from_iter(errors.into_iter().map(line)).join("\n"))
}

fn parse(text: &str) -> syn::Result<Vec<Declaration>> {
    let parse = |item: Item| Ok(Declaration { input: item.parse()?, name: item.name });
    items::schemes(text)?.into_iter().map(parse).collect()
}
