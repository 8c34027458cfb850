//! `include(...)`: the entries of a table, from a text file or from a table that comes with us.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use super::errors::bail;
use crate::ir::types::{Number, Type};

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../tables/", $name, ".txt")))),*]
    };
}

const BUILT_IN: [(&str, &str); 7] =
    built_in!("iq1_s", "iq2_s", "iq2_xs", "iq2_xxs", "iq3_s", "iq3_xxs", "iq4_nl");

/// Where a declaration's files lie, and those that it has read.
#[derive(Default)]
pub(crate) struct Files {
    /// If empty, the folder of the manifest that Cargo is building, or else the current one.
    folder: PathBuf,
    /// Whether the declaration is data from elsewhere, which may name no file.
    are_refused: bool,
    pub read: Vec<PathBuf>,
}

impl Files {
    /// Paths start from `folder`. Without one, only built-in tables can be included.
    pub(crate) fn look_in(&mut self, folder: Option<&Path>) {
        self.folder = folder.map(Into::into).unwrap_or_default();
        self.are_refused = folder.is_none();
    }

    /// The `count` numbers that `call` includes.
    pub(crate) fn entries(
        &mut self,
        call: &syn::ExprCall,
        ty: Type,
        count: usize,
    ) -> syn::Result<Vec<Number>> {
        let arguments: Vec<_> = call.args.iter().map(super::resolve::peel).collect();
        let [syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(name), .. })] = arguments[..] else {
            bail!(call, "`include` takes one path in quotes, as in `include(\"tables/grid.txt\")`");
        };
        let source = name.value();
        let entries = self.text(&source).and_then(|text| numbers(&text, ty));
        match entries {
            Ok(entries) if entries.len() == count => Ok(entries),
            Ok(entries) => {
                bail!(name, "`{source}` has {} numbers, but the type says {count}", entries.len())
            }
            Err(problem) => bail!(name, "`{source}` {problem}"),
        }
    }

    fn text(&mut self, name: &str) -> Result<Cow<'static, str>, String> {
        if !name.contains(['.', '/']) {
            let known = BUILT_IN.iter().find(|(known, _)| *known == name);
            return known.map(|&(_, text)| text.into()).ok_or_else(|| {
                let names = BUILT_IN.map(|(name, _)| name).join(", ");
                format!("is none of the built-in tables ({names}); a file's path has a `.` or `/`")
            });
        }
        if self.are_refused {
            return Err("is a file, which a declaration given as text cannot include".into());
        }
        let manifest = std::env::var_os("CARGO_MANIFEST_DIR");
        let folder = match &manifest {
            Some(folder) if self.folder.as_os_str().is_empty() => Path::new(folder),
            _ => &self.folder,
        };
        let read = |path: PathBuf| Ok((std::fs::read(&path)?, path));
        let (bytes, path) =
            std::path::absolute(folder.join(name)).and_then(read).map_err(|error| {
                format!("cannot be read from the folder of `Cargo.toml`: {}", error.kind())
            })?;
        self.read.push(path);
        String::from_utf8(bytes).map(Cow::Owned).map_err(|_| "is not UTF-8 text".to_owned())
    }
}

/// Decimal numbers between spaces, commas and brackets. `#` starts a comment.
fn numbers(text: &str, ty: Type) -> Result<Vec<Number>, String> {
    let (mut numbers, range) = (Vec::new(), ty.range());
    let number = |word: &str| match range {
        None => word.parse().ok().filter(|value: &f32| value.is_finite()).map(Number::Float),
        Some((min, max)) => {
            word.parse().ok().filter(|value| (min..=max).contains(value)).map(Number::Integer)
        }
    };
    let is_gap = |letter: char| letter.is_whitespace() || matches!(letter, ',' | '[' | ']');
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (line, content) in (1..).zip(text.split(['\n', '\r'])) {
        let content = content.split_once('#').map_or(content, |(content, _)| content);
        for word in content.split(is_gap).filter(|word| !word.is_empty()) {
            numbers.push(number(word).ok_or_else(|| {
                format!("has {word:.40?} in line {line}, which is no decimal `{ty}`")
            })?);
        }
    }
    Ok(numbers)
}
