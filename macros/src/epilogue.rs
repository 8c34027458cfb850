//! Prints a checked epilogue as an `impl Epilogue`.

use nibblesmith_dsl::epilogue::{Epilogue, Expr, Extent, Identity, Operand, Operator};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::DeriveInput;
use syn::ext::IdentExt;

pub fn derive(input: &DeriveInput) -> TokenStream {
    match Epilogue::parse(input) {
        Ok(epilogue) => {
            let mut tokens = implement(input, &checks(&epilogue), &finish(&epilogue));
            tokens.extend(crate::epilogue_gpu::constructor(input, &epilogue));
            tokens
        }
        Err(error) => {
            // An empty impl keeps every use of the struct from failing as well.
            let mut tokens = implement(input, &quote!(), &quote!());
            tokens.extend(error.into_compile_error());
            tokens
        }
    }
}

// The parameters start with underscores because not every formula uses them all.
fn implement(input: &DeriveInput, checks: &TokenStream, finish: &TokenStream) -> TokenStream {
    let name = &input.ident;
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    quote! {
        #[automatically_derived]
        impl #parameters ::nibblesmith::Epilogue for #name #arguments #bounds {
            fn check(&self, _m: usize, _n: usize) -> ::nibblesmith::Result<()> {
                #checks
                ::nibblesmith::Result::Ok(())
            }

            #[inline(always)]
            fn finish(&self, _row: usize, _column: usize, _n: usize, _acc: &[f32], _y: &mut [f32]) {
                #finish
            }
        }
    }
}

fn checks(epilogue: &Epilogue) -> TokenStream {
    let check = |Operand { name, extent, .. }: &Operand| {
        let (label, variant) = (name.unraw().to_string(), format_ident!("{extent:?}"));
        let runtime = quote!(::nibblesmith::internal::epilogue);
        (*extent != Extent::Scalar).then(
            || quote!(#runtime::check_slice(#label, self.#name, #runtime::Extent::#variant, _m, _n)?;),
        )
    };
    epilogue.operands.iter().filter_map(check).collect()
}

/// A loop with no branches or bounds checks inside, which the compiler vectorizes.
fn finish(epilogue: &Epilogue) -> TokenStream {
    let mut printer = Printer { operands: &epilogue.operands, bindings: Vec::new() };
    let value = printer.expr(&epilogue.value);
    let bindings = printer.bindings;
    quote! {
        use ::nibblesmith::internal::epilogue as runtime;
        for run in runtime::Runs::new(_row, _column, _n, _acc, _y) {
            #(#bindings)*
            for index in 0..run.acc.len() {
                // In two statements, or clippy would ask the user for `+=`.
                let value = #value;
                run.y[index] = value;
            }
        }
    }
}

struct Printer<'a> {
    operands: &'a [Operand],
    /// Statements that fetch the operands before the loop.
    bindings: Vec<TokenStream>,
}

impl Printer<'_> {
    fn expr(&mut self, expr: &Expr) -> TokenStream {
        match expr {
            Expr::Acc => quote!(run.acc[index]),
            Expr::OldOutput => quote!(run.y[index]),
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
                quote!(runtime::#function(#(#arguments),*))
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
            Extent::PerRow => quote!(run.per_row(#values)),
            Extent::PerColumn => quote!(run.per_column(#values)),
            Extent::PerElement => quote!(run.per_element(#values)),
        };
        let varies_in_run = matches!(extent, Extent::PerColumn | Extent::PerElement);
        let fetched = match if_absent.map(identities) {
            None => select(quote!(self.#name)),
            Some(identities) => {
                let present = select(quote!(values));
                let absent = if varies_in_run {
                    quote!(&#identities[..run.acc.len()])
                } else {
                    quote!(#identities[0])
                };
                quote!(self.#name.map_or(#absent, |values| #present))
            }
        };
        let local = format_ident!("operand{}", self.bindings.len());
        self.bindings.push(quote!(let #local = #fetched;));
        if varies_in_run { quote!(#local[index]) } else { quote!(#local) }
    }
}

fn identities(identity: Identity) -> TokenStream {
    match identity {
        Identity::NegativeZero => quote!(runtime::NEGATIVE_ZEROS),
        Identity::Zero => quote!(runtime::ZEROS),
        Identity::One => quote!(runtime::ONES),
    }
}
