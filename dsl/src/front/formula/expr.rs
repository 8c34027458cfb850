//! Formulas as the front end has them: with the tokens that they were written in.

use std::rc::Rc;

use proc_macro2::TokenStream;
use quote::ToTokens;

use crate::ir::formula::{self, Mistake};
pub(crate) use crate::ir::formula::{Kind, Op};

pub(crate) type Expr = formula::Expr<Origin>;

/// An expression and the names of its parameters.
pub(crate) struct Formula {
    pub variables: Vec<String>,
    pub body: Expr,
}

/// The tokens that errors point at.
#[derive(Clone)]
pub(crate) struct Origin(Rc<TokenStream>);

impl Origin {
    pub fn new(tokens: &impl ToTokens) -> Self {
        Self(Rc::new(tokens.to_token_stream()))
    }
}

impl ToTokens for Origin {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        self.0.to_tokens(tokens);
    }
}

impl From<Mistake<Origin>> for syn::Error {
    fn from(Mistake(origin, message): Mistake<Origin>) -> Self {
        Self::new_spanned(origin, message)
    }
}
