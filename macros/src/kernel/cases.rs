//! The cases of a tensor scheme that a kernel compiles, which `#[only]` narrows.

use quote::ToTokens;
use syn::punctuated::Punctuated;
use syn::{DeriveInput, Error, Expr, MetaNameValue, Result, Token};

use crate::scheme::tensor::CASES;

/// The labels of a case, and its numerics.
type Case<'a> = (&'a str, &'a str);

/// For each of `schemes`, which are names with the texts that their macros passed, the numerics to
/// compile. A block scheme has one. A key of `#[only]` narrows each tensor scheme that has it.
pub(crate) fn numerics<'a>(
    declaration: &DeriveInput,
    schemes: &[(&str, &'a str)],
) -> Result<Vec<Vec<&'a str>>> {
    let cases = |text: &'a str| match text.strip_prefix(CASES) {
        Some(cases) => cases.lines().filter_map(|line| line.split_once('|')).collect(),
        None => vec![("", text)],
    };
    let mut kept: Vec<Vec<Case>> = schemes.iter().map(|(_, text)| cases(text)).collect();
    let all = kept.concat();
    let subject = if let [(name, _)] = schemes { format!("`{name}`") } else { "the list".into() };
    for attribute in declaration.attrs.iter().filter(|it| it.path().is_ident("only")) {
        if !schemes.iter().any(|(_, text)| text.starts_with(CASES)) {
            let message =
                format!("`#[only]` narrows a tensor scheme, which `{}` is not", schemes[0].0);
            return Err(Error::new_spanned(attribute, message));
        }
        let settings =
            attribute.parse_args_with(Punctuated::<MetaNameValue, Token![,]>::parse_terminated)?;
        for setting in &settings {
            let (key, values) = checked(setting, &all, &subject)?;
            let is_kept = |case: &Case| {
                label(case.0, &key).is_none_or(|own| values.iter().any(|it| it == own))
            };
            kept.iter_mut().for_each(|cases| cases.retain(is_kept));
        }
        if kept.iter().all(Vec::is_empty) {
            return Err(Error::new_spanned(attribute, "this leaves no case to compile"));
        }
    }
    Ok(kept.into_iter().map(|cases| distinct(cases.into_iter().map(|case| case.1))).collect())
}

/// The key and the values of a setting, which some of `cases` have. `subject` names their schemes.
fn checked(
    setting: &MetaNameValue,
    cases: &[Case],
    subject: &str,
) -> Result<(String, Vec<String>)> {
    let key = spelling(&setting.path);
    let known = distinct(cases.iter().filter_map(|case| label(case.0, &key)));
    if known.is_empty() {
        let labels = cases.iter().flat_map(|case| case.0.split(' '));
        let keys = distinct(labels.filter_map(|label| Some(label.split_once('=')?.0)));
        let keys = if keys.is_empty() { "nothing".to_owned() } else { keys.join(", ") };
        let message = format!("{subject} has no choice of `{key}`; its cases differ in {keys}");
        return Err(Error::new_spanned(&setting.path, message));
    }
    let listed = match &setting.value {
        Expr::Array(list) => list.elems.iter().collect(),
        value => vec![value],
    };
    if let Some(wrong) = listed.iter().find(|entry| !known.contains(&spelling(entry).as_str())) {
        let message = format!("the `{key}` of {subject} is one of {}", known.join(", "));
        return Err(Error::new_spanned(wrong, message));
    }
    Ok((key, listed.iter().map(spelling).collect()))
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
