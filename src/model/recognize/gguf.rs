//! The matrices of a GGUF model. Each is one tensor, perhaps with a scale beside it and a rotation in the metadata.

use super::module::Module;
use super::{Claims, leave_out, prism};
use crate::Result;
use crate::model::Tensor;
use crate::model::gguf::{self, Gguf};
use crate::model::matrix::{Layout, Matrix};
use crate::model::storage::Storage;
use crate::sys::error::ensure;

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
    let mut matrix =
        Matrix { tensor_scales, ..Matrix::new(tensor.name.clone(), shape, experts, layout) };
    matrix.transform.fixed = prism::transform(file, &tensor.name, shape[1])?;
    Ok(matrix)
}
