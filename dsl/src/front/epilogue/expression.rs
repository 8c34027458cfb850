//! Checks a formula against the struct's fields.

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{BinOp, Error, Ident, Lit, Result, UnOp};

use super::fields::DeclaredOperand;
use super::function::NAMES;
use super::{Epilogue, Expr, Extent, Identity, Operand, Operator};

pub(super) fn check(formula: &syn::Expr, fields: &[DeclaredOperand]) -> Result<Epilogue> {
    let mut checker = Checker { fields, extents: vec![None; fields.len()], errors: Vec::new() };
    let value = checker.expr(formula, None);
    let Checker { extents, mut errors, .. } = checker;

    // A name inside a faulty part counts as used, so that one mistake makes one error.
    let has_faults = !errors.is_empty();
    let is_mentioned = |name: &Ident| has_faults && mentions(formula.to_token_stream(), name);
    let mut operands = Vec::new();
    for (&DeclaredOperand { ref name, optional, any_type, .. }, extent) in
        fields.iter().zip(extents)
    {
        match extent {
            Some(extent) => {
                operands.push(Operand { name: name.clone(), extent, optional, any_type });
            }
            None if is_mentioned(name) => {}
            None => {
                let message = format!("the formula ignores `{name}`; use it or remove the field");
                errors.push(Error::new_spanned(name, message));
            }
        }
    }
    if !has_faults && !uses_acc(&value) {
        let message = "the formula ignores the kernel's result; use `acc` in it";
        errors.push(Error::new_spanned(formula, message));
    }
    super::report(errors).map(|()| Epilogue { operands, value })
}

struct Checker<'a> {
    fields: &'a [DeclaredOperand],
    /// How each field has been indexed so far.
    extents: Vec<Option<Extent>>,
    errors: Vec<Error>,
}

impl Checker<'_> {
    /// Notes a mistake and carries on. `identity` is that of the operator directly above, if any.
    fn expr(&mut self, expr: &syn::Expr, identity: Option<Identity>) -> Expr {
        self.try_expr(ungrouped(expr), identity).unwrap_or_else(|error| {
            self.errors.push(error);
            Expr::Acc
        })
    }

    fn try_expr(&mut self, expr: &syn::Expr, identity: Option<Identity>) -> Result<Expr> {
        match expr {
            syn::Expr::Lit(literal) => number(&literal.lit).map(Expr::Literal),
            syn::Expr::Path(_) | syn::Expr::Index(_) => self.variable(expr, identity),
            syn::Expr::Unary(syn::ExprUnary { op: UnOp::Neg(_), expr, .. }) => {
                Ok(Expr::Negate(Box::new(self.expr(expr, None))))
            }
            syn::Expr::Binary(binary) => self.binary(binary),
            syn::Expr::Call(call) => self.call(call),
            _ => Err(Error::new_spanned(
                expr,
                "a formula has only numbers, names, `+ - * /` and calls such as `max(acc, 0)`",
            )),
        }
    }

    fn binary(&mut self, binary: &syn::ExprBinary) -> Result<Expr> {
        use Identity::{NegativeZero, One, Zero};
        let (operator, left_identity, right_identity) = match binary.op {
            BinOp::Add(_) => (Operator::Add, NegativeZero, NegativeZero),
            BinOp::Sub(_) => (Operator::Subtract, NegativeZero, Zero),
            BinOp::Mul(_) => (Operator::Multiply, One, One),
            BinOp::Div(_) => (Operator::Divide, One, One),
            other => return Err(Error::new_spanned(other, "the operators are `+ - * /`")),
        };
        let left = self.expr(&binary.left, Some(left_identity));
        let right = self.expr(&binary.right, Some(right_identity));
        if is_optional(&left) && is_optional(&right) {
            let message = "both sides are optional, so nothing may be left; apply them to \
                           another value in turn, as in `acc * a * b`";
            return Err(Error::new_spanned(binary, message));
        }
        // In `acc + beta * skip[m][n]`, nobody means `acc + beta` when there is no `skip`.
        let strands = |optional, other| is_optional(optional) && !uses_acc(other);
        if left_identity == One && (strands(&left, &right) || strands(&right, &left)) {
            let message = "without the optional operand, the other side would be left on its own; \
                           an optional factor must scale something that holds `acc`";
            return Err(Error::new_spanned(binary, message));
        }
        Ok(Expr::Binary(operator, Box::new(left), Box::new(right)))
    }

    fn call(&mut self, call: &syn::ExprCall) -> Result<Expr> {
        let arguments: Vec<Expr> = call.args.iter().map(|arg| self.expr(arg, None)).collect();
        let callee = plain_name(&call.func).unwrap_or_default();
        let Some(&(name, function)) = NAMES.iter().find(|entry| entry.0 == callee) else {
            let names = quoted_list(NAMES.iter().map(|entry| entry.0));
            let message = format!("unknown function; the functions are {names}");
            return Err(Error::new_spanned(&call.func, message));
        };
        let parameters = function.parameters();
        if arguments.len() != parameters.len() {
            let (expected, found) = (parameters.len(), arguments.len());
            let noun = if expected == 1 { "argument" } else { "arguments" };
            let parameters = parameters.join(", ");
            let message = format!("`{name}({parameters})` takes {expected} {noun}, not {found}");
            return Err(Error::new_spanned(call, message));
        }
        Ok(Expr::Call(function, arguments))
    }

    /// A name with any number of indices.
    fn variable(&mut self, expr: &syn::Expr, identity: Option<Identity>) -> Result<Expr> {
        let (base, extent) = split_indices(expr);
        let name = plain_name(base).unwrap_or_default();
        let refuse = |message: &str| Err(Error::new_spanned(expr, message));
        match (name.as_str(), extent) {
            ("acc", Some(Extent::Scalar)) => return Ok(Expr::Acc),
            ("acc", _) => return refuse("`acc` is the sum for one element, and takes no index"),
            ("y", Some(Extent::PerElement)) => return Ok(Expr::OldOutput),
            ("y", _) => return refuse("the old output is written `y[m][n]`"),
            ("m" | "n", _) => return refuse("`m` and `n` can only be indices, as in `bias[n]`"),
            _ => {}
        }
        let Some(index) = self.fields.iter().position(|field| field.name.unraw() == name) else {
            return Err(self.unknown_name(base));
        };
        let DeclaredOperand { is_slice, optional, .. } = self.fields[index];
        if !is_slice && extent != Some(Extent::Scalar) {
            return refuse(&format!("`{name}` is one number, and takes no index"));
        }
        if is_slice && matches!(extent, None | Some(Extent::Scalar)) {
            return refuse(&format!(
                "write `{name}[n]` for a value per column, `{name}[m]` per row, \
                 or `{name}[m][n]` per element"
            ));
        }
        if self.extents[index].is_some_and(|earlier| extent != Some(earlier)) {
            return refuse(&format!(
                "`{name}` has other indices earlier in the formula; use a field for each shape"
            ));
        }
        self.extents[index] = extent;
        if optional && identity.is_none() {
            return refuse(&format!(
                "`{name}` is optional, so it must stand directly beside a `+ - * /` that it can \
                 drop out of; move it there, or remove the `Option`"
            ));
        }
        Ok(Expr::Operand { index, if_absent: identity.filter(|_| optional) })
    }

    fn unknown_name(&self, name: &syn::Expr) -> Error {
        let fields = self.fields.iter().map(|field| field.name.to_string());
        let names = quoted_list(["acc".into(), "y[m][n]".into()].into_iter().chain(fields));
        Error::new_spanned(name, format!("unknown name; add it as a field, or use one of {names}"))
    }
}

/// Splits `t[m][n]` into `t` and what the indices mean, if they mean anything.
fn split_indices(mut expr: &syn::Expr) -> (&syn::Expr, Option<Extent>) {
    let mut indices = Vec::new();
    while let syn::Expr::Index(indexed) = expr {
        indices.insert(0, plain_name(&indexed.index).unwrap_or_default());
        expr = ungrouped(&indexed.expr);
    }
    let extent = match indices.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => Some(Extent::Scalar),
        ["m"] => Some(Extent::PerRow),
        ["n"] => Some(Extent::PerColumn),
        ["m", "n"] => Some(Extent::PerElement),
        _ => None,
    };
    (expr, extent)
}

fn number(literal: &Lit) -> Result<f32> {
    let digits = match literal {
        Lit::Int(integer) => Some(integer.base10_digits()),
        Lit::Float(float) => Some(float.base10_digits()),
        _ => None,
    };
    digits
        .filter(|_| matches!(literal.suffix(), "" | "f32"))
        .and_then(|digits| digits.parse().ok())
        .filter(|value: &f32| value.is_finite())
        .ok_or_else(|| Error::new_spanned(literal, "expected a finite f32, such as `6` or `0.5`"))
}

fn plain_name(expr: &syn::Expr) -> Option<String> {
    let syn::Expr::Path(path) = ungrouped(expr) else { return None };
    Some(path.path.get_ident()?.unraw().to_string())
}

/// Looks through parentheses, including the invisible ones that `macro_rules!` adds.
fn ungrouped(expr: &syn::Expr) -> &syn::Expr {
    match expr {
        syn::Expr::Group(group) => ungrouped(&group.expr),
        syn::Expr::Paren(paren) => ungrouped(&paren.expr),
        _ => expr,
    }
}

fn mentions(tokens: TokenStream, name: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident.unraw() == name.unraw(),
        TokenTree::Group(group) => mentions(group.stream(), name),
        _ => false,
    })
}

fn uses_acc(expr: &Expr) -> bool {
    match expr {
        Expr::Acc => true,
        Expr::OldOutput | Expr::Literal(_) | Expr::Operand { .. } => false,
        Expr::Negate(operand) => uses_acc(operand),
        Expr::Binary(_, left, right) => uses_acc(left) || uses_acc(right),
        Expr::Call(_, arguments) => arguments.iter().any(uses_acc),
    }
}

fn is_optional(expr: &Expr) -> bool {
    matches!(expr, Expr::Operand { if_absent: Some(_), .. })
}

fn quoted_list(names: impl Iterator<Item = impl std::fmt::Display>) -> String {
    names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
