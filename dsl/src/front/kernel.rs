//! The attributes of `#[derive(Kernel)]`.

use proc_macro2::Span;
use syn::meta::ParseNestedMeta;
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::{
    DeriveInput, Error, Ident, LitInt, Path, Result, Token, bracketed, parenthesized, token,
};

use crate::cpu::space::Tiling;
use crate::gpu;
use crate::ir::numerics::Numerics;
use crate::ir::signature::{Mode, Op, Signature};
use crate::ir::tensor;

/// The lists of built-in schemes.
const LISTS: [&str; 5] = ["ggml", "ik", "bonsai", "checkpoints", "exl3"];

/// A kernel's declaration, before its schemes are known.
pub struct Kernel {
    /// The paths of the schemes that it names.
    pub weights: Vec<Path>,
    /// The lists of built-in schemes that it also has.
    pub lists: Vec<&'static str>,
    /// The modes that it accepts, the preferred one first.
    activations: Vec<Activations>,
    /// What it computes.
    pub op: Op,
    /// Whether it has `packing = wide`: codes are stored in place of codebook indices.
    pub wide: bool,
    /// Whether it has CPU kernels.
    pub cpu: bool,
    /// The GPU back ends that it has.
    pub gpus: Vec<gpu::Backend>,
    /// Its `#[tiling]`.
    pub tiling: Tiling,
}

struct Activations {
    span: Span,
    /// The mode, given its group.
    mode: fn(usize) -> Mode,
    group: Option<usize>,
}

impl Kernel {
    /// Reads `#[kernel]` and `#[tiling]`.
    pub fn parse(input: &DeriveInput) -> Result<Self> {
        if !matches!(&input.data, syn::Data::Struct(data) if data.fields.is_empty())
            || !input.generics.params.is_empty()
        {
            let message =
                format!("a kernel has no fields or parameters; write `struct {};`", input.ident);
            return Err(Error::new(input.ident.span(), message));
        }
        let (mut weights, mut activations, mut backends, mut lists) =
            (None, None, None, [None, None, None]);
        let (mut op, mut wide) = (None, None);
        for attribute in &input.attrs {
            if attribute.path().is_ident("kernel") {
                attribute.parse_nested_meta(|meta| match key(&meta).as_str() {
                    "weights" => set(&mut weights, &meta, one_or_list::<Weights>),
                    "activations" => set(&mut activations, &meta, one_or_list::<Activations>),
                    "backends" => set(&mut backends, &meta, one_or_list::<Backend>),
                    "op" => set(&mut op, &meta, |input| {
                        either(input, Op::ALL.map(|op| (op.name(), op)))
                    }),
                    "packing" => set(&mut wide, &meta, |input| {
                        either(input, [("compact", false), ("wide", true)])
                    }),
                    other => Err(meta.error(format!(
                        "unknown key `{other}`; the keys are `weights`, `activations`, `backends`, \
                         `op` and `packing`"
                    ))),
                })?;
            } else if attribute.path().is_ident("tiling") {
                attribute.parse_nested_meta(|meta| {
                    match ["m", "n", "k"].iter().position(|axis| meta.path.is_ident(axis)) {
                        Some(axis) => set(&mut lists[axis], &meta, one_or_list::<Size>),
                        None => Err(meta.error(format!(
                            "unknown key `{}`; the keys are `m`, `n` and `k`",
                            key(&meta)
                        ))),
                    }
                })?;
            }
        }
        let missing =
            || Error::new(input.ident.span(), "name the scheme, as in `#[kernel(weights = Q4_0)]`");
        let [m, n, k] =
            lists.map(|list| list.into_iter().flatten().map(|Size(size)| size).collect());
        let float = Activations { span: input.ident.span(), mode: |_| Mode::F32, group: None };
        let backends = backends.unwrap_or(vec![Backend(None)]);
        let has = |wanted| backends.iter().any(|Backend(backend)| *backend == wanted);
        let (lists, weights): (Vec<_>, Vec<_>) = weights
            .ok_or_else(missing)?
            .into_iter()
            .map(|Weights(path)| path)
            .partition(|path| LISTS.iter().any(|list| path.is_ident(list)));
        Ok(Self {
            cpu: has(None),
            gpus: gpu::BACKENDS.into_iter().filter(|backend| has(Some(*backend))).collect(),
            weights,
            op: op.unwrap_or(Op::Matmul),
            wide: wide.unwrap_or(false),
            lists: LISTS
                .into_iter()
                .filter(|list| lists.iter().any(|it| it.is_ident(list)))
                .collect(),
            activations: activations.unwrap_or(vec![float]),
            tiling: Tiling { m, n, k },
        })
    }

    /// `numerics` with the first of the kernel's modes that they allow.
    pub fn signature(&self, numerics: &Numerics) -> Result<Signature> {
        let paired = self.activations.iter().map(|Activations { span, mode, group }| {
            let usual = if numerics.repeats { tensor::BLOCK } else { numerics.block };
            let mode = mode(group.unwrap_or(usual));
            if let Some(message) = self.op.refusal(mode) {
                return Err(Error::new(*span, message));
            }
            Signature::new(numerics.clone(), mode).map_err(|reason| Error::new(*span, reason))
        });
        paired.reduce(Result::or).expect("lists are not empty")
    }
}

fn key(meta: &ParseNestedMeta) -> String {
    quote::ToTokens::to_token_stream(&meta.path).to_string()
}

fn set<T>(
    slot: &mut Option<T>,
    meta: &ParseNestedMeta,
    parse: fn(ParseStream) -> Result<T>,
) -> Result<()> {
    if slot.is_some() {
        return Err(meta.error(format!("`{}` is given twice; remove one", key(meta))));
    }
    *slot = Some(parse(meta.value()?)?);
    Ok(())
}

/// The meaning of one of two words.
fn either<T: Copy>(input: ParseStream, words: [(&str, T); 2]) -> Result<T> {
    let [(first, _), (second, _)] = words;
    let error = input.error(format!("write `{first}`, which is the default, or `{second}`"));
    let name = input.parse::<Ident>().ok();
    let found = words.iter().find(|(word, _)| name.as_ref().is_some_and(|name| name == word));
    found.map(|(_, meaning)| *meaning).ok_or(error)
}

fn one_or_list<T: Parse>(input: ParseStream) -> Result<Vec<T>> {
    if !input.peek(token::Bracket) {
        return Ok(vec![input.parse()?]);
    }
    let content;
    let brackets = bracketed!(content in input);
    if content.is_empty() {
        return Err(Error::new(
            brackets.span.join(),
            "this list is empty; add an entry or remove the key",
        ));
    }
    Ok(content.parse_terminated(T::parse, Token![,])?.into_iter().collect())
}

struct Weights(Path);

impl Parse for Weights {
    fn parse(input: ParseStream) -> Result<Self> {
        let advice = "name the struct that derives `Scheme`, as in `weights = Q4K`";
        let path = input.parse::<Path>().map_err(|error| Error::new(error.span(), advice))?;
        match path.segments.iter().find(|segment| !segment.arguments.is_none()) {
            Some(segment) => {
                Err(Error::new(segment.arguments.span(), "a scheme has no parameters; remove them"))
            }
            None => Ok(Self(path)),
        }
    }
}

impl Parse for Activations {
    fn parse(input: ParseStream) -> Result<Self> {
        let name: Ident = input.parse()?;
        let mode: fn(usize) -> Mode = match name.to_string().as_str() {
            "f32" => |_| Mode::F32,
            "i16" => |group| Mode::I16 { group },
            "i8" => |group| Mode::I8 { group },
            "quantized" => |_| Mode::Quantized,
            _ => {
                let message = format!(
                    "`{name}` activations are not supported; write `f32`, `i16`, `i8`, \
                     `i8(group = 32)` or `quantized`"
                );
                return Err(Error::new(name.span(), message));
            }
        };
        let mut activations = Self { span: name.span(), mode, group: None };
        if input.peek(token::Paren) {
            let content;
            parenthesized!(content in input);
            let key: Ident = content.parse()?;
            if key != "group" || mode(0).group().is_none() {
                return Err(Error::new(
                    key.span(),
                    "the only option is the group of `i8` or `i16`, as in `i8(group = 32)`",
                ));
            }
            content.parse::<Token![=]>()?;
            activations.span = content.span();
            activations.group = Some(content.parse::<Size>()?.0);
        }
        Ok(activations)
    }
}

/// `None` is the CPU.
struct Backend(Option<gpu::Backend>);

impl Parse for Backend {
    fn parse(input: ParseStream) -> Result<Self> {
        let name: Ident = input.parse()?;
        if name == "cpu" {
            return Ok(Self(None));
        }
        let message = format!("unknown back end `{name}`; they are `cpu`, `wgsl` and `cuda`");
        let backend = name.to_string().parse().map_err(|_| Error::new(name.span(), message))?;
        Ok(Self(Some(backend)))
    }
}

struct Size(usize);

impl Parse for Size {
    fn parse(input: ParseStream) -> Result<Self> {
        let literal: LitInt = input.parse()?;
        match literal.base10_parse() {
            Ok(size @ 1..) => Ok(Self(size)),
            _ => Err(Error::new(literal.span(), "a size is a whole number from 1 up")),
        }
    }
}
