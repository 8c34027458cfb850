//! The front end of tensor schemes: from a struct that borrows tensors to its [`Declaration`].

mod checkpoint;
mod members;
mod names;

use std::path::Path;

use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{DeriveInput, Ident, Token};

use super::formula::attributes::{Setting, append};
use super::formula::errors::{Errors, bail};
use super::formula::resolve::{self, Need};
use super::formula::scope::Scope;
use super::formula::tables;
use crate::ir::formula::Mistake;
use crate::ir::tensor::{DECODED, Declaration, Dimension, Unpacked};
use crate::ir::types::Type;
use names::{Names, Place};

/// Whether `input` declares a tensor scheme rather than a block scheme.
pub fn is_tensor_scheme(input: &DeriveInput) -> bool {
    input.generics.lifetimes().next().is_some()
}

/// Checks and lowers the declaration of a tensor scheme. The error may hold several messages.
pub fn parse_tensors(input: &DeriveInput) -> syn::Result<Declaration> {
    parse_tensors_in(input, Some(Path::new("")))
}

/// The same, where included files lie under `folder`. Without one, no file may be included.
pub fn parse_tensors_in(input: &DeriveInput, folder: Option<&Path>) -> syn::Result<Declaration> {
    let mut errors = Errors::default();
    let parsed =
        errors.keep(Attributes::parse(input, folder)).zip(errors.keep(members::parse(input)));
    let (attributes, fields) = errors.finish_with(parsed)?;
    let (mut members, shapes): (Vec<_>, Vec<_>) = fields.into_iter().unzip();
    let names = Names::new(input, &members, &shapes, &attributes)?;

    let mut errors = Errors::default();
    for (member, shape) in members.iter_mut().zip(&shapes) {
        member.shape =
            shape.iter().filter_map(|length| errors.keep(dimension(&names, length))).collect();
    }
    let unpacked =
        attributes.unpacked.iter().filter_map(|field| errors.keep(field.resolve(&names)));
    let unpacked = unpacked.collect();
    let group = errors.keep(names.resolve(Place::Value, &attributes.group, Need::Integer));
    let value = errors.keep(names.resolve(Place::Value, &attributes.value, Need::Number));
    let checkpoint = errors.keep(checkpoint::parse(input, &members));
    let ((group, value), checkpoint) = errors.finish_with(group.zip(value).zip(checkpoint))?;

    let origins = names.into_origins();
    let declaration = Declaration {
        name: input.ident.unraw().to_string(),
        members,
        tables: attributes.scope.tables,
        unpacked,
        group,
        value,
        blocks: attributes.blocks,
        texts: origins.iter().map(names::text).collect(),
        checkpoint,
        cases: Vec::new(),
    };
    declaration
        .lower()
        .map_err(|Mistake(at, message)| syn::Error::new_spanned(&origins[at.0], message))
}

fn dimension(names: &Names, written: &syn::Expr) -> syn::Result<Dimension> {
    let (length, may_be_one) = match resolve::peel(written) {
        syn::Expr::Binary(either) if matches!(either.op, syn::BinOp::BitOr(_)) => {
            if resolve::constant(&either.right).ok() != Some(1) {
                bail!(either.right, "the other length can only be 1, as in `#[shape(N | 1)]`");
            }
            (&*either.left, true)
        }
        _ => (written, false),
    };
    Ok(Dimension { length: names.resolve(Place::Shape, length, Need::Integer)?, may_be_one })
}

struct Attributes {
    group: syn::Expr,
    value: syn::Expr,
    blocks: Vec<usize>,
    /// Holds the tables.
    scope: Scope,
    unpacked: Vec<UnpackEntry>,
}

impl Attributes {
    fn parse(input: &DeriveInput, folder: Option<&Path>) -> syn::Result<Self> {
        let (mut settings, mut listed, mut unpacked) = (Vec::new(), Vec::new(), Vec::new());
        for attribute in &input.attrs {
            match attribute.path().get_ident().map(Ident::to_string).unwrap_or_default().as_str() {
                "scheme" => append(attribute, &mut settings)?,
                "table" => append(attribute, &mut listed)?,
                "unpack" => append(attribute, &mut unpacked)?,
                "row" | "derived" => bail!(attribute, "this attribute belongs to block schemes"),
                "shape" | "one_of" => bail!(attribute, "this attribute belongs on a field"),
                _ => {}
            }
        }
        let mut scope = Scope::default();
        scope.files.look_in(folder);
        listed.iter().try_for_each(|table| tables::declare(&mut scope, table))?;

        let (mut group, mut value, mut block) = (None, None, None);
        for Setting { key, value: given } in settings {
            let slot = match key.to_string().as_str() {
                "g" => &mut group,
                "value" => &mut value,
                "block" => &mut block,
                _ => bail!(
                    key,
                    "unknown key `{key}`; a tensor scheme takes `g`, `value` and `block`"
                ),
            };
            if slot.replace(given).is_some() {
                bail!(key, "`{key}` is given twice; remove one");
            }
        }
        let Some(value) = value else {
            let (name, example) = (&input.ident, "#[scheme(value = scales[n] * codes[n][k])]");
            bail!(name, "`{name}` needs `value`, the formula of a weight, as in `{example}`");
        };
        let blocks = block.as_ref().map_or(Ok(Vec::new()), blocks)?;
        Ok(Self { group: group.unwrap_or(syn::parse_quote!(0)), value, blocks, scope, unpacked })
    }
}

fn blocks(written: &syn::Expr) -> syn::Result<Vec<usize>> {
    let listed = match resolve::peel(written) {
        syn::Expr::Array(list) => list.elems.iter().collect(),
        single => vec![single],
    };
    let block = |entry: &syn::Expr| match usize::try_from(resolve::constant(entry)?) {
        Ok(block @ (DECODED | 4 | 8 | 16 | 32)) => Ok(block),
        _ => bail!(entry, "the block of a tensor scheme is 32, 16, 8, 4 or 1"),
    };
    listed.into_iter().map(block).collect()
}

/// `name: type = formula`, where the type may be `u(width)` or `i(width)`.
struct UnpackEntry {
    name: Ident,
    ty: Type,
    width: Option<syn::Expr>,
    formula: syn::Expr,
}

impl Parse for UnpackEntry {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let name: Ident = input.parse()?;
        if input.parse::<Token![:]>().is_err() {
            bail!(name, "`{name}` needs a type: write `{name}: u4 = ...`");
        }
        let types = "a field here is one value: `u4`, `i8`, `e2m1`, `u(width)` and the like";
        let written: Ident = input.parse().map_err(|error| syn::Error::new(error.span(), types))?;
        let (ty, width) = if (written == "u" || written == "i") && input.peek(syn::token::Paren) {
            let content;
            syn::parenthesized!(content in input);
            let ty = if written == "u" { Type::Unsigned(8) } else { Type::Signed(8) };
            (ty, Some(content.parse()?))
        } else {
            let ty = Type::from_name(&written.to_string()).filter(|ty| ty.width() <= 32);
            (ty.ok_or_else(|| syn::Error::new_spanned(&written, types))?, None)
        };
        input.parse::<Token![=]>()?;
        Ok(Self { name, ty, width, formula: input.parse()? })
    }
}

impl UnpackEntry {
    fn resolve(&self, names: &Names) -> syn::Result<Unpacked> {
        let integer = |syntax| names.resolve(Place::Unpack, syntax, Need::Integer);
        let width = self.width.as_ref().map(integer).transpose()?;
        Ok(Unpacked { ty: self.ty, width, formula: integer(&self.formula)? })
    }
}
