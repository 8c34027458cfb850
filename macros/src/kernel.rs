//! `#[derive(Kernel)]`, in two steps: a derive cannot see another item, so it calls the macro
//! that the scheme's derive left under the scheme's name, which calls back with the numerics.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use nibblesmith_dsl::description::{self, Description};
use nibblesmith_dsl::gpu::{self, layout::Layout};
use nibblesmith_dsl::kernel::Kernel;
use nibblesmith_dsl::lock::Lock;
use nibblesmith_dsl::signature::Signature;
use nibblesmith_dsl::space::{Space, Tiling};
use nibblesmith_dsl::stable_hash;
use nibblesmith_dsl::variant::{Isa, Tile};
use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::ParseStream;
use syn::{DeriveInput, Error, Ident, LitStr, Result};

pub fn derive(input: &DeriveInput) -> TokenStream {
    match Kernel::parse(input) {
        Ok(Kernel { weights, .. }) => {
            quote! {
                // For a wrong name, this error says more than "cannot find macro" does.
                const _: usize = <#weights as ::nibblesmith::Scheme>::BLOCK;
                #weights! { [::nibblesmith::internal::finish_kernel] #input }
            }
        }
        Err(error) => stand_in(input, Some(error)),
    }
}

/// Takes the scheme's name and numerics, then the kernel's declaration.
pub fn finish(input: ParseStream) -> Result<TokenStream> {
    let (scheme, numerics, input): (LitStr, LitStr, DeriveInput) =
        (input.parse()?, input.parse()?, input.parse()?);
    if numerics.value().is_empty() {
        // The scheme has reported its own errors.
        return Ok(stand_in(&input, None));
    }
    Ok(expand(&input, scheme.value(), &numerics.value())
        .unwrap_or_else(|error| stand_in(&input, Some(error))))
}

fn expand(input: &DeriveInput, scheme: String, numerics: &str) -> Result<TokenStream> {
    let (kernel, name) = (Kernel::parse(input)?, &input.ident);
    let at_name = |message: String| Error::new(name.span(), message);
    let signature = kernel.signature(&numerics.parse().map_err(at_name)?)?;
    let manifest_folder = std::env::var_os("CARGO_MANIFEST_DIR").map(PathBuf::from);
    let lock_path = manifest_folder.as_deref().and_then(Lock::find);
    let lock = lock_path.as_deref().map(Lock::read).transpose().map_err(at_name)?;
    let lock = lock.unwrap_or_default().only(&signature.fingerprint());
    if let Some(folder) = std::env::var_os(description::VARIABLE) {
        let description = Description {
            name: name.to_string(),
            scheme,
            manifest_folder: manifest_folder.unwrap_or_default(),
            source: source_file(name),
            signature: signature.clone(),
            backends: kernel
                .cpu
                .then_some("cpu")
                .into_iter()
                .chain(kernel.gpus.iter().map(|backend| backend.name()))
                .map(String::from)
                .collect(),
            tiling: kernel.tiling.clone(),
        };
        describe(folder.as_ref(), &description).map_err(|error| {
            at_name(format!("cannot describe this kernel to the tuner: {error}"))
        })?;
    }

    let tiles =
        if kernel.cpu { compiled_tiles(&signature, &kernel.tiling, &lock) } else { Vec::new() };
    let bodies = gpu_bodies(&signature, &kernel.gpus, &lock);
    let modules: TokenStream = nibblesmith_templates::modules(&signature, &tiles).parse()?;
    let entries = tiles.iter().map(|&tile| {
        let only_on = tile.isa.architecture().map(|name| quote!(#[cfg(target_arch = #name)]));
        let (name, routines) =
            (tile.to_string(), nibblesmith_templates::routines(tile).parse::<TokenStream>()?);
        Ok(quote!(#only_on (#name, #routines)))
    });
    let entries = entries.collect::<Result<Vec<_>>>()?;
    // These two make Cargo expand the derive again when the lock file or the variable changes.
    let tracked_lock = lock_path.as_deref().and_then(Path::to_str).map(|path| {
        quote!(
            const _: &[u8] = ::core::include_bytes!(#path);
        )
    });
    let variable = description::VARIABLE;
    let package = std::env::var("CARGO_PKG_NAME").unwrap_or_default();
    let (optimized, signature, lock) = (is_optimized(), signature.to_string(), lock.to_string());
    let (weights, Tiling { m, n, k }) = (&kernel.weights, &kernel.tiling);
    Ok(quote! {
        impl ::nibblesmith::Kernel for #name {
            fn spec() -> &'static ::nibblesmith::internal::KernelSpec {
                // Outside the block below, whose names could hide the user's.
                type __Weights = #weights;
                {
                    use ::nibblesmith::internal::{KernelSource, KernelSpec, Routines};
                    use ::std::sync::LazyLock;
                    #modules
                    #tracked_lock
                    const _: ::core::option::Option<&str> = ::core::option_env!(#variable);
                    const SOURCE: KernelSource = KernelSource {
                        name: ::core::stringify!(#name),
                        package: #package,
                        optimized: #optimized,
                        signature: #signature,
                        tiling: [&[#(#m),*], &[#(#n),*], &[#(#k),*]],
                        lock: #lock,
                        pack: ::nibblesmith::internal::pack::<__Weights>,
                        tiles: &[#(#entries),*],
                        reader: ::nibblesmith::internal::gpu::Reader::of::<__Weights>(),
                        gpu_bodies: &[#(#bodies),*],
                    };
                    // SAFETY: the routines were generated just above, from this signature.
                    static SPEC: LazyLock<KernelSpec> = LazyLock::new(|| unsafe { KernelSpec::new(SOURCE) });
                    &SPEC
                }
            }
        }
    })
}

/// The error, and an impl that keeps uses of the kernel from adding more.
fn stand_in(input: &DeriveInput, error: Option<Error>) -> TokenStream {
    let (name, error) = (&input.ident, error.map(Error::into_compile_error));
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    quote! {
        #error
        impl #parameters ::nibblesmith::Kernel for #name #arguments #bounds {
            fn spec() -> &'static ::nibblesmith::internal::KernelSpec { ::core::unreachable!() }
        }
    }
}

/// Every instruction set's menu, and the lock file's winners.
fn compiled_tiles(signature: &Signature, tiling: &Tiling, lock: &Lock) -> Vec<Tile> {
    let mut tiles = Vec::new();
    for space in Isa::ALL.map(|isa| Space::new(signature, isa, tiling)) {
        let winners = lock.devices.values().flatten().filter_map(|entry| entry.variant());
        tiles.extend(winners.filter(|variant| space.allows(*variant)).map(|variant| variant.tile));
        tiles.extend(space.menu());
    }
    tiles.sort();
    tiles.dedup();
    tiles
}

/// The name and text of every back end's menu, and of what the lock file's winners need.
fn gpu_bodies(signature: &Signature, backends: &[gpu::Backend], lock: &Lock) -> Vec<TokenStream> {
    let layout = Layout::new(signature);
    let mut names: BTreeSet<_> =
        backends.iter().flat_map(|backend| backend.menu(&layout)).collect();
    let winners = lock.devices.values().flatten().filter_map(|entry| entry.variant.parse().ok());
    let configs = winners.map(|variant: gpu::Variant| variant.config);
    names.extend(
        configs.filter(|config| backends.contains(&config.backend())).map(gpu::Config::body),
    );
    let render = |name: String| {
        nibblesmith_templates::gpu_body(&layout, &name).map(|text| quote!((#name, #text)))
    };
    names.into_iter().filter_map(render).collect()
}

fn source_file(name: &Ident) -> PathBuf {
    let file = name.span().unwrap().local_file();
    file.and_then(|file| std::path::absolute(file).ok()).unwrap_or_default()
}

fn describe(folder: &Path, description: &Description) -> std::io::Result<()> {
    let text = description.to_string();
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join(format!("{:016x}", stable_hash(&text))), text)
}

/// A macro is told no profile, but it runs inside the compiler and can read its arguments.
fn is_optimized() -> bool {
    let arguments: Vec<String> =
        std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect();
    let level = arguments.iter().rev().find_map(|argument| argument.split_once("opt-level="));
    // Arguments in a file are unknown, and a false warning is worse than none.
    level.map_or(
        arguments.iter().any(|argument| argument == "-O" || argument.starts_with('@')),
        |(_, level)| level != "0",
    )
}
