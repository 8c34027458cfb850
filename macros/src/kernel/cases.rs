//! The cases of a tensor scheme that a kernel compiles, which `#[only]` narrows.

use quote::ToTokens;
use syn::punctuated::Punctuated;
use syn::{DeriveInput, Error, Expr, MetaNameValue, Result, Token};

use crate::scheme::tensor::CASES;

/// The numerics in the text that a scheme's macro passed: one for a block scheme.
pub(crate) fn numerics<'a>(
    declaration: &DeriveInput,
    scheme: &str,
    text: &'a str,
) -> Result<Vec<&'a str>> {
    let mut attributes =
        declaration.attrs.iter().filter(|attribute| attribute.path().is_ident("only"));
    let Some(cases) = text.strip_prefix(CASES) else {
        let message = format!("`#[only]` narrows a tensor scheme, which `{scheme}` is not");
        return attributes
            .next()
            .map_or(Ok(vec![text]), |only| Err(Error::new_spanned(only, message)));
    };
    let all: Vec<(&str, &str)> = cases.lines().filter_map(|line| line.split_once('|')).collect();
    let mut kept = all.clone();
    for attribute in attributes {
        let settings =
            attribute.parse_args_with(Punctuated::<MetaNameValue, Token![,]>::parse_terminated)?;
        for MetaNameValue { path, value, .. } in &settings {
            let key = spelling(path);
            let known = distinct(all.iter().filter_map(|case| label(case.0, &key)));
            if known.is_empty() {
                let keys = distinct(
                    all[0].0.split(' ').filter_map(|label| Some(label.split_once('=')?.0)),
                );
                let keys = if keys.is_empty() { "nothing".to_owned() } else { keys.join(", ") };
                let message =
                    format!("`{scheme}` has no choice of `{key}`; its cases differ in {keys}");
                return Err(Error::new_spanned(path, message));
            }
            let listed = if let Expr::Array(list) = value {
                list.elems.iter().collect()
            } else {
                vec![value]
            };
            if let Some(wrong) =
                listed.iter().find(|entry| !known.contains(&spelling(entry).as_str()))
            {
                let message = format!("the `{key}` of `{scheme}` is one of {}", known.join(", "));
                return Err(Error::new_spanned(wrong, message));
            }
            kept.retain(|case| {
                listed.iter().any(|entry| label(case.0, &key) == Some(&spelling(entry)))
            });
        }
        if kept.is_empty() {
            return Err(Error::new_spanned(attribute, "this leaves no case to compile"));
        }
    }
    Ok(distinct(kept.into_iter().map(|case| case.1)))
}

fn label<'a>(labels: &'a str, key: &str) -> Option<&'a str> {
    labels.split(' ').find_map(|label| label.strip_prefix(key)?.strip_prefix('='))
}

fn spelling(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string().replace(' ', "")
}

fn distinct<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    texts.fold(Vec::new(), |mut distinct, text| {
        distinct.extend(Some(text).filter(|text| !distinct.contains(text)));
        distinct
    })
}
