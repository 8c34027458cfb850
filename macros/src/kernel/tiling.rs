//! Refuses a `#[tiling]` value that would have no effect on any processor. Every architecture's
//! instruction sets count, so that the same source compiles for every target.

use std::collections::BTreeSet;

use nibblesmith_dsl::cpu::space::{MAX_DEPTH, Space, Tiling};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::signature::Signature;
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{DeriveInput, Error, Lit, Result};

/// A value must suit at least one of the kernel's `signatures`, which are not empty.
pub(crate) fn check(
    declaration: &DeriveInput,
    tiling: &Tiling,
    signatures: &[&Signature],
) -> Result<()> {
    if *tiling == Tiling::default() {
        return Ok(());
    }
    let mut tiles = BTreeSet::new();
    for (signature, isa) in signatures.iter().flat_map(|one| Isa::ALL.map(|isa| (one, isa))) {
        let space = Space::new(signature, isa, &Tiling::default());
        tiles.extend(space.tiles().iter().map(|tile| [tile.m, tile.n]));
    }
    let mut errors = Vec::new();
    let mut refuse = |key: &str, value: usize, reason: String| {
        let message = format!("no instruction set allows `{key} = {value}`{reason}");
        errors.push(Error::new(span_of(declaration, key, value), message));
    };

    let axes = [("m", &tiling.m), ("n", &tiling.n)];
    let legal = [0, 1].map(|axis| BTreeSet::from_iter(tiles.iter().map(|tile| tile[axis])));
    for (axis, (key, values)) in axes.into_iter().enumerate() {
        let (other, (other_key, other_values)) = (1 - axis, axes[1 - axis]);
        // A value that is illegal by itself has an error of its own, and narrows nothing.
        let mut partners = BTreeSet::from_iter(other_values.iter().copied());
        partners.retain(|value| legal[other].contains(value));
        let paired = tiles.iter().filter(|tile| partners.contains(&tile[other]));
        let paired = BTreeSet::from_iter(paired.map(|tile| tile[axis]));
        for &value in values {
            if !legal[axis].contains(&value) {
                refuse(key, value, format!("; write {}", either(&legal[axis])));
            } else if !partners.is_empty() && !paired.contains(&value) {
                let (given, instead) = (either(&partners), either(&paired));
                refuse(key, value, format!(" where `{other_key}` is {given}; write {instead}"));
            }
        }
    }

    let block = signatures.iter().map(|one| one.numerics().block).min().unwrap_or(1);
    for &depth in tiling.k.iter().filter(|depth| !(block..=MAX_DEPTH).contains(depth)) {
        refuse("k", depth, format!("; write a depth from the block length {block} to {MAX_DEPTH}"));
    }
    let combined = errors.into_iter().reduce(|mut all, next| {
        all.combine(next);
        all
    });
    combined.map_or(Ok(()), Err)
}

/// A list such as `16, 32 or 64`.
fn either(values: &BTreeSet<usize>) -> String {
    let list = Vec::from_iter(values.iter().map(usize::to_string)).join(", ");
    list.rsplit_once(", ").map_or(list.clone(), |(most, last)| format!("{most} or {last}"))
}

/// Where the declaration gives `key` this value.
fn span_of(declaration: &DeriveInput, key: &str, value: usize) -> Span {
    fn leaves(tokens: TokenStream) -> Vec<TokenTree> {
        let opened = |token| match token {
            TokenTree::Group(group) => leaves(group.stream()),
            leaf => vec![leaf],
        };
        tokens.into_iter().flat_map(opened).collect()
    }
    let attributes = declaration.attrs.iter().filter(|it| it.path().is_ident("tiling"));
    let is_key = |token: &TokenTree| matches!(token, TokenTree::Ident(name) if name == key);
    let is_value = |token: &TokenTree| {
        let TokenTree::Literal(literal) = token else { return false };
        matches!(Lit::new(literal.clone()), Lit::Int(size) if size.base10_parse().ok() == Some(value))
    };
    let tokens = attributes.flat_map(|attribute| leaves(attribute.to_token_stream()));
    let found = tokens.skip_while(|token| !is_key(token)).find(is_value);
    found.map_or(declaration.ident.span(), |token| token.span())
}
