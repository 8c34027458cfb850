//! From Rust syntax to [`Expr`]: looks up names, and decides what is an integer.

use syn::ext::IdentExt;
use syn::{BinOp, Lit, UnOp};

use super::errors::{Errors, bail};
use super::evaluate::Evaluator;
use super::expr::{Expr, Formula, Kind, Op, Origin};
use super::scope::Scope;
use crate::ir::formula::{Evaluate, Variable};
use crate::ir::types::{Number, Type};

/// The most values that one `sum` adds. It is written out, so its length costs build time.
const MAX_SUM: i128 = 256;

/// What the surroundings of an expression need. It decides whether `/` and `pow` give integers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    Integer,
    Number,
}

/// Where a formula stands, which decides the fields that it may read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Table,
    Unpack,
    Value,
    Derived,
}

/// A formula of the position in the block.
pub(crate) fn value(scope: &Scope, body: &syn::Expr, need: Need) -> syn::Result<Formula> {
    formula(scope, Place::Value, vec!["i".to_owned()], body, need)
}

/// A closure with a parameter for each dimension, or with none, a plain expression.
pub(crate) fn closure(
    scope: &Scope,
    place: Place,
    dimensions: usize,
    syntax: &syn::Expr,
    need: Need,
) -> syn::Result<Formula> {
    let (parameters, body) = match peel(syntax) {
        syn::Expr::Closure(closure) => (closure.inputs.iter().collect(), &*closure.body),
        body => (Vec::new(), body),
    };
    if parameters.len() != dimensions {
        match dimensions {
            0 => bail!(syntax, "a single value has no index; remove the `|...|`"),
            1 => bail!(syntax, "an array needs a formula of one index: `|i| ...`"),
            _ => bail!(syntax, "an array of arrays needs a formula of two indices: `|i, j| ...`"),
        }
    }
    let name = |parameter: &syn::Pat| match parameter {
        syn::Pat::Ident(pattern) => Ok(pattern.ident.unraw().to_string()),
        syn::Pat::Wild(_) => Ok("_".to_owned()),
        _ => bail!(parameter, "an index is a plain name, as in `|i|`"),
    };
    formula(scope, place, parameters.into_iter().map(name).collect::<syn::Result<_>>()?, body, need)
}

pub(crate) fn formula(
    scope: &Scope,
    place: Place,
    variables: Vec<String>,
    body: &syn::Expr,
    need: Need,
) -> syn::Result<Formula> {
    let body =
        Resolver { scope, place, variables: &variables, names: &|_, _| None }.expr(body, need)?;
    Ok(Formula { variables, body })
}

/// Resolves a part of a formula.
pub(crate) type Resolve<'a> = &'a dyn Fn(&syn::Expr, Need) -> syn::Result<Expr>;

/// Resolves the syntax that it knows, given a way to resolve its operands.
type Names<'a> = &'a dyn Fn(&syn::Expr, Resolve) -> Option<syn::Result<Expr>>;

/// A formula whose names are not those of a block.
pub(crate) fn with_names(names: Names, syntax: &syn::Expr, need: Need) -> syn::Result<Expr> {
    let scope = &Scope::default();
    Resolver { scope, place: Place::Table, variables: &[], names }.expr(syntax, need)
}

/// An integer that is written with literals alone.
pub(crate) fn constant(syntax: &syn::Expr) -> syn::Result<i128> {
    let scope = Scope::default();
    let formula = formula(&scope, Place::Table, Vec::new(), syntax, Need::Integer)?;
    Evaluator::new(&scope).integer(&formula.body)
}

/// The element type, if it is one of ours, and the array lengths from the outermost in.
pub(crate) fn array_type(
    ty: &syn::Type,
    max_length: usize,
) -> syn::Result<(Option<Type>, Vec<usize>)> {
    match ty {
        syn::Type::Group(group) => array_type(&group.elem, max_length),
        syn::Type::Array(array) => {
            let (element, mut shape) = array_type(&array.elem, max_length)?;
            let length = constant(&array.len)?;
            if !(1..=max_length as i128).contains(&length) {
                bail!(array.len, "a length of {length} is not possible; use 1 to {max_length}");
            }
            shape.insert(0, length as usize);
            Ok((element, shape))
        }
        syn::Type::Path(path) => {
            let name = path.path.segments.last().map(|segment| segment.ident.to_string());
            Ok((name.as_deref().and_then(Type::from_name), Vec::new()))
        }
        _ => Ok((None, Vec::new())),
    }
}

/// Removes parentheses, and the invisible ones that `macro_rules!` adds.
pub(crate) fn peel(syntax: &syn::Expr) -> &syn::Expr {
    match syntax {
        syn::Expr::Paren(inner) => peel(&inner.expr),
        syn::Expr::Group(inner) => peel(&inner.expr),
        _ => syntax,
    }
}

pub(crate) fn simple_name(syntax: &syn::Expr) -> Option<String> {
    let syn::Expr::Path(path) = peel(syntax) else { return None };
    Some(path.path.get_ident()?.unraw().to_string())
}

fn is_conversion(method: &syn::Ident) -> bool {
    method == "to_f32" || method == "into"
}

struct Resolver<'a> {
    scope: &'a Scope,
    place: Place,
    variables: &'a [String],
    names: Names<'a>,
}

impl Resolver<'_> {
    fn expr(&self, syntax: &syn::Expr, need: Need) -> syn::Result<Expr> {
        let known = (self.names)(syntax, &|operand, need| self.expr(operand, need));
        let expr = known.unwrap_or_else(|| self.any(syntax, need))?;
        if expr.is_float && need == Need::Integer {
            bail!(syntax, "this is a float, but an integer is needed here");
        }
        Ok(expr)
    }

    fn any(&self, syntax: &syn::Expr, need: Need) -> syn::Result<Expr> {
        let origin = Origin::new(syntax);
        Ok(match peel(syntax) {
            syn::Expr::Lit(literal) => Expr::literal(number(&literal.lit)?, &origin),
            named @ (syn::Expr::Path(_) | syn::Expr::Index(_)) => self.named(named, origin)?,
            syn::Expr::Unary(unary) => self.unary(unary, need, origin)?,
            syn::Expr::Binary(binary) => self.binary(binary, need, origin)?,
            syn::Expr::Call(call) => self.call(call, need, origin)?,
            syn::Expr::If(choice) => self.choice(choice, need, origin)?,
            syn::Expr::Block(block) => self.block(&block.block, need)?,
            syn::Expr::Cast(cast) => bail!(cast, "formulas convert as needed; remove the `as`"),
            syn::Expr::MethodCall(call) if is_conversion(&call.method) => {
                bail!(call.method, "formulas convert as needed; remove the `.{}()`", call.method)
            }
            syn::Expr::Field(field) if simple_name(&field.base).as_deref() == Some("self") => {
                bail!(field.base, "a formula names fields directly; remove the `self.`")
            }
            syn::Expr::Closure(_) if self.place == Place::Value => {
                bail!(syntax, "`value` has the index `i` already; remove the `|...|`")
            }
            _ => bail!(
                syntax,
                "a formula is made of numbers, names, indexing, operators, `if`, \
                 `bits`, `pow` and `count_ones`"
            ),
        })
    }

    fn pair(&self, left: &syn::Expr, right: &syn::Expr, need: Need) -> syn::Result<(Expr, Expr)> {
        let mut errors = Errors::default();
        let pair = errors.keep(self.expr(left, need)).zip(errors.keep(self.expr(right, need)));
        errors.finish_with(pair)
    }

    /// A name, with its indices.
    fn named(&self, syntax: &syn::Expr, origin: Origin) -> syn::Result<Expr> {
        let (mut base, mut operands) = (syntax, Vec::new());
        while let syn::Expr::Index(indexed) = base {
            operands.insert(0, self.expr(&indexed.index, Need::Integer)?);
            base = peel(&indexed.expr);
        }
        let (name, kind) = self.look_up(base)?;
        let (dimensions, is_float) = match kind {
            Kind::Field(field) => {
                if let Some(index) = operands.iter().find(|index| index.reads_data()) {
                    bail!(
                        index.origin,
                        "the index of a field cannot depend on another field; \
                         to look a value up, use a `#[table]`"
                    );
                }
                let field = &self.scope.fields[field];
                (usize::from(field.length.is_some()), field.ty.is_float())
            }
            Kind::Table(table) => {
                let table = &self.scope.tables[table];
                (table.shape.len(), table.is_float)
            }
            _ => (0, false),
        };
        if operands.len() != dimensions {
            match dimensions {
                0 => bail!(syntax, "`{name}` is a single value; remove the index"),
                1 => bail!(syntax, "`{name}` takes one index: write `{name}[...]`"),
                _ => bail!(syntax, "`{name}` takes two indices: write `{name}[...][...]`"),
            }
        }
        Ok(Expr { kind, operands, is_float, origin })
    }

    fn look_up(&self, syntax: &syn::Expr) -> syn::Result<(String, Kind)> {
        let Some(name) = simple_name(syntax) else {
            bail!(syntax, "expected the name of a field or of a table");
        };
        let Scope { fields, tables, .. } = self.scope;
        let kind = if let Some(variable) = self.variables.iter().position(|known| *known == name) {
            Kind::Variable(Variable::Parameter(variable))
        } else if let Some(table) = tables.iter().position(|table| table.name == name) {
            Kind::Table(table)
        } else if let Some(field) = fields.iter().position(|field| field.name == name) {
            match (self.place, fields[field].offset()) {
                (Place::Table, _) => bail!(syntax, "a table is constant and cannot read `{name}`"),
                (Place::Unpack, None) => {
                    bail!(syntax, "`{name}` is itself unpacked; read the struct's fields instead")
                }
                _ => Kind::Field(field),
            }
        } else {
            let known = self.variables.iter().chain(self.scope.names());
            let known: Vec<_> = known.map(|name| format!("`{name}`")).collect();
            if known.is_empty() {
                bail!(syntax, "the derive cannot see the value of `{name}`; write the number");
            }
            bail!(syntax, "unknown name `{name}`; the names here are {}", known.join(", "));
        };
        Ok((name, kind))
    }

    fn unary(&self, unary: &syn::ExprUnary, need: Need, origin: Origin) -> syn::Result<Expr> {
        match unary.op {
            UnOp::Neg(_) => Ok(Expr { origin, ..self.expr(&unary.expr, need)?.negated_if(true) }),
            UnOp::Not(_) => {
                let operand = self.expr(&unary.expr, Need::Integer)?;
                let mask = if is_condition(&unary.expr) { 1 } else { -1 };
                Ok(operand.then(Op::Xor, Expr::literal(Number::Integer(mask), &origin)))
            }
            _ => bail!(unary.op, "formulas do not have this operator"),
        }
    }

    fn binary(&self, binary: &syn::ExprBinary, need: Need, origin: Origin) -> syn::Result<Expr> {
        let (op, need) = match binary.op {
            BinOp::Add(_) => (Op::Add, need),
            BinOp::Sub(_) => (Op::Subtract, need),
            BinOp::Mul(_) => (Op::Multiply, need),
            BinOp::Div(_) if need == Need::Number => (Op::FloatDivide, need),
            BinOp::Div(_) => (Op::Quotient, need),
            BinOp::Rem(_) => (Op::Remainder, Need::Integer),
            BinOp::Shl(_) => (Op::ShiftLeft, Need::Integer),
            BinOp::Shr(_) => (Op::ShiftRight, Need::Integer),
            BinOp::BitAnd(_) => (Op::And, Need::Integer),
            BinOp::BitOr(_) => (Op::Or, Need::Integer),
            BinOp::BitXor(_) => (Op::Xor, Need::Integer),
            BinOp::Eq(_) => (Op::Equal, Need::Integer),
            BinOp::Ne(_) => (Op::NotEqual, Need::Integer),
            BinOp::Lt(_) => (Op::Less, Need::Integer),
            BinOp::Le(_) => (Op::LessOrEqual, Need::Integer),
            BinOp::Gt(_) => (Op::Greater, Need::Integer),
            BinOp::Ge(_) => (Op::GreaterOrEqual, Need::Integer),
            BinOp::And(_) | BinOp::Or(_) => {
                let (left, right) = self.pair(&binary.left, &binary.right, Need::Integer)?;
                let truth = |value| Expr::literal(Number::Integer(value), &origin);
                let operands = match binary.op {
                    BinOp::And(_) => vec![left, right, truth(0)],
                    _ => vec![left, truth(1), right],
                };
                return Ok(Expr { kind: Kind::If, operands, is_float: false, origin });
            }
            _ => bail!(binary.op, "formulas do not have this operator"),
        };
        let (left, right) = self.pair(&binary.left, &binary.right, need)?;
        Ok(Expr::binary(op, left, right, &origin))
    }

    fn call(&self, call: &syn::ExprCall, need: Need, origin: Origin) -> syn::Result<Expr> {
        let arguments: Vec<_> = call.args.iter().collect();
        let (kind, operand) = match (simple_name(&call.func).as_deref(), &arguments[..]) {
            (Some("pow"), [base, exponent]) => {
                let op = if need == Need::Integer { Op::Power } else { Op::FloatPower };
                let (base, exponent) = self.pair(base, exponent, need)?;
                return Ok(Expr::binary(op, base, exponent, &origin));
            }
            (Some("abs"), [value]) => {
                let value = self.expr(value, Need::Integer)?;
                let zero = Expr::literal(Number::Integer(0), &origin);
                let is_negative = Expr::binary(Op::Less, value.clone(), zero, &origin);
                let operands = vec![is_negative, value.clone().negated_if(true), value];
                return Ok(Expr { kind: Kind::If, operands, is_float: false, origin });
            }
            (Some("count_ones"), [value]) => (Kind::CountOnes, value),
            (Some("byte_sum"), [value]) => (Kind::ByteSum, value),
            (Some("half_sum"), [value]) => (Kind::HalfSum, value),
            (Some("window"), _) => bail!(call, "this is a block scheme. {}", super::TRELLIS),
            (Some("bits"), _) if self.place != Place::Unpack => {
                bail!(call, "`bits` has no width here; use it in an `#[unpack]` formula")
            }
            (Some("bits"), [array, at]) => match self.look_up(array)? {
                (_, Kind::Field(field)) => (Kind::Stream(field, 0), at),
                (name, _) => bail!(array, "`bits` reads a field of the struct, not `{name}`"),
            },
            (Some("sum"), _) if self.place != Place::Derived => {
                bail!(call, "`sum` belongs in a `#[derived]` formula")
            }
            (Some("sum"), [array, first, count]) => return self.sum(array, first, count, origin),
            (Some("sum"), _) => bail!(call, "write `sum(array, first, count)`"),
            (Some("include"), _) => {
                bail!(call, "`include` gives a whole table: `#[table(T: [i8; 16] = include(...))]`")
            }
            _ => bail!(
                call,
                "the functions are `bits(array, at)`, `pow(base, exponent)`, `abs(x)`, \
                 `count_ones(x)`, `byte_sum(x)` and `half_sum(x)`"
            ),
        };
        let operands = vec![self.expr(operand, Need::Integer)?];
        Ok(Expr { kind, operands, is_float: kind == Kind::HalfSum, origin })
    }

    fn sum(
        &self,
        array: &syn::Expr,
        first: &syn::Expr,
        count: &syn::Expr,
        origin: Origin,
    ) -> syn::Result<Expr> {
        let field = match self.look_up(array)? {
            (_, Kind::Field(field)) if self.scope.fields[field].length.is_some() => field,
            (name, _) => bail!(array, "`sum` adds the values of an array, which `{name}` is not"),
        };
        let (first, length) = (self.expr(first, Need::Integer)?, constant(count)?);
        if first.reads_data() {
            bail!(first.origin, "the start of a sum cannot depend on a field");
        }
        if !(1..=MAX_SUM).contains(&length) {
            bail!(count, "a sum of {length} values is not possible; use 1 to {MAX_SUM}");
        }
        let is_float = self.scope.fields[field].ty.is_float();
        let term = |step| {
            let index = first.clone().then(Op::Add, Expr::literal(Number::Integer(step), &origin));
            Expr {
                kind: Kind::Field(field),
                operands: vec![index],
                is_float,
                origin: origin.clone(),
            }
        };
        // In pairs, which keeps the formula shallow.
        let mut terms: Vec<Expr> = (0..length).map(term).collect();
        while terms.len() > 1 {
            let add = |pair: &[Expr]| pair.iter().cloned().reduce(|a, b| a.then(Op::Add, b));
            terms = terms.chunks(2).filter_map(add).collect();
        }
        Ok(terms.remove(0))
    }

    fn choice(&self, choice: &syn::ExprIf, need: Need, origin: Origin) -> syn::Result<Expr> {
        let Some((_, otherwise)) = &choice.else_branch else {
            bail!(choice, "this `if` needs an `else`");
        };
        let condition = self.expr(&choice.cond, Need::Integer)?;
        let branches = [self.block(&choice.then_branch, need)?, self.expr(otherwise, need)?];
        let is_float = branches.iter().any(|branch| branch.is_float);
        let [then, otherwise] = if is_float { branches.map(Expr::into_float) } else { branches };
        Ok(Expr { kind: Kind::If, operands: vec![condition, then, otherwise], is_float, origin })
    }

    fn block(&self, block: &syn::Block, need: Need) -> syn::Result<Expr> {
        match &block.stmts[..] {
            [syn::Stmt::Expr(inner, None)] => self.expr(inner, need),
            _ => bail!(block, "braces hold one expression, without `let` or `;`"),
        }
    }
}

fn number(literal: &Lit) -> syn::Result<Number> {
    match literal {
        Lit::Int(digits) if digits.suffix().starts_with('f') => {
            digits.base10_parse().map(Number::Float)
        }
        Lit::Int(digits) => digits.base10_parse().map(Number::Integer),
        Lit::Float(digits) => match digits.base10_parse::<f32>()? {
            value if value.is_finite() => Ok(Number::Float(value)),
            _ => bail!(literal, "this number is too large for `f32`"),
        },
        Lit::Str(_) => bail!(literal, "a formula is not a string; remove the quotes"),
        _ => bail!(literal, "expected a number"),
    }
}

/// Whether Rust would type it `bool`, on which `!` flips one bit only.
fn is_condition(syntax: &syn::Expr) -> bool {
    use BinOp::{And, BitAnd, BitOr, BitXor, Eq, Ge, Gt, Le, Lt, Ne, Or};
    match peel(syntax) {
        syn::Expr::Unary(unary) => is_condition(&unary.expr),
        syn::Expr::Binary(binary) => match binary.op {
            BitAnd(_) | BitOr(_) | BitXor(_) => is_condition(&binary.left),
            op => matches!(op, And(_) | Or(_) | Eq(_) | Ne(_) | Lt(_) | Le(_) | Gt(_) | Ge(_)),
        },
        _ => false,
    }
}
