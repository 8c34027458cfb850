//! A tensor scheme, with a value for each of its fields that is not a tensor.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nibblesmith::internal::tensor::{self, Held, Value};
use nibblesmith::model::internal::Content;
use nibblesmith_dsl::ir::formula::{Kind, Variable};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Numerics};
use nibblesmith_dsl::ir::tensor::{BLOCK, Case, DECODED, Declaration, Member};
use nibblesmith_dsl::ir::types::Type;

use super::{Settings, Weights, tables};
use crate::usage::{WrongUsage, did_you_mean};

/// What an integer is if no setting gives it: the usual group, and the usual width.
const USUAL_SIZE: i64 = 128;
const USUAL_CHOICE: i64 = 4;
/// The setting that also gives the length of groups that a tensor lists.
const GROUP: &str = "group";
/// In every float format, bytes of this value make a finite number that needs the whole format.
const FILL: u8 = 0x3b;

#[derive(Clone)]
pub struct Tensors {
    pub declaration: Arc<Declaration>,
    /// One for each member. Tensors are empty.
    values: Vec<Value<'static>>,
    /// The tensor that has the group of each column, if there is one, and the groups' length.
    listing: Option<(usize, usize)>,
}

/// What a matrix of the scheme is like, whatever its weights.
pub struct Sample {
    pub numerics: Numerics,
    pub matrix: Matrix,
    /// Each tensor's member, type and bytes.
    pub tensors: Vec<(usize, Type, usize)>,
}

impl Tensors {
    pub fn new(declaration: Arc<Declaration>, settings: &Settings) -> Result<Self> {
        let members = &declaration.members;
        let names_group =
            |member: &usize| declaration.group.has(&[], &|kind| kind == Kind::Field(*member));
        let listed = (0..members.len()).find(names_group);
        let settable = members
            .iter()
            .filter(|it| it.shape.is_empty() || it.is_optional || it.ty.is_none() || is_table(it));
        let mut keys = Vec::from_iter(settable.map(|member| &*member.name));
        keys.extend(listed.filter(|_| !keys.contains(&GROUP)).map(|_| GROUP));
        if let Some(key) = settings.keys().find(|key| !keys.contains(&key.as_str())) {
            let (name, hint) = (&declaration.name, did_you_mean(key, &keys));
            let known = if keys.is_empty() { "none".into() } else { keys.join(", ") };
            bail!(WrongUsage(format!("{name} has no setting `{key}`; it has {known}{hint}")));
        }
        let value = |member: &Member| value(member, settings.get(&member.name).map(String::as_str));
        let values = members.iter().map(value).collect::<Result<Vec<_>>>()?;
        let group = settings.get(GROUP).map_or(Ok(USUAL_SIZE), |text| integer(GROUP, text, &[]))?;
        let listing = listed.filter(|at| values[*at] != Value::Absent).zip(Some(group as usize));
        Ok(Self { declaration, values, listing })
    }

    /// The settings that choose `case`, and have `given` ones besides.
    pub fn settings_of(&self, case: &Case, given: &Settings) -> Settings {
        let labels = self.declaration.labels(case).into_iter().filter(|label| label.0 != "block");
        let mut settings =
            Settings::from_iter(labels.map(|(key, value)| (key.into(), value.to_lowercase())));
        let has_group = self.declaration.members.iter().any(|member| member.name == GROUP);
        if (has_group || self.listing.is_some()) && case.block < BLOCK {
            settings.insert(GROUP.into(), case.block.to_string());
        }
        settings.extend(given.clone());
        settings
    }

    pub fn has_row_scales(&self) -> bool {
        !self.declaration.group.uses(&[], Variable::Column)
    }

    /// Whether some lengths of a row would make it pack its weights decoded.
    pub fn may_decode(&self) -> bool {
        self.declaration.blocks.contains(&DECODED)
    }

    /// Every setting with its value.
    pub fn describe(&self) -> String {
        let setting = |(member, value): (&Member, &Value)| {
            let text = match *value {
                Value::Integer(value) => value.to_string(),
                Value::Float(value) => value.to_string(),
                Value::Tensor(_, bytes) if is_table(member) => tables::name_of(bytes)?.into(),
                Value::Tensor(ty, _) if member.ty.is_none() => ty.to_string(),
                Value::Tensor(..) => member.is_optional.then(|| "some".to_owned())?,
                Value::Absent => "none".into(),
            };
            Some(format!("{}={text}", member.name))
        };
        let members = &self.declaration.members;
        let mut all = Vec::from_iter(members.iter().zip(&self.values).filter_map(setting));
        let listing = self.listing.filter(|_| members.iter().all(|member| member.name != GROUP));
        all.extend(listing.map(|(_, length)| format!("{GROUP}={length}")));
        if all.is_empty() { "no settings".into() } else { all.join(",") }
    }

    pub fn sample(&self, shape: [usize; 2]) -> Result<Sample> {
        let groups = self.groups(shape[1]);
        let blank = Held::blank(&self.declaration, &self.with_groups(&groups), shape)?;
        let mut values = Vec::from_iter(blank.iter().map(Held::value));
        let tensors = values.iter().enumerate().filter_map(|(member, value)| match *value {
            Value::Tensor(ty, bytes) => Some((member, ty, bytes.len())),
            _ => None,
        });
        let tensors = Vec::from_iter(tensors);
        let fill = vec![FILL; tensors.iter().map(|tensor| tensor.2).max().unwrap_or(0)];
        for &(member, ty, bytes) in tensors.iter().filter(|tensor| tensor.1.is_float()) {
            values[member] = Value::Tensor(ty, &fill[..bytes]);
        }
        for value in values.iter_mut().filter(|value| **value == Value::Float(0.0)) {
            *value = Value::Float(1.0);
        }
        let records = tensor::open(&self.declaration, &values, shape)?;
        Ok(Sample { numerics: records.numerics().clone(), matrix: records.matrix, tensors })
    }

    /// The name of each field, and what a file holds of it for a matrix of this shape.
    pub fn contents(&self, shape: [usize; 2]) -> Result<Vec<(String, Content)>> {
        let lengths =
            self.with_values(shape[1], |it| tensor::lengths(&self.declaration, it, shape))?;
        let content = |(value, bytes): (&Value, usize)| match *value {
            Value::Absent => Content::Absent,
            Value::Integer(value) => Content::Integer(value),
            Value::Float(_) => Content::Bytes(Type::Float(FloatFormat::F32), 4),
            Value::Tensor(ty, _) => Content::Bytes(ty, bytes as u64),
        };
        let names = self.declaration.members.iter().map(|member| member.name.clone());
        Ok(names.zip(self.values.iter().zip(lengths).map(content)).collect())
    }

    pub fn quantize(&self, weights: &[f32], shape: [usize; 2]) -> Result<Weights> {
        let saturate =
            |values: &[Value]| tensor::saturate(&self.declaration, values, weights, shape, None);
        self.open(&self.with_values(shape[1], saturate)?, shape)
    }

    /// Calls `action` with what a quantizer starts from, for rows of `k` weights.
    pub fn with_values<T>(&self, k: usize, action: impl FnOnce(&[Value]) -> T) -> T {
        action(&self.with_groups(&self.groups(k)))
    }

    fn open(&self, held: &[Held], shape: [usize; 2]) -> Result<Weights> {
        let values = Vec::from_iter(held.iter().map(Held::value));
        let records = tensor::open(&self.declaration, &values, shape)?;
        let read = |row, block, lane, words: &mut _| records.read(row, block, lane, words);
        Weights::new(records.numerics(), records.matrix.clone(), &read)
    }

    /// The bytes of the tensor that lists groups, for columns in order.
    fn groups(&self, k: usize) -> Vec<u8> {
        let Some((member, length)) = self.listing else { return Vec::new() };
        let size = self.declaration.members[member].ty.map_or(0, |ty| ty.width() as usize / 8);
        (0..k).flat_map(|column| (column / length).to_le_bytes().into_iter().take(size)).collect()
    }

    fn with_groups<'a>(&self, groups: &'a [u8]) -> Vec<Value<'a>> {
        let mut values: Vec<Value> = self.values.clone();
        if let Some((member, _)) = self.listing
            && let Value::Tensor(ty, _) = values[member]
        {
            values[member] = Value::Tensor(ty, groups);
        }
        values
    }
}

fn value(member: &Member, text: Option<&str>) -> Result<Value<'static>> {
    let (name, choices) = (&member.name, &member.one_of);
    let wrong = |wanted| WrongUsage(format!("`{name}` is {wanted}, not `{}`", text.unwrap_or("")));
    let half = Type::Float(FloatFormat::F16);
    Ok(match (member.ty, text) {
        (Some(ty), _) if is_table(member) => {
            let table = tables::named(text.unwrap_or(tables::USUAL));
            Value::Tensor(ty, table.context(wrong("nf4 or fp4"))?)
        }
        // The quantizer chooses a float that is 0.
        (Some(ty), _) if member.shape.is_empty() && ty.is_float() => Value::Float(
            text.map_or(Some(0.0), |text| text.parse().ok()).context(wrong("a number"))?,
        ),
        (_, Some(text)) if member.shape.is_empty() => Value::Integer(integer(name, text, choices)?),
        (_, None) if member.shape.is_empty() => Value::Integer(match choices[..] {
            [] => USUAL_SIZE,
            [first, ..] if !choices.contains(&USUAL_CHOICE) => first,
            _ => USUAL_CHOICE,
        }),
        (_, None | Some("none")) if member.is_optional => Value::Absent,
        (ty, None | Some("some")) => Value::Tensor(ty.unwrap_or(half), &[]),
        (None, Some(text)) => {
            let ty = Type::from_name(text).filter(|ty| matches!(ty, Type::Float(_)));
            Value::Tensor(ty.context(wrong("f16, bf16 or f32"))?, &[])
        }
        (Some(_), Some(_)) => bail!(wrong("some or none")),
    })
}

/// Whether it is the levels of 4-bit codes, which a checkpoint brings along.
fn is_table(member: &Member) -> bool {
    matches!(&member.shape[..], [only] if only.length.as_integer() == Some(16))
        && member.ty == Some(Type::Float(FloatFormat::F32))
}

fn integer(name: &str, text: &str, choices: &[i64]) -> Result<i64> {
    let is_allowed = |value: &i64| match choices {
        [] => (1..=i64::from(i32::MAX)).contains(value),
        _ => choices.contains(value),
    };
    let value = text.parse().ok().filter(is_allowed);
    let wanted = if choices.is_empty() {
        "a whole number from 1 up".into()
    } else {
        format!("one of {choices:?}")
    };
    ensure!(value.is_some(), WrongUsage(format!("`{name}` is {wanted}, not `{text}`")));
    Ok(value.unwrap_or_default())
}
