//! Recognizes an epilogue that is only a bias and a clamp, which some tiles apply themselves.

use nibblesmith_dsl::front::epilogue::{Epilogue, Expr, Extent, Function, Operand, Operator};
use proc_macro2::TokenStream;
use quote::quote;

use crate::compiler::Runtime;

/// `Epilogue::clamped`, unless the formula has another form.
pub fn method(Epilogue { operands, value }: &Epilogue) -> Option<TokenStream> {
    let (sum, low, high) = match value {
        Expr::Call(Function::Relu, arguments) => {
            (&arguments[0], quote!(0.0), quote!(f32::INFINITY))
        }
        Expr::Call(Function::Clamp, arguments) => {
            (&arguments[0], limit(&arguments[1], operands)?, limit(&arguments[2], operands)?)
        }
        _ => (value, quote!(f32::NEG_INFINITY), quote!(f32::INFINITY)),
    };
    let bias = match sum {
        Expr::Acc => quote!(::core::option::Option::<&[f32]>::None),
        Expr::Binary(Operator::Add, left, right) => match (&**left, &**right) {
            (Expr::Acc, other) | (other, Expr::Acc) => {
                let Operand { name, optional, .. } = field(other, Extent::PerColumn, operands)?;
                if *optional {
                    quote!(self.#name)
                } else {
                    quote!(::core::option::Option::Some(self.#name))
                }
            }
            _ => return None,
        },
        _ => return None,
    };
    let clamped = quote!(#Runtime::internal::epilogue::Clamped);
    Some(quote! {
        fn clamped(&self) -> ::core::option::Option<#clamped<'_>> {
            ::core::option::Option::Some(#clamped::new(#bias, [#low, #high]))
        }
    })
}

/// A number or a scalar field, perhaps negated.
fn limit(expr: &Expr, operands: &[Operand]) -> Option<TokenStream> {
    match expr {
        Expr::Literal(value) => Some(value.to_bits()).map(|bits| quote!(f32::from_bits(#bits))),
        Expr::Negate(inner) => limit(inner, operands).map(|inner| quote!(-#inner)),
        _ => field(expr, Extent::Scalar, operands).map(|Operand { name, .. }| quote!(self.#name)),
    }
}

fn field<'a>(expr: &Expr, extent: Extent, operands: &'a [Operand]) -> Option<&'a Operand> {
    let Expr::Operand { index, .. } = expr else { return None };
    Some(&operands[*index]).filter(|operand| operand.extent == extent)
}
