//! Reads the fields of an epilogue's struct.

use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Fields, GenericArgument, Ident, PathArguments, Result, Type};

/// A field, before the formula has said how it is indexed.
pub(super) struct DeclaredOperand {
    pub name: Ident,
    pub is_slice: bool,
    pub any_type: bool,
    pub optional: bool,
}

pub(super) fn parse(input: &DeriveInput) -> Result<Vec<DeclaredOperand>> {
    let Data::Struct(data) = &input.data else {
        return Err(Error::new_spanned(&input.ident, "an epilogue must be a struct"));
    };
    if let Fields::Unnamed(fields) = &data.fields {
        let message = "name the fields, so that the formula can refer to them";
        return Err(Error::new_spanned(fields, message));
    }
    let mut errors = Vec::new();
    let fields = data.fields.iter().filter_map(|f| field(f).map_err(|e| errors.push(e)).ok());
    let fields = fields.collect();
    super::report(errors).map(|()| fields)
}

fn field(field: &syn::Field) -> Result<DeclaredOperand> {
    let name = field.ident.clone().expect("tuple structs have been refused");
    if ["acc", "y", "m", "n"].iter().any(|reserved| name.unraw() == reserved) {
        let message = format!("`{name}` has a meaning of its own in a formula; rename this field");
        return Err(Error::new_spanned(name, message));
    }
    if let Some(attribute) = field.attrs.iter().find(|attr| attr.path().is_ident("epilogue")) {
        return Err(Error::new_spanned(attribute, "the formula goes on the struct, not a field"));
    }
    let inside_option = option_argument(&field.ty);
    let ty = inside_option.unwrap_or(&field.ty);
    let any_type = last_segment(ty).is_some_and(|segment| segment.ident == "Operand");
    let is_slice = any_type || slice_element(ty).is_some();
    if !any_type && !is_f32(slice_element(ty).unwrap_or(ty)) {
        let message = "an operand must be written `f32`, `&[f32]` or `Operand`, which holds \
                       quantized and 16-bit values too, or be an `Option` of one of these";
        return Err(Error::new_spanned(&field.ty, message));
    }
    Ok(DeclaredOperand { name, is_slice, any_type, optional: inside_option.is_some() })
}

fn option_argument(ty: &Type) -> Option<&Type> {
    let segment = last_segment(ty).filter(|segment| segment.ident == "Option")?;
    let PathArguments::AngleBracketed(arguments) = &segment.arguments else { return None };
    let GenericArgument::Type(argument) = arguments.args.first()? else { return None };
    Some(argument)
}

fn slice_element(ty: &Type) -> Option<&Type> {
    let Type::Reference(reference) = ungrouped(ty) else { return None };
    let Type::Slice(slice) = ungrouped(&reference.elem) else { return None };
    reference.mutability.is_none().then_some(&slice.elem)
}

fn is_f32(ty: &Type) -> bool {
    last_segment(ty).is_some_and(|segment| segment.ident == "f32")
}

fn last_segment(ty: &Type) -> Option<&syn::PathSegment> {
    let Type::Path(path) = ungrouped(ty) else { return None };
    path.path.segments.last()
}

/// Looks through parentheses, including the invisible ones that `macro_rules!` adds.
fn ungrouped(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => ungrouped(&group.elem),
        Type::Paren(paren) => ungrouped(&paren.elem),
        _ => ty,
    }
}
