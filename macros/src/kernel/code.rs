//! The generated code of one signature, which every scheme of a kernel with that signature shares.

use std::collections::BTreeSet;

use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::{Isa, Tile};
use nibblesmith_dsl::front::kernel::Kernel;
use nibblesmith_dsl::gpu;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::Lock;
use nibblesmith_templates::Code;
use proc_macro2::TokenStream;
use quote::quote;
use syn::Result;

use crate::compiler::is_only_checking;

/// A `KernelCode`, whose routines are added to `code`.
pub fn gather(
    code: &mut Code,
    kernel: &Kernel,
    signature: &Signature,
    architecture: &str,
    lock: &Lock,
) -> Result<TokenStream> {
    // Generated code holds none of the user's mistakes, and is most of what a check would read.
    if is_only_checking() {
        return Ok(quote!(KernelCode { signature: "", lock: "", tiles: &[], gpu_bodies: &[] }));
    }
    let lock = lock.only(&kernel.op.fingerprint(signature));
    let tiles = if kernel.cpu {
        compiled_tiles(signature, architecture, &kernel.tiling, &lock)
    } else {
        Vec::new()
    };
    let bodies = gpu_bodies(signature, &kernel.gpus, &lock);
    let entries = tiles.iter().zip(code.add(signature, &tiles)).map(|(tile, routines)| {
        let only_on: TokenStream = nibblesmith_templates::only_on(tile.isa).parse()?;
        let (name, routines) = (tile.to_string(), routines.parse::<TokenStream>()?);
        Ok(quote!(#only_on (#name, #routines)))
    });
    let entries = entries.collect::<Result<Vec<_>>>()?;
    let (signature, lock) = (signature.to_string(), lock.to_string());
    Ok(quote! {
        KernelCode {
            signature: #signature,
            lock: #lock,
            tiles: &[#(#entries),*],
            gpu_bodies: &[#(#bodies),*],
        }
    })
}

/// The default tiles and the lock file's winners of the sets that `architecture` can have.
fn compiled_tiles(
    signature: &Signature,
    architecture: &str,
    tiling: &Tiling,
    lock: &Lock,
) -> Vec<Tile> {
    let mut tiles = Vec::new();
    for isa in Isa::of(architecture) {
        let space = Space::new(signature, isa, tiling);
        let winners = lock.devices.values().flatten().filter_map(|entry| entry.variant());
        tiles.extend(winners.filter(|variant| space.allows(*variant)).map(|variant| variant.tile));
        tiles.extend(space.default_tiles());
    }
    tiles.sort();
    tiles.dedup();
    tiles
}

/// The name and text of every back end's default bodies, and of what the lock file's winners need.
fn gpu_bodies(signature: &Signature, backends: &[gpu::Backend], lock: &Lock) -> Vec<TokenStream> {
    let layout = Layout::new(signature);
    let mut names: BTreeSet<_> =
        backends.iter().flat_map(|backend| backend.default_bodies(&layout)).collect();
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
