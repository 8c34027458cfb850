//! The matrices whose scheme the metadata describes. Each is one tensor, with a row for each output.

use super::module::Module;
use super::{Claims, leave_out};
use crate::Result;
use crate::model::matrix::{Layout, Matrix};

pub(super) fn read(module: &Module, claims: &Claims) -> Result<Matrix> {
    let scheme = module.codes.described.as_deref().expect("the caller has looked");
    if scheme.declared.is_some() && !claims.takes_declared && claims.for_declared(scheme).is_none()
    {
        leave_out!("{}", scheme.refusal(claims.blocks.iter().map(|format| format.name)));
    }
    let shape = *module.codes.shape.last_chunk().expect("a described tensor has rows");
    let layout = Layout::Blocks { tensor: module.codes.clone(), is_transposed: false };
    module.finish(module.matrix(shape, layout))
}
