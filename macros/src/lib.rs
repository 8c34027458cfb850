//! The derives of nibblesmith. Use them through that crate.

mod compiler;
mod epilogue;
mod kernel;
mod scheme;

use proc_macro::TokenStream;

/// Fuses the formula in `#[epilogue(...)]` into the end of a kernel. The trait of the same name
/// describes the formula.
#[proc_macro_derive(Epilogue, attributes(epilogue))]
pub fn derive_epilogue(input: TokenStream) -> TokenStream {
    epilogue::derive(&syn::parse_macro_input!(input)).into()
}

/// Generates matmul kernels from `#[kernel(...)]`, `#[tiling(...)]` and `#[only(...)]`. The trait
/// of the same name lists the keys.
#[proc_macro_derive(Kernel, attributes(kernel, tiling, only))]
pub fn derive_kernel(input: TokenStream) -> TokenStream {
    kernel::derive(&syn::parse_macro_input!(input)).into()
}

/// The step of `#[derive(Kernel)]` that lists such as `ggml` call.
#[doc(hidden)]
#[proc_macro]
pub fn add_list(input: TokenStream) -> TokenStream {
    syn::parse_macro_input!(input with kernel::add_list).into()
}

/// The last step of `#[derive(Kernel)]`, which the last scheme's own macro calls.
#[doc(hidden)]
#[proc_macro]
pub fn finish_kernel(input: TokenStream) -> TokenStream {
    syn::parse_macro_input!(input with kernel::finish).into()
}

/// The inner loops of `nibblesmith::affine`.
#[doc(hidden)]
#[proc_macro]
pub fn affine_kernels(_: TokenStream) -> TokenStream {
    nibblesmith_templates::affine::modules().parse().expect("the templates give Rust")
}

/// The tiles of `nibblesmith::conv`.
#[doc(hidden)]
#[proc_macro]
pub fn conv_tiles(_: TokenStream) -> TokenStream {
    nibblesmith_templates::conv::modules().parse().expect("the templates give Rust")
}

/// The GPU sources of `nibblesmith::affine`, as the constants `CUDA` and `WGSL`.
#[doc(hidden)]
#[proc_macro]
pub fn affine_sources(_: TokenStream) -> TokenStream {
    use nibblesmith_templates::affine::{CUDA, WGSL};
    quote::quote!(const CUDA: &str = #CUDA; const WGSL: &str = #WGSL;).into()
}

/// Makes a quantization format of a block's struct, from `#[scheme(...)]`, `#[unpack(...)]`,
/// `#[table(...)]`, `#[row(...)]` and `#[derived(...)]`. The trait of the same name has an example.
/// A struct that borrows tensors, with `#[shape(...)]` and `#[one_of(...)]` on its fields, gets the
/// trait `TensorScheme` instead.
#[proc_macro_derive(
    Scheme,
    attributes(scheme, unpack, table, row, derived, shape, one_of, checkpoint)
)]
pub fn derive_scheme(input: TokenStream) -> TokenStream {
    let input = syn::parse_macro_input!(input);
    let is_tensors = nibblesmith_dsl::front::tensor::is_tensor_scheme(&input);
    if is_tensors { scheme::tensor::derive(&input) } else { scheme::derive(&input) }.into()
}
