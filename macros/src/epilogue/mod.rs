//! Prints a checked epilogue as an `impl Epilogue`.

mod gpu;

use nibblesmith_dsl::front::epilogue::{Epilogue, Expr, Extent, Identity, Operand, Operator};
use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};
use syn::DeriveInput;
use syn::ext::IdentExt;

use crate::compiler::Runtime;

pub fn derive(input: &DeriveInput) -> TokenStream {
    match Epilogue::parse(input) {
        Ok(epilogue) => {
            let (apply, reads_output) = apply(&epilogue);
            let mut tokens = implement(input, &checks(&epilogue), reads_output, &apply);
            tokens.extend(gpu::constructor(input, &epilogue));
            tokens
        }
        Err(error) => {
            // An empty impl keeps every use of the struct from failing as well.
            let mut tokens = implement(input, &quote!(), false, &quote!());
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
) -> TokenStream {
    let name = &input.ident;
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
            fn apply(&self, _block: #Runtime::internal::epilogue::Block<'_>) {
                #apply
            }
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
    let operands = &epilogue.operands;
    let mut printer =
        Printer { operands, bindings: Vec::new(), rooms: Vec::new(), reads_output: false };
    let value = printer.expr(&epilogue.value);
    let Printer { bindings, rooms, reads_output, .. } = printer;
    let old = reads_output.then(|| quote!(let old = segment.old_output();));
    let varies_by_row = |it: &Operand| matches!(it.extent, Extent::PerRow | Extent::PerElement);
    let ignores_rows = !reads_output && !operands.iter().any(varies_by_row);
    let room = quote!([0.0; #Runtime::internal::epilogue::MAX_SEGMENT]);
    let tokens = quote! {
        #(let mut #rooms = #room;)*
        for segment in _block.segments(#ignores_rows) {
            #old
            #(#bindings)*
            for index in 0..segment.values.len() {
                // In two statements, or clippy would ask the user for `+=`.
                let value = #value;
                segment.values[index] = value;
            }
        }
    };
    (tokens, reads_output)
}

struct Printer<'a> {
    operands: &'a [Operand],
    /// Statements that fetch the operands before the loop.
    bindings: Vec<TokenStream>,
    /// Where operands of other types than `f32` are converted. The compiler drops unused ones.
    rooms: Vec<Ident>,
    reads_output: bool,
}

impl Printer<'_> {
    fn expr(&mut self, expr: &Expr) -> TokenStream {
        match expr {
            Expr::Acc => quote!(segment.values[index]),
            Expr::OldOutput => {
                self.reads_output = true;
                quote!(old[index])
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
        let room = format_ident!("room{}", self.rooms.len());
        let select = |values: TokenStream| match extent {
            Extent::Scalar => values,
            Extent::PerRow => quote!(segment.per_row(#values)),
            Extent::PerColumn => quote!(segment.per_column(#values, &mut #room)),
            Extent::PerElement => quote!(segment.per_element(#values, &mut #room)),
        };
        let varies_in_segment = matches!(extent, Extent::PerColumn | Extent::PerElement);
        let fetched = match if_absent.map(identities) {
            None => select(quote!(self.#name)),
            Some(identities) => {
                let present = select(quote!(values));
                let absent = if varies_in_segment {
                    quote!(&#identities[..segment.values.len()])
                } else {
                    quote!(#identities[0])
                };
                quote! {
                    // Not a closure, which would be compiled without the caller's target features.
                    if let ::core::option::Option::Some(values) = self.#name { #present } else { #absent }
                }
            }
        };
        self.rooms.extend(varies_in_segment.then_some(room));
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
