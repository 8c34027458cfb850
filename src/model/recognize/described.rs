//! The matrices whose scheme the metadata describes. Each is one tensor, with a row for each output.

use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::tensor::Declaration;
use nibblesmith_dsl::ir::types::Type;

use super::module::Module;
use super::{Claims, leave_out};
use crate::model::Tensor;
use crate::model::described::{Content, Described, Fields};
use crate::model::matrix::{Field, Input, Layout, Matrix};
use crate::scheme::tensor::cases;
use crate::scheme::tensor::internal::{Value, layout};
use crate::{ErrorKind, Result};

pub(super) fn read(module: &Module, claims: &Claims) -> Result<Matrix> {
    let scheme = module.codes.described.as_deref().expect("the caller has looked");
    let is_known = || scheme.declared.is_none() || claims.for_declared(scheme).is_some();
    let layout = match &scheme.fields {
        Some(fields) => tensors(module, declaration(module, scheme, claims)?, fields)?,
        None if claims.parse.is_some() || is_known() => {
            Layout::Blocks { tensor: module.codes.clone(), is_transposed: false }
        }
        None => leave_out!("{}", refusal(scheme, claims)),
    };
    let shape = *module.codes.shape.last_chunk().expect("a described tensor has rows");
    module.finish(module.matrix(shape, layout))
}

fn refusal(scheme: &Described, claims: &Claims) -> String {
    let blocks = claims.blocks.iter().map(|format| format.name);
    scheme.refusal(blocks.chain(claims.tensors.iter().map(|it| it.name.as_str())))
}

fn declaration(
    module: &Module,
    scheme: &Described,
    claims: &Claims,
) -> Result<&'static Declaration> {
    let Some(declared) = &scheme.declared else {
        let known = module.model.built_in.tensor_scheme(&scheme.name);
        return Ok(known.expect("the metadata has been checked"));
    };
    let own = claims.tensors.iter().find(|it| layout(it) == declared.layout);
    match (own, claims.parse) {
        (Some(own), _) => Ok(own),
        (None, Some(parse)) => parse(declared).map_err(|why| {
            let name = scheme.name.escape_debug();
            ErrorKind::InvalidFile
                .error(format!("the file's declaration of `{name}` is wrong: {why}"))
        }),
        (None, None) => leave_out!("{}", refusal(scheme, claims)),
    }
}

/// Cuts the tensor into the fields.
fn tensors(module: &Module, scheme: &'static Declaration, stored: &Fields) -> Result<Layout> {
    let (codes, experts) = (module.codes, module.experts().unwrap_or(1) as u64);
    let (mut fields, mut start) = (Vec::new(), codes.bytes.start);
    // A user's scheme is known by its layout, whatever its names. A built-in one has only those.
    let is_built_in = codes.described.as_ref().is_some_and(|it| it.declared.is_none());
    for (at, &(ref name, content)) in stored.list.iter().enumerate() {
        if is_built_in && scheme.members.get(at).is_some_and(|member| member.name != *name) {
            let (name, own) = (name.escape_debug(), &scheme.members[at].name);
            let why =
                format!("the file has the field `{name}` where `{}` has `{own}`", scheme.name);
            return Err(ErrorKind::InvalidFile.error(why));
        }
        let bytes = start..start + experts * content.bytes();
        start = bytes.end;
        let part =
            |ty: Type| Tensor { bytes, dtype: ty.to_string(), described: None, ..codes.clone() };
        let is_number = scheme.members.get(at).is_some_and(|member| member.shape.is_empty());
        fields.push(match content {
            Content::Absent => Field::Value(Value::Absent),
            Content::Integer(value) => Field::Value(Value::Integer(value)),
            Content::Bytes(ty @ Type::Float(FloatFormat::F32), 4) if is_number => {
                Field::Number(part(ty), |value| value)
            }
            Content::Bytes(ty, _) => Field::Tensor(Input {
                tensor: part(ty),
                ty,
                shape: Vec::new(),
                conversions: Vec::new(),
            }),
        });
    }
    cases(scheme, &Vec::from_iter(fields.iter().map(Field::blank)))
        .map_err(|error| ErrorKind::InvalidFile.error(error.to_string()))?;
    Ok(Layout::Tensors { scheme, fields, settings: Vec::new(), described: codes.described.clone() })
}
