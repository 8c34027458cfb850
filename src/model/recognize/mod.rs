//! Works out which tensors are matrices, and in which scheme.
//!
//! A layer is read only if every tensor of its module and every setting of the quantizer is
//! accounted for. Otherwise it is left out, with the reason.
//!
//! | what | module |
//! |---|---|
//! | a layer's tensors, and choosing among readings of them | `module` |
//! | the quantizer's settings that are known | `settings` |
//! | the order of axes | `axes` |
//! | the formats of safetensors, by their writers | `gptq`, `compressed`, `bitsandbytes`, `mlx`, `exl3`, `scaled` |
//! | formats that no scheme can be | `families` |
//! | a user's scheme | `claims` |
//! | a scheme that the metadata describes | `described` |
//! | GGUF, and its rotations | `gguf`, `prism` |

mod axes;
mod bitsandbytes;
mod claims;
mod compressed;
mod described;
mod exl3;
mod families;
pub(super) mod gguf;
mod gptq;
mod mlx;
mod module;
mod prism;
mod scaled;
mod settings;

use std::collections::HashMap;

use super::matrix::{Layout, Matrix, Named, Skipped};
use super::{Model, Tensor};
use crate::{Error, ErrorKind, Result};
pub use claims::{Claims, Parse};
use module::Module;

/// What follows a module's name in that of the tensor with its weights or their codes.
const CODES: [&str; 7] =
    [".weight", ".trellis", ".qweight", ".weight_packed", "._weight_qdata", "_blocks", ".blocks"];

/// Parts of the names of layers whose weights are not multiplied as a matrix, with what they are.
const NO_MATMUL: [(&str, &str); 3] = [
    ("conv", "it is the filter of a convolution"),
    ("norm", "it is applied elementwise"),
    ("lerp", "it is applied elementwise"),
];

/// Returns an error of the kind `Unsupported`, which becomes the reason for leaving a layer out.
macro_rules! leave_out {
    ($($reason:tt)+) => { return Err($crate::ErrorKind::Unsupported.error(format!($($reason)+))) };
}
use leave_out;

#[derive(Default)]
pub(super) struct Found {
    pub matrices: Vec<Matrix>,
    /// The names of each matrix's tensors, its codes first.
    pub members: Vec<Vec<String>>,
    pub skipped: Vec<Skipped>,
    /// Each layer, by its matrix's name and by that of its codes.
    pub names: HashMap<String, Named>,
}

impl Found {
    pub fn in_model(model: &Model) -> Self {
        let mut found = Self::default();
        // The tensors that belong to a layer, each with the reason if that is left out.
        let mut members = HashMap::<&str, Option<String>>::new();
        for codes in &model.tensors {
            let claim = model.claims.by_codes(model, codes);
            let Some(module) =
                claim.as_ref().map(|it| it.0.clone()).or_else(|| module_of(model, codes))
            else {
                continue;
            };
            let name = module.matrix_name();
            if found.names.contains_key(&name) {
                continue;
            }
            let outcome = match claim {
                Some((_, scheme)) => claims::read(&module, scheme),
                None if codes.described.is_some() => described::read(&module, &model.claims),
                None if model.gguf.is_some() => gguf::read(&module, &model.claims),
                None => read(&module),
            };
            let named = match outcome {
                Ok(matrix) => {
                    members.extend(module.taken().into_iter().map(|name| (name, None)));
                    found.members.push(module.taken().into_iter().map(Into::into).collect());
                    found.matrices.push(matrix);
                    Named::Matrix(found.matrices.len() - 1)
                }
                Err(error) => {
                    for tensor in module.tensors() {
                        members.entry(&tensor.name).or_insert(Some(error.to_string()));
                    }
                    Named::LeftOut(error)
                }
            };
            found.names.insert(codes.name.clone(), named.clone());
            found.names.insert(name, named);
        }
        for Tensor { name, .. } in model.tensors.iter().filter(|tensor| tensor.shape.len() >= 2) {
            let reason = members.remove(name.as_str());
            let is_layer = reason.is_some();
            if let Some(reason) = reason.unwrap_or_else(|| Some(no_matrix(model, name).to_string()))
            {
                found.skipped.push(Skipped { name: name.clone(), reason, is_layer });
            }
        }
        found
    }
}

/// The matrix `name`, if one of `claims` is for it.
pub(super) fn claimed(model: &Model, name: &str, claims: &Claims) -> Option<Result<Matrix>> {
    if let Some(codes) = model.tensor(name).filter(|tensor| tensor.described.is_some()) {
        return Some(described::read(&module_of(model, codes)?, claims));
    }
    if model.gguf.is_some() {
        let codes = model.tensor(name).filter(|it| claims.for_type(it.type_id).is_some())?;
        return Some(gguf::read(&module_of(model, codes)?, claims));
    }
    let (module, scheme) = claims.by_name(model, name)?;
    Some(claims::read(&module, scheme))
}

/// Why the tensor `name`, which is in no layer, is not a matrix.
pub(super) fn no_matrix(model: &Model, name: &str) -> Error {
    let tensor = model.tensor(name).expect("the caller has found it");
    let reason = if tensor.shape.len() < 2 {
        "it has fewer than two dimensions".into()
    } else if let Err(error) = families::check_tensor(model, name) {
        error.to_string()
    } else if let Some(reason) = no_matmul(tensor) {
        reason.into()
    } else if tensor.float_format().is_some() || model.gguf.is_some() {
        "it is not named like the weights of a layer".into()
    } else {
        let unknown =
            || format!("no known format has such a tensor of {}", tensor.dtype.escape_debug());
        settings::check_once(model).map_or_else(|error| error.to_string(), |()| unknown())
    };
    ErrorKind::Unsupported.error(reason)
}

/// The layer whose weights or codes are `codes`, going by its name.
fn module_of<'m>(model: &'m Model, codes: &'m Tensor) -> Option<Module<'m>> {
    let (name, rank) = (codes.name.as_str(), codes.shape.len());
    if rank < 2 || no_matmul(codes).is_some() {
        return None;
    }
    let is_projection = name.trim_end_matches('s').ends_with("proj") || name.ends_with("_weight");
    let is_fused =
        rank == 3 && is_projection && (name.contains("expert") || name.contains("feed_forward"));
    // PyTorch's own attention layer has `in_proj_weight`.
    let bare = (is_fused || name.ends_with("proj_weight")).then_some(name);
    let module = CODES.iter().find_map(|suffix| name.strip_suffix(suffix)).or(bare)?;
    // The codes of gpt-oss have a last dimension for the bytes of a group, and those of EXL3 for a ring.
    let own_rank = if name.ends_with("blocks") || name.ends_with(".trellis") { 3 } else { 2 };
    (rank >= own_rank).then(|| Module::new(model, module, codes, own_rank))
}

/// What a tensor is, if that is known to be no matrix.
fn no_matmul(tensor: &Tensor) -> Option<&'static str> {
    let name = tensor.name.as_str();
    if tensor.shape.contains(&0) {
        return Some("it is empty");
    }
    let is_weights = tensor.float_format().is_some() || tensor.type_id.is_some();
    let module = name.strip_suffix(".weight").filter(|_| is_weights)?;
    let word = module.rsplit('.').find(|word| word.parse::<usize>().is_err())?;
    if let Some((_, what)) =
        NO_MATMUL.iter().find(|(part, _)| word.contains(part) && !word.contains("proj"))
    {
        return Some(what);
    }
    let is_stack = match tensor.type_id {
        Some(_) => !name.contains("patch_embd"),
        None => ["expert", "moe", "switch_", "put_linear", "embed_q", "unembed_out"]
            .iter()
            .any(|part| name.contains(part)),
    };
    (tensor.shape.len() > 2 + usize::from(is_stack))
        .then_some("it has more dimensions than a matrix, and is not named like a stack of experts")
}

/// A layer of a safetensors model.
fn read(module: &Module) -> Result<Matrix> {
    let (codes, suffix) = (module.codes, module.codes_suffix());
    families::check_tensor(module.model, &codes.name)?;
    settings::check_inputs(module)?;
    if suffix == ".trellis" {
        return module.finish(exl3::read(module)?);
    }
    if codes.float_format().is_some() && !module.has(".weight.absmax") {
        return module.finish(plain(module)?);
    }
    settings::check_once(module.model)?;
    module.finish(match (suffix, codes.dtype.as_str()) {
        (".qweight", _) => gptq::read(module),
        (".weight", _) if module.has(".weight.absmax") => bitsandbytes::four_bits(module),
        (".weight", "i8") if module.has(".SCB") => bitsandbytes::eight_bits(module),
        (".weight", "u32") => mlx::read(module),
        (".weight_packed", "i32") => compressed::read(module),
        _ => scaled::read(module),
    }?)
}

fn plain(module: &Module) -> Result<Matrix> {
    if module.codes_suffix().ends_with("blocks") {
        leave_out!("it is named like the codes of MXFP4, but holds floats");
    }
    let [rows, columns] = module.input(module.codes_suffix())?.sides()?;
    let is_transposed = axes::is_transposed(module, [rows, columns])?;
    let shape = if is_transposed { [columns, rows] } else { [rows, columns] };
    Ok(module.matrix(shape, Layout::Blocks { tensor: module.codes.clone(), is_transposed }))
}
