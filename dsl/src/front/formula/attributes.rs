//! The entries that attributes list: `key = value` and `name: type = formula`.

use proc_macro2::{TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Attribute, Expr, Ident, Token};

use super::errors::bail;

// Formulas are parsed and walked recursively, so their size must be bounded.
const MAX_TOKENS: usize = 512;
const MAX_NESTING: usize = 32;

/// `name: type = formula`.
pub(crate) struct Definition {
    pub name: Ident,
    pub ty: syn::Type,
    pub formula: Expr,
}

/// `key = value`.
pub(crate) struct Setting {
    pub key: Ident,
    pub value: Expr,
}

impl Setting {
    pub fn is(&self, name: &str) -> bool {
        self.key.unraw() == name
    }
}

impl Parse for Definition {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let name: Ident = input.parse()?;
        if input.parse::<Token![:]>().is_err() {
            bail!(name, "`{name}` needs a type: write `{name}: [u4; 32] = ...`");
        }
        let ty = input.parse()?;
        input.parse::<Token![=]>()?;
        Ok(Self { name, ty, formula: input.parse()? })
    }
}

impl Parse for Setting {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let key = input.parse()?;
        input.parse::<Token![=]>()?;
        Ok(Self { key, value: input.parse()? })
    }
}

/// Refuses an attribute whose formulas would overflow the stack. `advice` ends the message.
pub(crate) fn check_size(attribute: &Attribute, advice: &str) -> syn::Result<()> {
    if longest_item(attribute.meta.require_list()?.tokens.clone(), 0) > MAX_TOKENS {
        bail!(
            attribute.path(),
            "a formula has more than {MAX_TOKENS} tokens or {MAX_NESTING} levels of brackets; \
             {advice}"
        );
    }
    Ok(())
}

/// Adds the entries of `attribute` to `list`.
pub(crate) fn append<T: Parse>(attribute: &Attribute, list: &mut Vec<T>) -> syn::Result<()> {
    check_size(attribute, "move a part of it into a `#[table]`")?;
    list.extend(attribute.parse_args_with(Punctuated::<T, Token![,]>::parse_terminated)?);
    Ok(())
}

/// The most tokens between two commas.
fn longest_item(tokens: TokenStream, nesting: usize) -> usize {
    if nesting > MAX_NESTING {
        return MAX_TOKENS;
    }
    let (mut longest, mut current) = (0, 0);
    for token in tokens {
        current = match token {
            TokenTree::Punct(punct) if punct.as_char() == ',' => 0,
            TokenTree::Group(group) => current + 1 + longest_item(group.stream(), nesting + 1),
            _ => current + 1,
        };
        longest = longest.max(current);
    }
    longest
}

#[cfg(test)]
mod tests {
    use crate::front::block::Scheme;
    use crate::front::epilogue::Epilogue;

    #[test]
    fn no_formula_overflows_the_stack_of_rustc() {
        let parse_all = || {
            let nested = |name| format!("{}{name}{}", "(".repeat(3000), ")".repeat(3000));
            let negated = |count, name| format!("{}{name}", "- ".repeat(count));
            let epilogue = |formula| {
                let text = format!("#[epilogue({formula})] struct Deep;");
                Epilogue::parse(&syn::parse_str(&text).unwrap()).map(drop)
            };
            let scheme = |formula| {
                let fields = "#[repr(C)] struct Deep { q: [i8; 4] }";
                let text = format!("#[scheme(block = 4, value = {formula})] {fields}");
                Scheme::parse(&syn::parse_str(&text).unwrap()).map(drop)
            };
            let too_deep = [
                epilogue(nested("acc")),
                epilogue(negated(3000, "acc")),
                scheme(nested("q[i]")),
                scheme(negated(3000, "q[i]")),
            ];
            for result in too_deep {
                assert!(result.unwrap_err().to_string().contains("more than 512 tokens"));
            }
            epilogue(negated(500, "acc")).and(scheme(negated(500, "q[i]"))).unwrap();
        };
        std::thread::Builder::new().stack_size(8 << 20).spawn(parse_all).unwrap().join().unwrap();
    }
}
