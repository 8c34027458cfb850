//! Users' schemes that travel in a model file, as their declarations.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use nibblesmith::internal::{Sizes, tensor};
use nibblesmith::model::internal::{self, Declared};
use nibblesmith::model::{Matrix, Model};
use nibblesmith_dsl::front::tensor::parse_tensors_in;
use nibblesmith_dsl::ir::formula::Table;
use nibblesmith_dsl::ir::types::Number;
use proc_macro2::TokenTree;
use syn::Meta;

use super::source::{self, Declaration};
use super::{Blocks, Kind, Origin, Scheme, Settings};

/// Like [`Model::open`], but the matrices in schemes that the file declares are listed too.
/// [`dequantize`] reads them.
pub fn open(path: impl AsRef<Path>) -> Result<Model> {
    let parse = |declared: &Declared| tensor_scheme(declared).map_err(|error| format!("{error:#}"));
    Ok(internal::open_with_declared(path.as_ref(), parse)?)
}

/// Where the scheme of a matrix is found: in its file, or among the built-in ones.
pub fn origin(matrix: &Matrix) -> Origin {
    let (declared, settings) = (internal::declared(matrix), internal::settings(matrix));
    Origin {
        name: declared.map_or_else(|| matrix.format(), |it| it.0.into()),
        file: None,
        settings: settings.into_iter().collect(),
        text: declared.map(|it| it.1.declaration.clone()),
    }
}

/// The scheme of a matrix. One that its file declares is checked as any declaration is.
pub fn scheme(matrix: &Matrix) -> Result<Scheme> {
    let Some((name, declared)) = internal::declared(matrix) else { return origin(matrix).open() };
    let scheme = check(declared, &origin(matrix).settings);
    scheme.with_context(|| format!("cannot use the file's declaration of {name:?}"))
}

const OTHER_LAYOUT: &str = "it has another layout than the weights were written in";

fn check(declared: &Declared, settings: &Settings) -> Result<Scheme> {
    let scheme = Scheme::from_text(&declared.declaration, settings)?;
    ensure!(layout(&scheme)? == (declared.sizes, declared.layout), OTHER_LAYOUT);
    Ok(scheme)
}

fn layout(scheme: &Scheme) -> Result<(Option<Sizes>, u64)> {
    Ok(match &scheme.kind {
        Kind::Blocks(blocks) => (Some(blocks.sizes()), blocks.layout()?),
        Kind::Tensors(tensors) => (None, tensor::layout(&tensors.declaration)),
    })
}

/// The library keeps a declaration for good, so each text is parsed once.
fn tensor_scheme(declared: &Declared) -> Result<&'static tensor::Declaration> {
    static PARSED: Mutex<BTreeMap<String, &tensor::Declaration>> = Mutex::new(BTreeMap::new());
    let mut parsed = PARSED.lock().unwrap_or_else(PoisonError::into_inner);
    let scheme = match parsed.entry(declared.declaration.clone()) {
        Entry::Occupied(known) => *known.get(),
        Entry::Vacant(room) => {
            let found = source::alone_in_text(room.key())?;
            let scheme = parse_tensors_in(&found.input, None).map_err(source::located)?;
            *room.insert(Box::leak(scheme.into()))
        }
    };
    ensure!(tensor::layout(scheme) == declared.layout, OTHER_LAYOUT);
    Ok(scheme)
}

/// The scheme of a matrix that the library cannot read by itself: a block scheme that the file declares.
pub fn declared_blocks(matrix: &Matrix) -> Result<Option<Blocks>> {
    if internal::declared(matrix).is_none_or(|it| it.1.sizes.is_none()) {
        return Ok(None);
    }
    let Kind::Blocks(blocks) = scheme(matrix)?.kind else { unreachable!("it has its sizes") };
    Ok(Some(blocks))
}

/// As [`Model::dequantize`], for any matrix of a model that [`open`] gave.
pub fn dequantize(model: &Model, name: &str) -> Result<Vec<f32>> {
    if let Some(matrix) = model.matrix(name)
        && let Some(blocks) = declared_blocks(matrix)?
    {
        let rows = matrix.experts().unwrap_or(1) * matrix.shape()[0];
        return stored_rows(model, matrix, &blocks, 0..rows);
    }
    Ok(model.dequantize(name)?)
}

/// Some rows of one expert of such a matrix.
pub fn rows(model: &Model, matrix: &Matrix, expert: usize, rows: Range<usize>) -> Result<Vec<f32>> {
    let Some(blocks) = declared_blocks(matrix)? else {
        return Ok(model.experts(expert..expert + 1).rows(rows).dequantize(matrix.name())?);
    };
    let first = expert * matrix.shape()[0];
    stored_rows(model, matrix, &blocks, first + rows.start..first + rows.end)
}

fn stored_rows(
    model: &Model,
    matrix: &Matrix,
    blocks: &Blocks,
    rows: Range<usize>,
) -> Result<Vec<f32>> {
    let shape = [rows.len(), matrix.shape()[1]];
    blocks.dequantize(&internal::read_rows(model, matrix, blocks.sizes(), rows)?, shape)
}

/// How a file declares a scheme, unless that is built in.
pub fn declare(scheme: &Scheme) -> Result<Option<Declared>> {
    let Origin { name, settings, file, text: given } = &scheme.origin;
    if file.is_none() && given.is_none() {
        return Ok(None);
    }
    let (sizes, layout) = layout(scheme)?;
    let declared = Declared { declaration: text(scheme)?, sizes, layout };
    check(&declared, settings).with_context(|| format!("{name} cannot travel in a file"))?;
    Ok(Some(declared))
}

/// The declaration of a scheme, in a form that needs no other file.
pub fn text(scheme: &Scheme) -> Result<String> {
    let tables = match &scheme.kind {
        Kind::Blocks(Blocks::Compiled(_)) => &[][..],
        Kind::Blocks(Blocks::Interpreted(lowered)) => &lowered.tables,
        Kind::Tensors(tensors) => &tensors.declaration.tables,
    };
    Ok(with_tables_listed(&scheme.origin.declaration()?, tables))
}

/// The text of a declaration, with a list in place of each table that is included from a file.
fn with_tables_listed(declaration: &Declaration, tables: &[Table]) -> String {
    let mut text = declaration.text();
    for attribute in &declaration.input.attrs {
        let Meta::List(list) = &attribute.meta else { continue };
        let (tokens, mut table) = (Vec::from_iter(list.tokens.clone()), None);
        for pair in tokens.windows(2) {
            match pair {
                [TokenTree::Ident(name), TokenTree::Punct(colon)] if colon.as_char() == ':' => {
                    table = tables.iter().find(|table| *name == table.name);
                }
                [TokenTree::Ident(word), TokenTree::Group(path)]
                    if word == "include" && path.to_string().contains(['.', '/']) =>
                {
                    let call = word.span().join(path.span()).and_then(|span| span.source_text());
                    if let Some((call, table)) = call.zip(table) {
                        text = text.replacen(&call, &listed(table), 1);
                    }
                }
                _ => {}
            }
        }
    }
    text
}

fn listed(Table { shape, entries, .. }: &Table) -> String {
    let list = |items: Vec<String>| format!("[{}]", items.join(", "));
    let number = |number: &Number| match number {
        Number::Integer(value) => value.to_string(),
        Number::Float(value) => format!("{value:?}"),
    };
    let row = |entries: &[Number]| list(entries.iter().map(number).collect());
    match shape[..] {
        [_, columns] => list(entries.chunks(columns).map(row).collect()),
        _ => row(entries),
    }
}
