//! Tells the tuner which kernels a crate derives.

use std::path::PathBuf;

use nibblesmith_dsl::description::{self, Description};
use nibblesmith_dsl::front::kernel::Kernel;
use nibblesmith_dsl::ir::signature::Signature;
use syn::Ident;

/// Does nothing unless the tuner runs this build. `members` has each scheme's name and signature.
pub fn to_tuner<'a>(
    name: &Ident,
    kernel: &Kernel,
    members: impl Iterator<Item = (&'a str, &'a Signature)>,
) {
    if std::env::var_os(description::VARIABLE).is_none() {
        return;
    }
    let manifest_folder = PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
    let file = name.span().unwrap().local_file();
    let source = file.and_then(|file| std::path::absolute(file).ok()).unwrap_or_default();
    for (scheme, signature) in members {
        let gpus = kernel.gpus.iter().map(|backend| backend.name());
        let backends = kernel.cpu.then_some("cpu").into_iter().chain(gpus);
        let description = Description {
            name: name.to_string(),
            scheme: scheme.into(),
            manifest_folder: manifest_folder.clone(),
            source: source.clone(),
            signature: signature.clone(),
            op: kernel.op,
            backends: backends.map(String::from).collect(),
            tiling: kernel.tiling.clone(),
        };
        eprintln!("{}", description.to_line());
    }
}
