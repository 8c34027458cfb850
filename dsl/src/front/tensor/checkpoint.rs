//! `#[checkpoint]`, with which a tensor scheme claims layers of a model.

use syn::ext::IdentExt;
use syn::{DeriveInput, Expr, ExprLit, Lit, Meta};

use crate::front::formula::attributes::{Setting, append};
use crate::front::formula::errors::bail;
use crate::front::formula::resolve::peel;
use crate::ir::tensor::{Checkpoint, Member};
use crate::ir::transform::MAX_BLOCK;

pub(super) fn parse(input: &DeriveInput, members: &[Member]) -> syn::Result<Option<Checkpoint>> {
    let (mut claim, mut settings, mut seen) = (None, Vec::new(), Vec::new());
    for attribute in input.attrs.iter().filter(|it| it.path().is_ident("checkpoint")) {
        if members.iter().all(|member| member.shape.is_empty() || member.is_optional) {
            bail!(attribute, "a scheme finds its layers by a tensor that is not optional");
        }
        if !matches!(attribute.meta, Meta::Path(_)) {
            append(attribute, &mut settings)?;
        }
        claim = Some(Checkpoint::default());
    }
    let Some(mut claim) = claim else { return Ok(None) };
    for Setting { key, value } in settings {
        let name = key.unraw().to_string();
        if seen.contains(&name) {
            bail!(key, "`{key}` is given twice; remove one");
        }
        match (members.iter().find(|member| member.name == name), peel(&value)) {
            (Some(member), Expr::Lit(ExprLit { lit: Lit::Int(number), .. }))
                if member.shape.is_empty() =>
            {
                claim.sources.push((name.clone(), number.base10_digits().into()));
            }
            (Some(_), _) => claim.sources.push((name.clone(), text(&value)?)),
            (None, _) if name == "quant_method" => claim.quant_method = Some(text(&value)?),
            (None, Expr::Array(list)) if name == "ignore" => {
                claim.ignored = list.elems.iter().map(text).collect::<syn::Result<_>>()?;
            }
            (None, _) if name == "ignore" => {
                bail!(value, "write a list, as in `ignore = [\"seed\"]`")
            }
            (None, _) if name == "input_vector" => claim.vectors[0] = Some(text(&value)?),
            (None, _) if name == "output_vector" => claim.vectors[1] = Some(text(&value)?),
            (None, _) if name == "input_hadamard" => claim.hadamard[0] = Some(block(&value)?),
            (None, _) if name == "output_hadamard" => claim.hadamard[1] = Some(block(&value)?),
            (None, _) => {
                bail!(
                    key,
                    "`{key}` is no field; `#[checkpoint]` takes those, `quant_method`, `ignore`, \
                     `input_vector`, `input_hadamard`, `output_hadamard` and `output_vector`"
                )
            }
        }
        seen.push(name);
    }
    Ok(Some(claim))
}

fn block(written: &Expr) -> syn::Result<usize> {
    let block = match peel(written) {
        Expr::Lit(ExprLit { lit: Lit::Int(number), .. }) => number.base10_parse().unwrap_or(0),
        _ => 0_usize,
    };
    if !block.is_power_of_two() || block > MAX_BLOCK {
        bail!(written, "write a power of two up to {MAX_BLOCK}, as in `input_hadamard = 128`");
    }
    Ok(block)
}

fn text(written: &Expr) -> syn::Result<String> {
    let Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) = peel(written) else {
        bail!(written, "write a name in quotes, as in `codes = \"qweight\"`");
    };
    Ok(text.value())
}
