//! Finds the declarations of schemes in Rust source.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nibblesmith::internal::DECLARATIONS;
use nibblesmith_dsl::same_name;
use syn::DeriveInput;
use syn::ext::IdentExt;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;

/// A struct that derives `Scheme`.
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
    let found = in_text(&fs::read_to_string(path)?).map_err(located)?;
    ensure!(!found.is_empty(), "it has no struct with #[derive(Scheme)]");
    Ok(found)
}

pub fn built_in() -> Vec<Declaration> {
    DECLARATIONS.iter().flat_map(|text| in_text(text).expect("the library compiles")).collect()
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
            && let Ok(text) = fs::read_to_string(&path)
            && text.contains("#[scheme")
            && in_text(&text).is_ok_and(|all| named(all, name).is_ok())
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

fn in_text(text: &str) -> syn::Result<Vec<Declaration>> {
    let (mut items, mut found) = (syn::parse_file(text)?.items, Vec::new());
    while let Some(item) = items.pop() {
        match item {
            syn::Item::Mod(syn::ItemMod { content: Some((_, inner)), .. }) => items.extend(inner),
            syn::Item::Struct(item) if item.attrs.iter().any(derives_scheme) => {
                found
                    .push(Declaration { name: item.ident.unraw().to_string(), input: item.into() });
            }
            _ => {}
        }
    }
    found.reverse();
    Ok(found)
}

fn derives_scheme(attribute: &syn::Attribute) -> bool {
    let list = attribute.parse_args_with(Punctuated::<syn::Path, syn::Token![,]>::parse_terminated);
    let is_scheme =
        |path: &syn::Path| path.segments.last().is_some_and(|last| last.ident == "Scheme");
    attribute.path().is_ident("derive") && list.is_ok_and(|list| list.iter().any(is_scheme))
}
