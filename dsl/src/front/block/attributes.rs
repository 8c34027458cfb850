//! The syntax of `#[scheme]`, `#[table]`, `#[unpack]`, `#[derived]` and `#[row]`.

use syn::parse::{Parse, ParseStream};
use syn::{DeriveInput, Expr, Ident};

use crate::front::formula::attributes::{Definition, Setting, append};
use crate::front::formula::errors::{Errors, bail};
use crate::front::formula::resolve;
use crate::ir::numerics::{MAX_BLOCK, QUAD};

pub(super) struct Attributes {
    pub block: usize,
    pub value: Expr,
    pub write_if: Option<Expr>,
    pub gguf_type: Option<u32>,
    pub tables: Vec<Definition>,
    pub unpacked: Vec<Definition>,
    pub derived: Vec<Setting>,
    pub header: Vec<HeaderField>,
}

/// `name: type`, in `#[row]`.
pub(super) struct HeaderField(pub syn::Field);

impl Parse for HeaderField {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        syn::Field::parse_named(input).map(Self)
    }
}

impl Attributes {
    pub fn parse(input: &DeriveInput) -> syn::Result<Self> {
        let mut errors = Errors::default();
        let (mut settings, mut derived) = (Vec::new(), Vec::new());
        let (mut tables, mut unpacked, mut header) = (Vec::new(), Vec::new(), Vec::new());
        for attribute in &input.attrs {
            let name = attribute.path().get_ident().map(Ident::to_string).unwrap_or_default();
            errors.keep(match name.as_str() {
                "scheme" => append(attribute, &mut settings),
                "table" => append(attribute, &mut tables),
                "unpack" => append(attribute, &mut unpacked),
                "derived" => append(attribute, &mut derived),
                "row" => append(attribute, &mut header),
                "checkpoint" => Err(syn::Error::new_spanned(
                    attribute,
                    "this attribute belongs to tensor schemes; write `#[scheme(gguf = 900)]`",
                )),
                _ => Ok(()),
            });
        }
        errors.finish()?;
        let gguf_type = gguf_type(&mut settings)?;
        let (block, value, write_if) = scheme_keys(&input.ident, settings)?;
        Ok(Self { block, value, write_if, gguf_type, tables, unpacked, derived, header })
    }
}

/// Tensor schemes break most rules of block schemes, so they get one error instead of many.
pub(super) fn refuse_tensor_scheme(input: &DeriveInput) -> syn::Result<()> {
    if let Some(lifetime) = input.generics.lifetimes().next() {
        bail!(lifetime, "this scheme borrows tensors, but the struct of one block is needed here");
    }
    Ok(())
}

/// Takes the key `gguf` out of `settings`.
fn gguf_type(settings: &mut Vec<Setting>) -> syn::Result<Option<u32>> {
    let given = Vec::from_iter(settings.extract_if(.., |setting| setting.is("gguf")));
    match &given[..] {
        [] => Ok(None),
        [Setting { value, .. }] => match resolve::constant(value)?.try_into() {
            Ok(id) => Ok(Some(id)),
            Err(_) => bail!(value, "a GGUF type id is a `u32`"),
        },
        [_, Setting { key, .. }, ..] => bail!(key, "`{key}` is given twice; remove one"),
    }
}

/// `block`, `value` and `write_if`.
fn scheme_keys(name: &Ident, settings: Vec<Setting>) -> syn::Result<(usize, Expr, Option<Expr>)> {
    let (mut block, mut value, mut write_if) = (None, None, None);
    for Setting { key, value: given } in settings {
        let slot = match key.to_string().as_str() {
            "block" => &mut block,
            "value" => &mut value,
            "write_if" => &mut write_if,
            "g" => bail!(key, "`g` belongs to tensor schemes, which borrow their fields"),
            _ => {
                bail!(
                    key,
                    "unknown key `{key}`; `#[scheme]` takes `block`, `value`, `write_if` and `gguf`"
                )
            }
        };
        if slot.replace(given).is_some() {
            bail!(key, "`{key}` is given twice; remove one");
        }
    }
    let example = "as in `#[scheme(block = 32, value = d * qs[i])]`";
    let (block, value) = match (block, value) {
        (Some(block), Some(value)) => (block, value),
        (None, None) => bail!(name, "`{name}` needs a block length and a formula, {example}"),
        (None, _) => bail!(name, "`{name}` needs `block`, the weights in a block, {example}"),
        (_, None) => bail!(name, "`{name}` needs `value`, the formula of weight `i`, {example}"),
    };
    let length = resolve::constant(&block)?;
    match usize::try_from(length) {
        Ok(length @ 1..=MAX_BLOCK) if length == 1 || length.is_multiple_of(QUAD) => {
            Ok((length, value, write_if))
        }
        _ => bail!(
            block,
            "a block of {length} weights is not possible; \
             use a multiple of {QUAD} from {QUAD} to {MAX_BLOCK}, or 1 for a plain float"
        ),
    }
}
