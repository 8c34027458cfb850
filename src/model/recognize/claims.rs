//! Users' schemes that claim a GGUF type id, or the tensors of a checkpoint.

use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::tensor::{Checkpoint, Declaration, Member};
use nibblesmith_dsl::ir::types::Type;

use super::module::{Module, Reading, given_shapes};
use super::{leave_out, settings};
use crate::Result;
use crate::model::described::{Declared, Described};
use crate::model::matrix::{Field, Matrix};
use crate::model::{Model, Tensor};
use crate::scheme::blocks::BlockFormat;
use crate::scheme::tensor::internal::Value;
use crate::scheme::tensor::shapes;

/// The schemes of a kernel that come before the built-in ones.
#[derive(Default)]
pub struct Claims {
    /// Those with a GGUF type id claim it, and each claims what a file declares with its layout.
    pub(crate) blocks: Vec<BlockFormat>,
    /// Those with `#[checkpoint]` claim its tensors, and each claims what a file declares with its layout.
    pub(crate) tensors: Vec<&'static Declaration>,
    /// With this, the caller reads any scheme that a file declares.
    pub(crate) parse: Option<Parse>,
}

/// Gives the tensor scheme that a file declares, or else says what is wrong with it.
pub type Parse = fn(&Declared) -> std::result::Result<&'static Declaration, String>;

impl Claims {
    pub(in crate::model) fn for_type(&self, id: Option<u32>) -> Option<&BlockFormat> {
        self.blocks.iter().find(|format| id.is_some() && format.gguf_type == id)
    }

    pub(in crate::model) fn for_declared(&self, scheme: &Described) -> Option<&BlockFormat> {
        self.blocks.iter().find(|format| scheme.is_read_by(format))
    }

    /// The layer of which `tensor` is the first that a scheme names, and that scheme.
    pub(super) fn by_codes<'m>(
        &self,
        model: &'m Model,
        tensor: &'m Tensor,
    ) -> Option<(Module<'m>, &'static Declaration)> {
        self.tensors.iter().filter(|_| model.gguf.is_none()).find_map(|&scheme| {
            let (claim, first) = (scheme.checkpoint.as_ref()?, required(scheme).next()?);
            let name = tensor.name.strip_suffix(&suffix(claim, first))?;
            let module = Module::new(model, name, tensor, first.shape.len());
            let is_method = claim.quant_method.as_ref().is_none_or(|method| {
                model.config.method().is_some_and(|given| given.eq_ignore_ascii_case(method))
            });
            let is_whole = required(scheme).all(|member| module.has(&suffix(claim, member)));
            (is_method && is_whole).then_some((module, scheme))
        })
    }

    /// The same, for a matrix's name or that of its first tensor.
    pub(super) fn by_name<'m>(
        &self,
        model: &'m Model,
        name: &str,
    ) -> Option<(Module<'m>, &'static Declaration)> {
        let prefix = name.strip_suffix("weight").unwrap_or(name);
        let mut found = model.starting_with(prefix).filter_map(|it| self.by_codes(model, it));
        found.find(|(module, _)| module.matrix_name() == name || module.codes.name == name)
    }
}

fn required(scheme: &Declaration) -> impl Iterator<Item = &Member> {
    scheme.members.iter().filter(|member| !member.shape.is_empty() && !member.is_optional)
}

fn suffix(claim: &Checkpoint, member: &Member) -> String {
    format!(".{}", claim.source(member))
}

pub(super) fn read(module: &Module, scheme: &'static Declaration) -> Result<Matrix> {
    let claim = scheme.checkpoint.as_ref().expect("only such schemes claim");
    let sources = scheme.members.iter().map(|member| claim.source(member));
    let named = claim.quant_method.iter().chain(&claim.ignored).map(String::as_str);
    let own = Vec::from_iter(sources.chain(named));
    settings::check(module.model, &own)?;
    settings::check_inputs(module)?;
    for name in &claim.ignored {
        _ = module.take(&format!(".{name}"));
    }
    let mut reading = Reading { scheme, shape: [0; 2], settings: Vec::new(), fields: Vec::new() };
    for member in &scheme.members {
        reading.fields.extend(field(module, claim, member)?.map(|field| (&*member.name, field)));
    }
    let fields = reading.in_order();
    let values = Vec::from_iter(fields.iter().map(Field::blank));
    reading.shape = shapes::infer(scheme, &values, &given_shapes(&fields))?;
    let vectors = claim.vectors.each_ref().map(|name| Some(format!(".{}", name.as_ref()?)));
    let (blocks, vectors) =
        (claim.hadamard.map(|block| block.unwrap_or(1)), vectors.each_ref().map(Option::as_deref));
    module.finish(module.transformed(module.choose(vec![reading])?, blocks, vectors)?)
}

/// `None` for an optional tensor that is not there.
fn field(module: &Module, claim: &Checkpoint, member: &Member) -> Result<Option<Field>> {
    let (source, suffix) = (claim.source(member), suffix(claim, member));
    let is_f32 = member.ty == Some(Type::Float(FloatFormat::F32));
    if !member.shape.is_empty() {
        let input = module.optional(&suffix)?.map(|it| if is_f32 { it.widened() } else { it });
        return Ok(input.map(Field::Tensor));
    } else if is_f32 && module.has(&suffix) {
        return module.number(&suffix, |value| value).map(Some);
    }
    let setting = module.config.setting(source);
    let value = match is_f32 {
        true => source.parse().ok().or(setting.as_f64()).map(|it| Value::Float(it as f32)),
        false => source.parse().ok().or(setting.as_i64()).map(Value::Integer),
    };
    let Some(value) = value else {
        leave_out!("the quantization settings have no number `{source}` for `{}`", member.name);
    };
    Ok(Some(Field::Value(value)))
}
