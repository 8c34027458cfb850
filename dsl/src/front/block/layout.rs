//! Where the struct's fields lie.

use syn::punctuated::Punctuated;
use syn::{Data, DataStruct, DeriveInput, Fields, Meta, Token};

use super::attributes::HeaderField;
use crate::front::formula::errors::{Errors, bail};
use crate::front::formula::resolve;
use crate::front::formula::scope::{Field, Scope, Source};
use crate::ir::types::Type;

const MAX_BLOCK_BYTES: usize = 1 << 16;

/// The limits that `#[repr]` puts on alignment.
struct Repr {
    packed: usize,
    align: usize,
}

/// A scope that holds the struct's fields.
pub(super) fn scope(input: &DeriveInput) -> syn::Result<Scope> {
    let name = &input.ident;
    let Data::Struct(DataStruct { fields: Fields::Named(declared), .. }) = &input.data else {
        bail!(name, "a scheme is a struct with named fields, as in `{{ d: f16, qs: [u8; 16] }}`");
    };
    if !input.generics.params.is_empty() {
        bail!(input.generics, "a scheme cannot be generic; declare a struct for each layout");
    }
    let mut errors = Errors::default();
    let repr = errors.keep(repr(input));
    let mut scope = Scope::default();
    for field in &declared.named {
        errors.keep(append(&mut scope, field));
    }
    let repr = errors.finish_with(repr)?;

    let fix = "declare the struct `#[repr(C, packed)]`, or give the padding a field";
    let mut struct_align = repr.align;
    for (field, declared) in scope.fields.iter().zip(&declared.named) {
        let align = repr.packed.min(field.ty.width() as usize / 8);
        struct_align = struct_align.max(align);
        if let Some(offset) = field.offset().filter(|offset| !offset.is_multiple_of(align)) {
            bail!(
                declared.ident,
                "padding moves `{}` from byte {offset} to byte {}; {fix}",
                field.name,
                offset.next_multiple_of(align)
            );
        }
    }
    let bytes = scope.block_bytes;
    if !bytes.is_multiple_of(struct_align) {
        let padded = bytes.next_multiple_of(struct_align);
        bail!(name, "padding at its end grows `{name}` from {bytes} to {padded} bytes; {fix}");
    }
    scope.owners = vec![None; 8 * bytes];
    Ok(scope)
}

/// Adds the fields of `#[row]`, which have no padding between them.
pub(super) fn add_header(scope: &mut Scope, header: &[HeaderField]) -> syn::Result<()> {
    let (mut errors, first) = (Errors::default(), scope.block_bytes);
    if let (0, [HeaderField(field), ..]) = (first, header) {
        bail!(field, "the struct has no field, so its blocks are empty; weights lie in the struct");
    }
    for HeaderField(field) in header {
        errors.keep(append(scope, field));
    }
    scope.header_bytes = scope.block_bytes - first;
    scope.owners.resize(8 * scope.block_bytes, None);
    errors.finish()
}

fn append(scope: &mut Scope, field: &syn::Field) -> syn::Result<()> {
    let name = scope.fresh_name(field.ident.as_ref().expect("the fields are named"))?;
    for attribute in &field.attrs {
        let is_any = |names: &[&str]| names.iter().any(|name| attribute.path().is_ident(name));
        if is_any(&["scheme", "table", "unpack", "derived", "row", "checkpoint"]) {
            bail!(attribute, "this attribute belongs above the struct, not on a field");
        }
        if is_any(&["shape", "one_of"]) {
            bail!(attribute, "this attribute belongs to tensor schemes, which borrow their fields");
        }
    }
    let (ty, shape) = resolve::array_type(&field.ty, MAX_BLOCK_BYTES)?;
    let ty = match (ty, shape.len()) {
        (Some(ty @ (Type::Unsigned(width) | Type::Signed(width))), 0 | 1)
            if matches!(width, 8 | 16 | 32 | 64) =>
        {
            ty
        }
        (Some(ty @ Type::Float(_)), 0 | 1) => ty,
        _ => bail!(
            field.ty,
            "a field of the struct is `u8` to `u64`, `i8` to `i64`, `f16`, `bf16`, `f32` or an \
             array of one of them; store other types as bytes and read them with `#[unpack]`"
        ),
    };
    let source = Source::Stored { offset: scope.block_bytes };
    let stored = Field { name, ty, length: shape.first().copied(), source };
    let end = scope.block_bytes + stored.total_bits() / 8;
    if end > MAX_BLOCK_BYTES {
        bail!(field.ty, "this field ends at byte {end}; keep a block within {MAX_BLOCK_BYTES}");
    }
    scope.block_bytes = end;
    scope.fields.push(stored);
    Ok(())
}

fn repr(input: &DeriveInput) -> syn::Result<Repr> {
    let (mut is_c, mut repr) = (false, Repr { packed: usize::MAX, align: 1 });
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("repr")) {
        for hint in attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)? {
            let bytes = match &hint {
                Meta::List(list) => list.parse_args::<syn::LitInt>()?.base10_parse::<u32>()?,
                _ => 1,
            };
            match hint.path().get_ident().map(ToString::to_string).as_deref() {
                Some("C") => is_c = true,
                Some("packed") => repr.packed = bytes.max(1) as usize,
                Some("align") => repr.align = repr.align.max(bytes as usize),
                _ => {}
            }
        }
    }
    if !is_c {
        bail!(input.ident, "add `#[repr(C)]`, so that the fields lie in the order written");
    }
    Ok(repr)
}
