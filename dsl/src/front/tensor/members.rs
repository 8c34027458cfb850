//! The fields of a tensor scheme's struct.

use syn::ext::IdentExt;
use syn::{Data, DataStruct, DeriveInput, Fields, GenericArgument, PathArguments};

use crate::front::formula::attributes::append;
use crate::front::formula::errors::{Errors, bail};
use crate::front::formula::resolve;
use crate::ir::tensor::Member;
use crate::ir::types::Type;

const SCALARS: [&str; 9] = ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f32"];
const MORE_ELEMENTS: [&str; 5] = ["f16", "bf16", "e4m3", "e5m2", "e8m0"];

/// Each member, whose shape is still to be filled in, and that shape as it is written.
pub(super) fn parse(input: &DeriveInput) -> syn::Result<Vec<(Member, Vec<syn::Expr>)>> {
    let Data::Struct(DataStruct { fields: Fields::Named(declared), .. }) = &input.data else {
        bail!(input.ident, "a tensor scheme is a struct with named fields");
    };
    if input.generics.params.len() != 1 {
        bail!(input.generics, "a tensor scheme has one lifetime, and no other parameter");
    }
    let mut errors = Errors::default();
    let members = declared.named.iter().filter_map(|field| errors.keep(member(field))).collect();
    errors.finish().map(|()| members)
}

fn member(field: &syn::Field) -> syn::Result<(Member, Vec<syn::Expr>)> {
    let ident = field.ident.as_ref().expect("the fields are named");
    let (mut shape, mut listed) = (Vec::new(), Vec::<syn::Expr>::new());
    for attribute in &field.attrs {
        let is = |name: &str| attribute.path().is_ident(name);
        if is("shape") {
            append(attribute, &mut shape)?;
        } else if is("one_of") {
            append(attribute, &mut listed)?;
        } else if ["scheme", "table", "unpack", "checkpoint"].into_iter().any(is) {
            bail!(attribute, "this attribute belongs above the struct, not on a field");
        }
    }
    let optional = inside_option(&field.ty);
    let (ty, is_tensor) = member_type(optional.unwrap_or(&field.ty))?;
    if is_tensor && shape.is_empty() {
        bail!(ident, "`{ident}` is a tensor, and needs its shape, as in `#[shape(N, G)]`");
    }
    if !is_tensor && (!shape.is_empty() || optional.is_some()) {
        bail!(
            field.ty,
            "only a tensor has a shape or is optional; write `&'a [T]` or `Floats<'a>`"
        );
    }
    let mut one_of = Vec::new();
    for entry in &listed {
        let Some((min, max)) = ty.and_then(Type::range).filter(|_| !is_tensor) else {
            bail!(ident, "`#[one_of]` lists the values of an integer, which `{ident}` is not");
        };
        let value = resolve::constant(entry)?;
        match i64::try_from(value) {
            Ok(known) if one_of.contains(&known) => bail!(entry, "{value} is listed twice"),
            Ok(new) if (min..=max).contains(&value) => one_of.push(new),
            _ => bail!(entry, "{value} is outside the type of `{ident}`"),
        }
    }
    let (name, is_optional) = (ident.unraw().to_string(), optional.is_some());
    Ok((Member { name, ty, shape: Vec::new(), is_optional, one_of }, shape))
}

/// The type of a scalar or of a tensor's elements, and whether it is a tensor.
fn member_type(written: &syn::Type) -> syn::Result<(Option<Type>, bool)> {
    let name = |ty| last_segment(ty).map(|segment| segment.ident.to_string()).unwrap_or_default();
    if let syn::Type::Reference(reference @ syn::TypeReference { mutability: None, .. }) =
        peel(written)
        && let syn::Type::Slice(slice) = peel(&reference.elem)
    {
        let element = name(&slice.elem);
        if !SCALARS.iter().chain(&MORE_ELEMENTS).any(|known| *known == element) {
            bail!(
                slice.elem,
                "a tensor holds integers of 8 to 64 bits, `f32`, `f16`, `bf16`, `e4m3`, `e5m2` or \
                 `e8m0`; cut anything else out with `#[unpack]`"
            );
        }
        return Ok((Type::from_name(&element), true));
    }
    match name(written).as_str() {
        "Floats" => Ok((None, true)),
        "usize" => Ok((Some(Type::Unsigned(64)), false)),
        scalar if SCALARS.contains(&scalar) => Ok((Type::from_name(scalar), false)),
        _ => bail!(
            written,
            "a field of a tensor scheme is an integer, an `f32`, `&'a [T]`, `Floats<'a>`, or an \
             `Option` of the last two"
        ),
    }
}

fn inside_option(ty: &syn::Type) -> Option<&syn::Type> {
    let segment = last_segment(ty).filter(|segment| segment.ident == "Option")?;
    let PathArguments::AngleBracketed(arguments) = &segment.arguments else { return None };
    if let GenericArgument::Type(inner) = arguments.args.first()? { Some(inner) } else { None }
}

fn last_segment(ty: &syn::Type) -> Option<&syn::PathSegment> {
    if let syn::Type::Path(path) = peel(ty) { path.path.segments.last() } else { None }
}

/// Removes the invisible parentheses that `macro_rules!` adds.
fn peel(ty: &syn::Type) -> &syn::Type {
    if let syn::Type::Group(group) = ty { peel(&group.elem) } else { ty }
}
