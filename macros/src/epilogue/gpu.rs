//! Prints a checked epilogue as the function `on_gpu`, which carries the formula as an expression
//! that is both CUDA and WGSL.

use nibblesmith_dsl::front::epilogue::{Epilogue, Expr, Extent, Identity, Operand, Operator};
use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::DeriveInput;
use syn::ext::IdentExt;

use crate::compiler::Runtime;

pub fn constructor(input: &DeriveInput, epilogue: &Epilogue) -> TokenStream {
    let (name, visibility) = (&input.ident, &input.vis);
    let (generics, arguments, bounds) = input.generics.split_for_impl();
    let (mut parameters, mut values, mut operands) = (Vec::new(), Vec::new(), Vec::new());
    for Operand { name, extent, optional, .. } in &epilogue.operands {
        // With the field's span, lints that the struct allows would fire on the parameter.
        let mut name = name.clone();
        name.set_span(Span::call_site());
        let tensor = quote!(#Runtime::gpu::Tensor<__Buffer>);
        let (parameter, value) = match (*extent == Extent::Scalar, optional) {
            (true, false) => (quote!(f32), quote!(gpu::Value::Scalar(#name))),
            (true, true) => (
                quote!(::core::option::Option<f32>),
                quote!(#name.map_or(gpu::Value::Absent, gpu::Value::Scalar)),
            ),
            (false, false) => (
                quote!(impl ::core::convert::Into<#tensor>),
                quote!(gpu::Value::Tensor(#name.into())),
            ),
            (false, true) => (
                quote!(::core::option::Option<#tensor>),
                quote!(#name.map_or(gpu::Value::Absent, gpu::Value::Tensor)),
            ),
        };
        let (label, extent) = (name.unraw().to_string(), quote::format_ident!("{extent:?}"));
        parameters.push(quote!(#name: #parameter));
        values.push(value);
        operands.push(quote!((#label, #Runtime::internal::epilogue::Extent::#extent)));
    }
    let expression = print(&epilogue.value);
    quote! {
        impl #generics #name #arguments #bounds {
            /// This epilogue for a GPU kernel, with device buffers in place of slices.
            #[allow(clippy::too_many_arguments)]
            #visibility fn on_gpu<__Buffer>(#(#parameters),*) -> #Runtime::gpu::Fused<__Buffer> {
                use #Runtime::internal::gpu;
                let __formula = &gpu::Formula { expression: #expression, operands: &[#(#operands),*] };
                let __values = [#(#values),*];
                // SAFETY: both were generated just above, from one checked formula.
                unsafe { gpu::fused(__formula, __values) }
            }
        }
    }
}

fn print(expr: &Expr) -> String {
    match expr {
        Expr::Acc => "acc".into(),
        Expr::OldOutput => "old_output".into(),
        Expr::Literal(value) => literal(*value),
        Expr::Operand { index, if_absent: None } => format!("operand{index}"),
        Expr::Operand { index, if_absent: Some(identity) } => {
            let identity = literal(match identity {
                Identity::NegativeZero => -0.0,
                Identity::Zero => 0.0,
                Identity::One => 1.0,
            });
            format!("or_else(has_operand{index}, operand{index}, {identity})")
        }
        Expr::Negate(operand) => format!("(-{})", print(operand)),
        Expr::Binary(operator, left, right) => {
            let operator = match operator {
                Operator::Add => '+',
                Operator::Subtract => '-',
                Operator::Multiply => '*',
                Operator::Divide => '/',
            };
            format!("({} {operator} {})", print(left), print(right))
        }
        Expr::Call(function, arguments) => {
            let arguments: Vec<String> = arguments.iter().map(print).collect();
            format!("op_{}({})", function.name(), arguments.join(", "))
        }
    }
}

/// Prints a float as a call, because WGSL refuses constant expressions that overflow.
fn literal(value: f32) -> String {
    format!("from_bits({:#010x}u)", value.to_bits())
}
