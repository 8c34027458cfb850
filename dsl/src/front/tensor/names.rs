//! What names mean in the formulas of a tensor scheme. The rest is resolved as in a block scheme.

use std::cell::RefCell;

use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::DeriveInput;
use syn::ext::IdentExt;

use super::Attributes;
use crate::front::formula::errors::bail;
use crate::front::formula::expr::{self as written, Origin};
use crate::front::formula::resolve::{self, Need, Resolve, peel, simple_name};
use crate::ir::formula::{Kind, Op, Variable};
use crate::ir::tensor::{self, Expr, Member};
use crate::ir::types::{Number, Type};

const VARIABLES: [(&str, Variable); 6] = [
    ("n", Variable::Row),
    ("k", Variable::Column),
    ("g", Variable::Group),
    ("N", Variable::Rows),
    ("K", Variable::Columns),
    ("G", Variable::Groups),
];

/// Where a formula stands, which decides what it may name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Shape,
    Unpack,
    Value,
}

struct Name {
    name: String,
    kind: Kind,
    dimensions: usize,
    is_float: bool,
    is_optional: bool,
}

pub(super) struct Names {
    known: Vec<Name>,
    origins: RefCell<Vec<TokenStream>>,
}

impl Names {
    pub fn new(
        input: &DeriveInput,
        members: &[Member],
        shapes: &[Vec<syn::Expr>],
        attributes: &Attributes,
    ) -> syn::Result<Self> {
        let entry = |name: &str, kind, dimensions, is_float| Name {
            name: name.to_owned(),
            kind,
            dimensions,
            is_float,
            is_optional: false,
        };
        let variables = VARIABLES.map(|(name, which)| entry(name, Kind::Variable(which), 0, false));
        let mut known = Vec::from(variables);
        for (index, (member, shape)) in members.iter().zip(shapes).enumerate() {
            let kind = if shape.is_empty() { Kind::Scalar(index) } else { Kind::Field(index) };
            let name = entry(&member.name, kind, shape.len(), member.ty.is_none_or(Type::is_float));
            known.push(Name { is_optional: member.is_optional, ..name });
        }
        for (index, table) in attributes.scope.tables.iter().enumerate() {
            known.push(entry(&table.name, Kind::Table(index), table.shape.len(), table.is_float));
        }
        for (index, field) in attributes.unpacked.iter().enumerate() {
            let name = field.name.unraw().to_string();
            known.push(entry(&name, Kind::Unpacked(index), 0, field.ty.is_float()));
        }
        for (index, Name { name, .. }) in known.iter().enumerate() {
            match known[..index].iter().find(|earlier| earlier.name == *name) {
                Some(Name { kind: Kind::Variable(_), .. }) => {
                    bail!(input.ident, "`{name}` has a meaning in formulas; choose another name")
                }
                Some(_) => bail!(input.ident, "`{name}` is declared twice; rename one of the two"),
                None => {}
            }
        }
        Ok(Self { known, origins: RefCell::default() })
    }

    pub fn resolve(&self, place: Place, syntax: &syn::Expr, need: Need) -> syn::Result<Expr> {
        let names =
            |syntax: &syn::Expr, inner: Resolve| self.named(place, syntax, inner).transpose();
        self.convert(place, &resolve::with_names(&names, syntax, need)?)
    }

    /// The tokens that each origin of the resolved formulas stands for.
    pub fn into_origins(self) -> Vec<TokenStream> {
        self.origins.into_inner()
    }

    /// `None` if `syntax` names nothing itself.
    fn named(
        &self,
        place: Place,
        syntax: &syn::Expr,
        inner: Resolve,
    ) -> syn::Result<Option<written::Expr>> {
        let (kind, indices, is_float) = match peel(syntax) {
            syn::Expr::Path(_) | syn::Expr::Index(_) => {
                let (name, indices) = self.indexed(place, syntax)?;
                if indices.len() != name.dimensions {
                    bail!(syntax, "{}", name.usage());
                }
                (name.kind, indices, name.is_float)
            }
            syn::Expr::MethodCall(call) if call.method == "is_some" => {
                match self.indexed(place, &call.receiver)?.0 {
                    Name { kind: Kind::Field(member), is_optional: true, .. } => {
                        (Kind::IsSome(*member), Vec::new(), false)
                    }
                    Name { name, .. } => bail!(call, "`{name}` is not an `Option`"),
                }
            }
            syn::Expr::Call(call) if simple_name(&call.func).as_deref() == Some("bits") => {
                let (kind, indices) = self.stream(place, call)?;
                (kind, indices, false)
            }
            syn::Expr::Call(call) if simple_name(&call.func).as_deref() == Some("window") => {
                let stream = (place == Place::Unpack && call.args.len() == 2)
                    .then(|| self.stream(place, call))
                    .transpose()?;
                match stream {
                    Some((Kind::Stream(member, axis), indices)) if axis + 1 == indices.len() => {
                        (Kind::Window(member), indices, false)
                    }
                    _ => bail!(
                        call,
                        "the ring of a trellis is the last axis of a tensor; write \
                         `#[unpack(s: u16 = window(tensor[tile], end))]`"
                    ),
                }
            }
            _ => return Ok(None),
        };
        let operands = indices.into_iter().map(|index| inner(index, Need::Integer));
        let operands = operands.collect::<syn::Result<_>>()?;
        Ok(Some(written::Expr::new(kind, operands, is_float, Origin::new(syntax))))
    }

    fn indexed<'s>(
        &self,
        place: Place,
        syntax: &'s syn::Expr,
    ) -> syn::Result<(&Name, Vec<&'s syn::Expr>)> {
        let (mut base, mut indices) = (peel(syntax), Vec::new());
        while let syn::Expr::Index(indexed) = base {
            indices.insert(0, &*indexed.index);
            base = peel(&indexed.expr);
        }
        let Some(name) = simple_name(base) else {
            bail!(base, "expected the name of a field or of a table");
        };
        let Some(found) = self.known.iter().find(|known| known.name == name) else {
            let known: Vec<_> =
                self.known.iter().map(|known| format!("`{}`", known.name)).collect();
            bail!(base, "unknown name `{name}`; the names here are {}", known.join(", "));
        };
        use Variable::{Columns, Groups, Rows};
        match (place, found.kind) {
            (Place::Shape, Kind::Scalar(_) | Kind::Variable(Rows | Columns | Groups)) => {}
            (Place::Shape, _) => bail!(base, "a shape is made of `N`, `K`, `G` and integer fields"),
            (Place::Unpack, Kind::Unpacked(_)) => {
                bail!(base, "`{name}` is itself unpacked; read the struct's fields instead")
            }
            _ => {}
        }
        Ok((found, indices))
    }

    /// `bits(tensor[..][n], at)`. Without a `..`, the stream runs along the last axis.
    fn stream<'s>(
        &self,
        place: Place,
        call: &'s syn::ExprCall,
    ) -> syn::Result<(Kind, Vec<&'s syn::Expr>)> {
        if place != Place::Unpack {
            bail!(call, "`bits` has no width here; use it in an `#[unpack]` formula");
        }
        let [tensor, at] = call.args.iter().collect::<Vec<_>>()[..] else {
            bail!(call, "write `bits(tensor[row], at)`, or `bits(tensor[..][column], at)`");
        };
        let (name, mut indices) = self.indexed(place, tensor)?;
        let (Kind::Field(member), false) = (name.kind, name.is_float) else {
            bail!(tensor, "`bits` reads a tensor of integers, which `{}` is not", name.name);
        };
        let is_all = |index: &&syn::Expr| {
            matches!(index, syn::Expr::Range(syn::ExprRange { start: None, end: None, .. }))
        };
        let axis = indices.iter().position(is_all).unwrap_or(indices.len());
        indices.splice(axis..indices.len().min(axis + 1), [at]);
        if indices.len() != name.dimensions {
            bail!(
                tensor,
                "`bits` reads along one axis of `{}`; index each of the others",
                name.name
            );
        }
        Ok((Kind::Stream(member, axis), indices))
    }

    /// `expr` as the runtime has it, with numbers in place of tokens.
    fn convert(&self, place: Place, expr: &written::Expr) -> syn::Result<Expr> {
        let kind = match expr.kind {
            Kind::Literal(Number::Integer(value)) if i64::try_from(value).is_err() => {
                bail!(expr.origin, "this number is too large for `i64`")
            }
            Kind::Binary(Op::Quotient) if place == Place::Shape => {
                Kind::Binary(Op::QuotientRoundedUp)
            }
            kind => kind,
        };
        let operands = expr.operands.iter().map(|operand| self.convert(place, operand));
        let operands = operands.collect::<syn::Result<_>>()?;
        let mut origins = self.origins.borrow_mut();
        origins.push(expr.origin.to_token_stream());
        Ok(Expr::new(kind, operands, expr.is_float, tensor::Origin(origins.len() - 1)))
    }
}

impl Name {
    fn usage(&self) -> String {
        let Self { name, dimensions, .. } = self;
        match dimensions {
            0 => format!("`{name}` is a single value; remove the index"),
            _ => {
                format!("index each dimension of `{name}`: `{name}{}`", "[...]".repeat(*dimensions))
            }
        }
    }
}

/// As a person would have spaced it, whichever compiler prints the tokens.
pub(super) fn text(tokens: &TokenStream) -> String {
    let words: Vec<_> = tokens.to_string().split_whitespace().map(String::from).collect();
    words.join(" ").replace(" [", "[").replace("bits (", "bits(").replace(" ,", ",")
}
