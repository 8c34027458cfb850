//! `#[derive(Kernel)]`, in steps. A derive cannot see another item, so it calls the macro that the
//! first scheme's derive left under the scheme's name. Each such macro adds its name and numerics
//! and calls the next, and the last calls [`finish`]. Nor can a derive see the target, so it makes
//! the first call once for each architecture, under `#[cfg]`.

mod cases;
mod code;
mod describe;
mod tiling;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use nibblesmith_dsl::cpu::space::Tiling;
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::front::kernel::Kernel;
use nibblesmith_dsl::ir::numerics::{Map, Numerics};
use nibblesmith_dsl::ir::signature::{Mode, Op, Signature};
use nibblesmith_dsl::lock::Lock;
use nibblesmith_dsl::{description, same_name, stable_hash};
use nibblesmith_templates::Code;
use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::{DeriveInput, Error, Ident, LitStr, Result, Token, bracketed, parse_quote};

use crate::compiler::{Runtime, is_optimizing};
use crate::scheme::identity;
use crate::scheme::tensor::CASES;

/// One scheme of a kernel, or one numerics of a tensor scheme.
struct Member {
    path: syn::Path,
    name: String,
    signature: Signature,
    is_tensors: bool,
}

pub fn derive(input: &DeriveInput) -> TokenStream {
    let kernel = match Kernel::parse(input) {
        Ok(kernel) => kernel,
        Err(error) => return stand_in(input, quote!(&'w [u8]), Some(error)),
    };
    let named = &kernel.weights;
    let lists = Vec::from_iter(kernel.lists.iter().map(|list| format_ident!("{list}_schemes")));
    let next = |architecture: &str| ask(&lists, named, architecture, input);
    let known: BTreeSet<&str> = Isa::ALL.into_iter().filter_map(Isa::architecture).collect();
    let (on_known, elsewhere) = (known.iter().map(|name| next(name)), next(""));
    let any_scheme = quote!(#Runtime::internal::AnyScheme);
    quote! {
        // For a wrong name, this error says more than "cannot find macro" does.
        #(#[allow(elided_lifetimes_in_paths)] const _: () = <#named as #any_scheme>::IS_SCHEME;)*
        #(#[cfg(target_arch = #known)] #on_known)*
        #[cfg(not(any(#(target_arch = #known),*)))]
        #elsewhere
    }
}

/// Takes the names of a list's schemes, the macros of the lists that remain, the paths so far, the
/// architecture and the kernel's declaration.
pub fn add_list(input: ParseStream) -> Result<TokenStream> {
    let (names, lists, mut paths): (Vec<Ident>, _, _) = (list(input)?, list(input)?, list(input)?);
    paths.extend(names.iter().map(|name| parse_quote!(#Runtime::formats::#name)));
    Ok(ask(&lists, &paths, &input.parse::<LitStr>()?.value(), &input.parse()?))
}

/// Asks the next of `lists` for its names, or after the last, the first scheme for its numerics.
fn ask(
    lists: &[Ident],
    paths: &[syn::Path],
    architecture: &str,
    input: &DeriveInput,
) -> TokenStream {
    if let [first, others @ ..] = lists {
        return quote! {
            #Runtime::internal::#first! {
                [#Runtime::internal::add_list] [#(#others),*] [#(#paths),*] #architecture #input
            }
        };
    }
    let (first, others) = paths.split_first().expect("lists are not empty");
    quote! {
        #first! { #([#others])* [#Runtime::internal::finish_kernel] [#(#paths),*] #architecture #input }
    }
}

/// Takes the schemes' paths, the architecture, the kernel's declaration, then each scheme's name
/// and numerics.
pub fn finish(input: ParseStream) -> Result<TokenStream> {
    let text = || input.parse().map(|literal: LitStr| literal.value());
    let (paths, architecture): (Vec<syn::Path>, _) = (list(input)?, text()?);
    let declaration: DeriveInput = input.parse()?;
    let schemes = paths.into_iter().map(|path| Ok((path, text()?, text()?)));
    let schemes = schemes.collect::<Result<Vec<_>>>()?;
    let weights = match &schemes[..] {
        [(path, _, text)] if text.starts_with(CASES) => quote!(#path<'w>),
        _ => quote!(&'w [u8]),
    };
    if schemes.iter().any(|(.., text)| text.is_empty() || text == CASES) {
        // That scheme has reported its own errors.
        return Ok(stand_in(&declaration, weights, None));
    }
    let checks: TokenStream = schemes.iter().map(check_identity).collect();
    let expanded = Kernel::parse(&declaration).and_then(|kernel| {
        let members = members(&declaration, &kernel, schemes)?;
        let signatures = Vec::from_iter(members.iter().map(|member| &member.signature));
        tiling::check(&declaration, &kernel.tiling, &signatures)?;
        let described = members.iter().map(|member| (&*member.name, &member.signature));
        describe::to_tuner(&declaration.ident, &kernel, described);
        expand(&declaration.ident, &kernel, &architecture, &weights, &members)
    });
    let expanded = expanded.unwrap_or_else(|error| stand_in(&declaration, weights, Some(error)));
    Ok(quote!(#checks #expanded))
}

/// The macro at `path` gave the numerics, and the type at `path` will give the reader. A `type`
/// alias can shadow the type and leave the macro, so the two must prove to be of one scheme.
fn check_identity((path, name, numerics): &(syn::Path, String, String)) -> TokenStream {
    let expected = identity(name, numerics);
    let message = format!(
        "this type is not the scheme `{name}`, whose hidden macro has the same path; \
         rename a scheme with `use ... as`, not with `type`"
    );
    let assertion =
        quote_spanned!(path.span()=> ::core::assert!(__IDENTITY == #expected, #message));
    quote! {
        #[allow(elided_lifetimes_in_paths)]
        const _: () = {
            const __IDENTITY: ::core::primitive::u64 = <#path as #Runtime::internal::AnyScheme>::IDENTITY;
            #assertion
        };
    }
}

fn list<T: Parse>(input: ParseStream) -> Result<Vec<T>> {
    let content;
    bracketed!(content in input);
    Ok(content.parse_terminated(T::parse, Token![,])?.into_iter().collect())
}

/// `schemes` has the path, name and numerics of those that the kernel names, then of its lists'.
fn members(
    declaration: &DeriveInput,
    kernel: &Kernel,
    schemes: Vec<(syn::Path, String, String)>,
) -> Result<Vec<Member>> {
    let (mut members, is_list) = (Vec::<Member>::new(), schemes.len() > 1);
    let texts = Vec::from_iter(schemes.iter().map(|(_, name, text)| (&**name, &**text)));
    let kept = cases::numerics(declaration, &texts)?;
    for (index, ((path, name, text), kept)) in schemes.iter().zip(kept).enumerate() {
        let is_tensors = text.starts_with(CASES);
        if let Some(twin) = members.iter().find(|member| same_name(&member.name, name)) {
            // The user's own wins, so that a format added to a list breaks nobody.
            if index >= kernel.weights.len() {
                continue;
            }
            let message = format!(
                "`pack_as` cannot tell `{name}` from the `{}` before it; remove or rename one",
                twin.name
            );
            return Err(Error::new_spanned(path, message));
        }
        for text in kept {
            let numerics: Numerics =
                text.parse().map_err(|error| Error::new_spanned(path, error))?;
            let numerics = if kernel.wide { numerics.wide() } else { numerics };
            let signature = match kernel.signature(&numerics) {
                // A model's plain floats run beside its quantized weights, whatever their mode.
                Err(_) if is_list && matches!(numerics.map, Map::Plain(_)) => {
                    Signature::new(numerics, Mode::F32)
                        .map_err(|error| Error::new_spanned(path, error))
                }
                Err(error) if is_list => {
                    Err(Error::new(error.span(), format!("for `{name}`: {error}")))
                }
                result => result,
            };
            members.push(Member {
                path: path.clone(),
                name: name.clone(),
                signature: signature?,
                is_tensors,
            });
        }
    }
    Ok(members)
}

fn expand(
    name: &Ident,
    kernel: &Kernel,
    architecture: &str,
    weights: &TokenStream,
    members: &[Member],
) -> Result<TokenStream> {
    let at_name = |message: String| Error::new(name.span(), message);
    let manifest_folder = std::env::var_os("CARGO_MANIFEST_DIR").map(PathBuf::from);
    let lock_path = manifest_folder.as_deref().and_then(Lock::find);
    let lock = lock_path.as_deref().map(Lock::read).transpose().map_err(at_name)?;
    let lock = lock.unwrap_or_default();

    // The code stands beside the struct. Inside a function, all modules would be one unit of work for the compiler.
    let home = format_ident!("__kernel_{:x}", stable_hash(&name.to_string()));
    let (mut code, mut statics, mut specs) = (Code::default(), Vec::new(), Vec::new());
    // Compared as text, since a level may be NaN.
    let signatures: Vec<_> = members.iter().map(|member| member.signature.to_string()).collect();
    for (index, Member { path, name: scheme, signature, is_tensors }) in members.iter().enumerate()
    {
        let owner = signatures.iter().take_while(|other| **other != signatures[index]).count();
        let item = format_ident!("CODE_{owner}");
        if owner == index {
            let gathered = code::gather(&mut code, kernel, signature, architecture, &lock)?;
            statics.push(quote!(pub static #item: KernelCode = #gathered;));
        }
        let (spec, code) = (quote!(#Runtime::internal::KernelSpec), quote!(&#home::#item));
        specs.push(match is_tensors {
            true => {
                let claim = quote!(<#path<'static> as #Runtime::internal::AnyScheme>::CLAIM);
                quote!(#spec::of_tensors(#scheme, #claim, &SOURCE, #code))
            }
            false => quote!(#spec::new::<#path>(&SOURCE, #code)),
        });
    }
    let modules: TokenStream = code.modules().parse()?;
    // These two make Cargo expand the derive again when the lock file or the variable changes.
    let tracked_lock = lock_path.as_deref().and_then(Path::to_str).map(|path| {
        quote!(
            const _: &[u8] = ::core::include_bytes!(#path);
        )
    });
    let (variable, implemented) = (description::VARIABLE, kernel_trait(kernel.op));
    let package = std::env::var("CARGO_PKG_NAME").unwrap_or_default();
    let (optimized, count, Tiling { m, n, k }) = (is_optimizing(), specs.len(), &kernel.tiling);
    Ok(quote! {
        mod #home {
            #[allow(unused_imports)]
            use #Runtime::internal::{KernelCode, Routines};
            #modules
            #(#statics)*
            #tracked_lock
            const _: ::core::option::Option<&str> = ::core::option_env!(#variable);
        }

        impl #implemented for #name {
            type Weights<'w> = #weights;

            fn specs() -> &'static [#Runtime::internal::KernelSpec] {
                static SOURCE: #Runtime::internal::KernelSource = #Runtime::internal::KernelSource {
                    name: ::core::stringify!(#name),
                    package: #package,
                    optimized: #optimized,
                    tiling: [&[#(#m),*], &[#(#n),*], &[#(#k),*]],
                };
                // SAFETY: each scheme's code was generated just above, from numerics that
                // `check_identity` proves to be its own.
                static SPECS: ::std::sync::LazyLock<[#Runtime::internal::KernelSpec; #count]> =
                    ::std::sync::LazyLock::new(|| unsafe { [#(#specs),*] });
                &*SPECS
            }
        }
    })
}

/// The error, and an impl that keeps uses of the kernel from adding more.
fn stand_in(input: &DeriveInput, weights: TokenStream, error: Option<Error>) -> TokenStream {
    let (name, error) = (&input.ident, error.map(Error::into_compile_error));
    let implemented = kernel_trait(Kernel::parse(input).map_or(Op::Matmul, |kernel| kernel.op));
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    quote! {
        #error
        impl #parameters #implemented for #name #arguments #bounds {
            type Weights<'w> = #weights;
            fn specs() -> &'static [#Runtime::internal::KernelSpec] { ::core::unreachable!() }
        }
    }
}

fn kernel_trait(op: Op) -> TokenStream {
    match op {
        Op::Matmul => quote!(#Runtime::Kernel),
        Op::Conv => quote!(#Runtime::conv::ConvKernel),
    }
}
