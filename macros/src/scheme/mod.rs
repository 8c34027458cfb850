//! `#[derive(Scheme)]`: the trait's impl, and the macro that hands the numerics to kernels.

mod reader;
pub mod tensor;
mod writer;

use std::sync::atomic::{AtomicUsize, Ordering};

use nibblesmith_dsl::front::block::Scheme;
use nibblesmith_dsl::stable_hash;
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Visibility};

use crate::compiler::Runtime;

pub(crate) fn derive(input: &DeriveInput) -> TokenStream {
    let (numerics, block, block_bytes, items, checks) = match Scheme::parse(input) {
        Ok(scheme) => (
            scheme.numerics().to_string(),
            scheme.block(),
            scheme.block_bytes(),
            [reader::function(&scheme), writer::items(&scheme), gguf_type(&scheme)],
            size_check(input, scheme.block_bytes()),
        ),
        // A stub keeps the users of the scheme from adding errors of their own.
        Err(error) => {
            let stubs = [reader::stub(), writer::stub(), quote!()];
            (String::new(), 1, 1, stubs, error.into_compile_error())
        }
    };
    let (ident, name) = (&input.ident, input.ident.unraw().to_string());
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    let (callback, identity) = (callback(input, &name, &numerics), identity(&name, &numerics));
    quote! {
        #[automatically_derived]
        impl #parameters #Runtime::Scheme for #ident #arguments #bounds {
            const BLOCK: usize = #block;
            const BLOCK_BYTES: usize = #block_bytes;
            const NAME: &'static str = #name;
            const NUMERICS: &'static str = #numerics;
            const IDENTITY: ::core::primitive::u64 = #identity;
            #(#items)*
        }
        #checks
        #callback
    }
}

fn gguf_type(scheme: &Scheme) -> TokenStream {
    let id = scheme.gguf_type().into_iter();
    quote!(#(const GGUF_TYPE: ::core::option::Option<u32> = ::core::option::Option::Some(#id);)*)
}

/// Catches a field type that is not what its name says. Naming each field also tells the
/// `dead_code` lint that it is used, which it cannot see from a reader of bytes.
fn size_check(input: &DeriveInput, block_bytes: usize) -> TokenStream {
    let Data::Struct(data) = &input.data else { unreachable!("a scheme is a struct") };
    let (ident, fields) = (&input.ident, data.fields.members());
    let message =
        format!("the names of its field types say that `{ident}` has {block_bytes} bytes");
    quote! {
        const _: () = {
            #(let _ = ::core::mem::offset_of!(#ident, #fields);)*
            ::core::assert!(::core::mem::size_of::<#ident>() == #block_bytes, #message);
        };
    }
}

/// A hash of what a scheme's macro hands to kernels, which the scheme's type carries too.
pub(crate) fn identity(name: &str, numerics: &str) -> u64 {
    stable_hash(&format!("{name} {numerics}"))
}

/// A macro with the struct's name, so that whatever imports the one imports the other.
/// `Name! { [callback] rest }` expands to `callback! { rest "Name" "numerics" }`.
pub(crate) fn callback(input: &DeriveInput, name: &str, numerics: &str) -> TokenStream {
    // Exported macros share the crate's root. The count tells apart the structs that one
    // `macro_rules!` body declares, which have the same place in the source.
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let (ident, visibility) = (&input.ident, &input.vis);
    let span = ident.span().unwrap();
    let place = stable_hash(&format!("{name} {}:{}", span.line(), span.column()));
    let unique = format_ident!("__scheme_{place:x}_{}", COUNT.fetch_add(1, Ordering::Relaxed));
    let (export, inner_visibility) = match visibility {
        Visibility::Public(_) => (quote!(#[macro_export]), quote!(pub)),
        _ => (quote!(), quote!(pub(crate))),
    };
    // Directly inside a function, `#[macro_export]` warns; inside a module there, it does not.
    quote! {
        #[doc(hidden)]
        mod #unique {
            #[doc(hidden)]
            #export
            macro_rules! #unique {
                ([$($callback:tt)*] $($rest:tt)*) => {
                    $($callback)*! { $($rest)* #name #numerics }
                };
            }
            #inner_visibility use #unique as callback;
        }
        #[doc(hidden)]
        #visibility use #unique::callback as #ident;
    }
}
