//! The matrices of a GGUF model. Each is one tensor, perhaps with a scale beside it.

use super::module::Module;
use super::{Claims, leave_out};
use crate::Result;
use crate::model::Tensor;
use crate::model::gguf::{self, Gguf};
use crate::model::matrix::{Layout, Matrix};
use crate::model::storage::Storage;
use crate::sys::error::ensure;

/// The start of the keys with which Bonsai 2 declares rotations.
const ROTATION: &str = "prism.hadamard.";

pub(super) fn read(module: &Module, claims: &Claims) -> Result<Matrix> {
    let (model, codes) = (module.model, module.codes);
    if model.block_format(claims, &codes.dtype, codes.type_id).is_none() {
        leave_out!("{}", gguf::why_unread(&codes.dtype, codes.type_id));
    }
    let scale = module.has(".scale").then(|| module.take(".scale")).transpose()?;
    let scale = scale.filter(|_| scale_name(codes).is_some()).map(|it| (it, &model.storage));
    module.finish(matrix(model.gguf.as_ref().expect("the model is GGUF"), codes, scale)?)
}

/// The tensor that multiplies all of `weights`, if the file has it.
pub(in crate::model) fn scale_name(weights: &Tensor) -> Option<String> {
    let module = weights.name.strip_suffix(".weight")?;
    // Gemma 4 scales its router's input with a vector of that name, as it would with a norm.
    (!module.ends_with("ffn_gate_inp")).then(|| format!("{module}.scale"))
}

/// Any tensor as a matrix. Dimensions before the last two count experts.
pub(in crate::model) fn matrix<R>(
    file: &Gguf<R>,
    tensor: &Tensor,
    scale: Option<(&Tensor, &Storage)>,
) -> Result<Matrix> {
    if is_rotated(file, &tensor.name) {
        leave_out!("`{ROTATION}*` rotates its input, which this version cannot do");
    }
    let (shape, experts) = match tensor.shape[..] {
        [] => ([1, 1], None),
        [k] => ([1, k], None),
        [n, k] => ([n, k], None),
        [ref stack @ .., n, k] if tensor.shape.contains(&0) => {
            ([stack.iter().product::<usize>() * n, k], None)
        }
        [ref stack @ .., n, k] => ([n, k], Some(stack.iter().product())),
    };
    let mut tensor_scales = vec![1.0];
    if let Some((scale, storage)) = scale {
        let count: usize = scale.shape.iter().product();
        if ![1, experts.unwrap_or(1)].contains(&count) || scale.float_format().is_none() {
            leave_out!(
                "its `scale` is {:?} of {}, not one float for each matrix",
                scale.shape,
                scale.dtype
            );
        }
        tensor_scales = storage.floats(scale)?;
        ensure!(
            tensor_scales.iter().all(|it| it.is_finite()),
            InvalidFile,
            "its `scale` is not finite"
        );
    }
    let layout = Layout::Blocks { tensor: tensor.clone(), is_transposed: false };
    Ok(Matrix { name: tensor.name.clone(), shape, experts, layout, tensor_scales })
}

/// Where the keys list no tensors that can be read, any may be rotated.
fn is_rotated<R>(file: &Gguf<R>, name: &str) -> bool {
    let listed = |key| file.get::<&[String]>(&format!("{ROTATION}{key}")).ok();
    let Some(forward) = listed("weight_names") else {
        return file.metadata().any(|(key, _)| key.starts_with(ROTATION));
    };
    forward.iter().chain(listed("inverse_weight_names").unwrap_or_default()).any(|it| it == name)
}
