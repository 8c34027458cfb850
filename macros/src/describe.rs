//! Tells the tuner which kernels a crate derives.

use std::path::{Path, PathBuf};

use nibblesmith_dsl::description::{self, Description};
use nibblesmith_dsl::kernel::Kernel;
use nibblesmith_dsl::signature::Signature;
use nibblesmith_dsl::stable_hash;
use syn::Ident;

/// Does nothing unless the tuner runs this build. `members` has each scheme's name and signature.
pub fn to_tuner<'a>(
    name: &Ident,
    kernel: &mut Kernel,
    members: impl Iterator<Item = (&'a str, &'a Signature)>,
) {
    let Some(folder) = std::env::var_os(description::VARIABLE) else { return };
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
        let text = description.to_string();
        let path = Path::new(&folder).join(format!("{:016x}", stable_hash(&text)));
        std::fs::write(path, text).expect("the tuner's folder takes files");
    }
}
