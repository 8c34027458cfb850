//! The derives of nibblesmith. Use them through that crate.

mod epilogue;

use proc_macro::TokenStream;

/// Fuses the formula in `#[epilogue(...)]` into the end of a kernel. The trait of the same name
/// describes the formula.
#[proc_macro_derive(Epilogue, attributes(epilogue))]
pub fn derive_epilogue(input: TokenStream) -> TokenStream {
    epilogue::derive(&syn::parse_macro_input!(input)).into()
}
