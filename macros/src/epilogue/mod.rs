//! Prints a checked epilogue as an `impl Epilogue`.

mod clamped;
mod gpu;

use nibblesmith_dsl::front::epilogue::{Epilogue, Expr, Extent, Identity, Operand, Operator};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::DeriveInput;
use syn::ext::IdentExt;

use crate::compiler::Runtime;

pub fn derive(input: &DeriveInput) -> TokenStream {
    match Epilogue::parse(input) {
        Ok(epilogue) => {
            let (apply, reads_output) = apply(&epilogue);
            let (checks, clamped) = (checks(&epilogue), clamped::method(&epilogue));
            let mut tokens = implement(input, &checks, reads_output, &apply, clamped);
            tokens.extend(gpu::constructor(input, &epilogue));
            tokens
        }
        Err(error) => {
            // An empty impl keeps every use of the struct from failing as well.
            let mut tokens = implement(input, &quote!(), false, &quote!(_acc), None);
            tokens.extend(error.into_compile_error());
            tokens
        }
    }
}

// The parameters start with underscores because not every formula uses them all.
fn implement(
    input: &DeriveInput,
    checks: &TokenStream,
    reads_output: bool,
    apply: &TokenStream,
    clamped: Option<TokenStream>,
) -> TokenStream {
    let (name, runtime) = (&input.ident, quote!(#Runtime::internal::epilogue));
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    quote! {
        #[automatically_derived]
        impl #parameters #Runtime::Epilogue for #name #arguments #bounds {
            fn check(&self, _m: usize, _n: usize) -> #Runtime::Result<()> {
                #checks
                #Runtime::Result::Ok(())
            }

            #[inline(always)]
            fn reads_output(&self) -> bool {
                #reads_output
            }

            #[inline(always)]
            fn apply(&self, _segment: #runtime::Segment, _acc: #runtime::Lanes, _y: #runtime::Lanes) -> #runtime::Lanes {
                #apply
            }

            #clamped
        }
    }
}

fn checks(epilogue: &Epilogue) -> TokenStream {
    let check = |Operand { name, extent, any_type, .. }: &Operand| {
        let check = if *any_type { quote!(check_operand) } else { quote!(check_slice) };
        let (label, variant) = (name.unraw().to_string(), format_ident!("{extent:?}"));
        let runtime = quote!(#Runtime::internal::epilogue);
        (*extent != Extent::Scalar).then(
            || quote!(#runtime::#check(#label, self.#name, #runtime::Extent::#variant, _m, _n)?;),
        )
    };
    epilogue.operands.iter().filter_map(check).collect()
}

/// An inner loop with no branches or bounds checks, which the compiler vectorizes, and whether it
/// reads the output.
fn apply(epilogue: &Epilogue) -> (TokenStream, bool) {
    let mut printer =
        Printer { operands: &epilogue.operands, bindings: Vec::new(), reads_output: false };
    let value = printer.expr(&epilogue.value);
    let Printer { bindings, reads_output, .. } = printer;
    let tokens = quote! {
        #(#bindings)*
        let mut values = _acc;
        for (index, value) in values.iter_mut().enumerate() {
            *value = #value;
        }
        values
    };
    (tokens, reads_output)
}

struct Printer<'a> {
    operands: &'a [Operand],
    /// Statements that fetch the operands before the loop.
    bindings: Vec<TokenStream>,
    reads_output: bool,
}

impl Printer<'_> {
    fn expr(&mut self, expr: &Expr) -> TokenStream {
        match expr {
            Expr::Acc => quote!(_acc[index]),
            Expr::OldOutput => {
                self.reads_output = true;
                quote!(_y[index])
            }
            Expr::Literal(value) => {
                // As a decimal, 3.14159 would set off clippy in the user's crate.
                let bits = value.to_bits();
                quote!(f32::from_bits(#bits))
            }
            Expr::Operand { index, if_absent } => self.operand(*index, *if_absent),
            Expr::Negate(operand) => {
                let operand = self.term(operand);
                quote!(-#operand)
            }
            Expr::Binary(operator, left, right) => {
                let (left, right) = (self.term(left), self.term(right));
                match operator {
                    Operator::Add => quote!(#left + #right),
                    Operator::Subtract => quote!(#left - #right),
                    Operator::Multiply => quote!(#left * #right),
                    Operator::Divide => quote!(#left / #right),
                }
            }
            Expr::Call(function, arguments) => {
                let function = format_ident!("{}", function.name());
                let arguments = arguments.iter().map(|argument| self.expr(argument));
                quote!(#Runtime::internal::epilogue::#function(#(#arguments),*))
            }
        }
    }

    /// Like `expr`, but safe to put beside an operator.
    fn term(&mut self, expr: &Expr) -> TokenStream {
        let tokens = self.expr(expr);
        if matches!(expr, Expr::Binary(..) | Expr::Negate(_)) { quote!((#tokens)) } else { tokens }
    }

    fn operand(&mut self, index: usize, if_absent: Option<Identity>) -> TokenStream {
        let Operand { name, extent, .. } = &self.operands[index];
        let select = |values: TokenStream| match extent {
            Extent::Scalar => values,
            Extent::PerRow => quote!(_segment.per_row(#values)),
            Extent::PerColumn => quote!(_segment.per_column(#values)),
            Extent::PerElement => quote!(_segment.per_element(#values)),
        };
        let varies_in_segment = matches!(extent, Extent::PerColumn | Extent::PerElement);
        let fetched = match if_absent.map(identities) {
            None => select(quote!(self.#name)),
            Some(identities) => {
                let present = select(quote!(values));
                let absent = if varies_in_segment { identities } else { quote!(#identities[0]) };
                quote! {
                    // Not a closure, which would be compiled without the caller's target features.
                    if let ::core::option::Option::Some(values) = self.#name { #present } else { #absent }
                }
            }
        };
        let local = format_ident!("operand{}", self.bindings.len());
        self.bindings.push(quote!(let #local = #fetched;));
        if varies_in_segment { quote!(#local[index]) } else { quote!(#local) }
    }
}

fn identities(identity: Identity) -> TokenStream {
    match identity {
        Identity::NegativeZero => quote!(#Runtime::internal::epilogue::NEGATIVE_ZEROS),
        Identity::Zero => quote!(#Runtime::internal::epilogue::ZEROS),
        Identity::One => quote!(#Runtime::internal::epilogue::ONES),
    }
}
