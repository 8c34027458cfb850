//! Users' schemes that travel in a model file, as their declarations.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nibblesmith::model::internal::{self, Declared, Described};
use nibblesmith::model::{Matrix, Model};
use nibblesmith_dsl::ir::formula::Table;
use nibblesmith_dsl::ir::types::Number;
use proc_macro2::TokenTree;
use syn::Meta;

use super::source::Declaration;
use super::{Blocks, Kind, Origin, Scheme, Settings};

/// Like [`Model::open`], but the matrices in schemes that the file declares are listed too.
/// [`dequantize`] reads them.
pub fn open(path: impl AsRef<Path>) -> Result<Model> {
    Ok(internal::open_with_declared(path.as_ref())?)
}

/// The scheme of a matrix, if its file declares it. It is checked as any declaration is.
pub fn scheme(matrix: &Matrix) -> Result<Option<Scheme>> {
    let Some((name, declared)) = internal::declared(matrix) else { return Ok(None) };
    let scheme = check(declared);
    scheme.map(Some).with_context(|| format!("cannot use the file's declaration of {name:?}"))
}

fn check(declared: &Declared) -> Result<Scheme> {
    let scheme = Scheme::from_text(&declared.declaration, &Settings::new())?;
    let Kind::Blocks(blocks) = &scheme.kind else { bail!("it is not a block scheme") };
    ensure!(
        blocks.sizes() == declared.sizes && blocks.layout()? == declared.layout,
        "it has another layout than the weights were written in"
    );
    Ok(scheme)
}

/// As [`Model::dequantize`], for any matrix of a model that [`open`] gave.
pub fn dequantize(model: &Model, name: &str) -> Result<Vec<f32>> {
    let declared = model.matrix(name).filter(|matrix| internal::declared(matrix).is_some());
    let Some(matrix) = declared else { return Ok(model.dequantize(name)?) };
    stored_rows(model, matrix, 0..matrix.experts().unwrap_or(1) * matrix.shape()[0])
}

/// Some rows of one expert of such a matrix.
pub fn rows(model: &Model, matrix: &Matrix, expert: usize, rows: Range<usize>) -> Result<Vec<f32>> {
    if internal::declared(matrix).is_none() {
        return Ok(model.experts(expert..expert + 1).rows(rows).dequantize(matrix.name())?);
    }
    let first = expert * matrix.shape()[0];
    stored_rows(model, matrix, first + rows.start..first + rows.end)
}

fn stored_rows(model: &Model, matrix: &Matrix, rows: Range<usize>) -> Result<Vec<f32>> {
    let Some(Scheme { kind: Kind::Blocks(blocks), .. }) = scheme(matrix)? else {
        unreachable!("a declared scheme is a block scheme")
    };
    let shape = [rows.len(), matrix.shape()[1]];
    blocks.dequantize(&internal::read_rows(model, matrix, rows)?, shape)
}

/// How a file describes the block scheme that `origin` opened as.
pub fn describe(origin: &Origin, blocks: &Blocks) -> Result<Described> {
    let name = origin.name.clone();
    let Blocks::Interpreted(scheme) = blocks else { return Ok(Described { name, declared: None }) };
    let declaration = with_tables_listed(&origin.declaration()?, &scheme.tables);
    let declared = Declared { declaration, sizes: blocks.sizes(), layout: blocks.layout()? };
    check(&declared).with_context(|| format!("{name} cannot travel in a file"))?;
    Ok(Described { name, declared: Some(declared) })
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
