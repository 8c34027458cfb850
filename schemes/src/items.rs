//! Cuts the structs that derive `Scheme` out of a file's tokens. A parser recurses, and so deep
//! nesting anywhere in a file would overflow the stack. Only these structs are parsed, once measured.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use syn::DeriveInput;
use syn::ext::IdentExt;

/// The deepest nesting of brackets in a declaration.
const MAX_DEPTH: usize = 128;
/// The tokens of one field. Types and expressions also nest without brackets, as `&&&T` does.
const MAX_FIELD: usize = 128;

pub struct Item {
    pub name: String,
    tokens: Vec<TokenTree>,
}

/// In the order of the file, with those of inline modules.
pub fn schemes(text: &str) -> syn::Result<Vec<Item>> {
    let unreadable = |error: proc_macro2::LexError| {
        syn::Error::new(
            error.span(),
            "a bracket, a quote or a comment here is unmatched, or this is not Rust",
        )
    };
    let mut modules = vec![text.parse::<TokenStream>().map_err(unreadable)?.into_iter()];
    let (mut found, mut tokens) = (Vec::new(), Vec::new());
    while let Some(module) = modules.last_mut() {
        let Some(token) = module.next() else {
            modules.pop();
            tokens.clear();
            continue;
        };
        let body = group(&token, Delimiter::Brace).map(Group::stream);
        let is_last = body.is_some() || is_punct(&token, ';');
        tokens.push(token);
        match (&tokens[..], body) {
            ([hash, bang, _], _) if is_punct(hash, '#') && is_punct(bang, '!') => {}
            ([.., word, _, _], Some(body)) if is_word(word, "mod") => {
                modules.push(body.into_iter())
            }
            _ if is_last => found.extend(Item::new(&tokens)),
            _ => continue,
        }
        tokens.clear();
    }
    Ok(found)
}

impl Item {
    fn new(tokens: &[TokenTree]) -> Option<Self> {
        let at = tokens.iter().position(|token| is_word(token, "struct"))?;
        let TokenTree::Ident(name) = tokens.get(at + 1)? else { return None };
        let derives_scheme = |attribute: &Group| match &Vec::from_iter(attribute.stream())[..] {
            [word, TokenTree::Group(list)] if is_word(word, "derive") => {
                list.stream().into_iter().any(|token| is_word(&token, "Scheme"))
            }
            _ => false,
        };
        let mut attributes = tokens[..at].iter().filter_map(|it| group(it, Delimiter::Bracket));
        let item = || Self { name: name.unraw().to_string(), tokens: tokens.into() };
        attributes.any(derives_scheme).then(item)
    }

    pub fn parse(&self) -> syn::Result<DeriveInput> {
        // A tuple struct's fields count as one.
        let (body, head) = self.tokens.split_last().expect("an item has tokens");
        let fields = group(body, Delimiter::Brace).map(Group::stream).unwrap_or_default();
        require_shallow(head)?;
        require_shallow(&Vec::from_iter(fields))?;
        syn::parse2(self.tokens.iter().cloned().collect())
    }
}

/// `tokens` are fields with their attributes, or what comes before a struct's fields.
fn require_shallow(tokens: &[TokenTree]) -> syn::Result<()> {
    let (mut length, mut open_angles) = (0, 0_usize);
    for (at, token) in tokens.iter().enumerate() {
        let follows = |punct| at > 0 && is_punct(&tokens[at - 1], punct);
        let (count, depth) = measure(token);
        let is_too_long = match group(token, Delimiter::Bracket).filter(|_| follows('#')) {
            // The formula in `#[name(...)]` stays tokens here; that of `#[name = ...]` is parsed.
            Some(it) => count > MAX_FIELD && it.stream().into_iter().any(|it| is_punct(&it, '=')),
            None => {
                length += if is_punct(token, '#') { 0 } else { count };
                length > MAX_FIELD
            }
        };
        if is_too_long || depth > MAX_DEPTH {
            return Err(syn::Error::new(token.span(), "this is nested too deeply to be a scheme"));
        }
        open_angles += usize::from(is_punct(token, '<'));
        open_angles =
            open_angles.saturating_sub(usize::from(is_punct(token, '>') && !follows('-')));
        if is_punct(token, ',') && open_angles == 0 {
            length = 0;
        }
    }
    Ok(())
}

/// How many tokens it holds, and how deep its brackets go.
fn measure(token: &TokenTree) -> (usize, usize) {
    let (mut count, mut deepest, mut waiting) = (0, 0, vec![(token.clone(), 0)]);
    while let Some((token, depth)) = waiting.pop() {
        (count, deepest) = (count + 1, deepest.max(depth));
        if let TokenTree::Group(group) = token {
            waiting.extend(group.stream().into_iter().map(|inner| (inner, depth + 1)));
        }
    }
    (count, deepest)
}

fn group(token: &TokenTree, delimiter: Delimiter) -> Option<&Group> {
    let TokenTree::Group(group) = token else { return None };
    (group.delimiter() == delimiter).then_some(group)
}

fn is_word(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(ident) if ident == word)
}

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}
