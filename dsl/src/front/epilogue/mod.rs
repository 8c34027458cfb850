//! The checked form of `#[derive(Epilogue)]`, which every back end prints in its own language.

mod expression;
mod fields;
mod function;

use syn::{DeriveInput, Error, Ident, Result};

use super::formula::attributes::check_size;
pub use function::Function;

/// An epilogue whose formula uses `acc` and every field, each in one way.
#[derive(Clone, Debug)]
pub struct Epilogue {
    /// The struct's fields, in order.
    pub operands: Vec<Operand>,
    /// The new value of `y[m][n]`.
    pub value: Expr,
}

/// A field of the struct.
#[derive(Clone, Debug)]
pub struct Operand {
    /// The field's name.
    pub name: Ident,
    /// How it is indexed.
    pub extent: Extent,
    /// Whether it is an `Option`.
    pub optional: bool,
    /// Whether it is a `nibblesmith::Operand`, which may hold other types than `f32`.
    pub any_type: bool,
}

/// Which of the output's indices an operand varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// `s`
    Scalar,
    /// `v[m]`
    PerRow,
    /// `v[n]`
    PerColumn,
    /// `t[m][n]`, row-major and contiguous.
    PerElement,
}

/// A formula for one element of the output. Every node is evaluated in f32, as it stands.
#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    /// The kernel's sum.
    Acc,
    /// What the output held before.
    OldOutput,
    /// A finite number that is not negative.
    Literal(f32),
    /// The value of a field.
    Operand {
        /// The position in [`Epilogue::operands`].
        index: usize,
        /// For an optional operand, what stands in here when it is absent.
        if_absent: Option<Identity>,
    },
    /// `-x`
    Negate(Box<Expr>),
    /// An operator with its left and right operands.
    Binary(Operator, Box<Expr>, Box<Expr>),
    /// A function with as many arguments as it has parameters.
    Call(Function, Vec<Expr>),
}

/// An arithmetic operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    /// `+`
    Add,
    /// `-`
    Subtract,
    /// `*`
    Multiply,
    /// `/`
    Divide,
}

/// A number that drops out of an operation without changing a bit, even the sign of a zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// For either side of `+`, and the left of `-`.
    NegativeZero,
    /// For the right of `-`.
    Zero,
    /// For either side of `*` and `/`.
    One,
}

impl Epilogue {
    /// Checks a struct and its `#[epilogue(...)]`, and reports all mistakes in the formula at once.
    pub fn parse(input: &DeriveInput) -> Result<Self> {
        let fields = fields::parse(input)?;
        expression::check(&formula(input)?, &fields)
    }
}

fn formula(input: &DeriveInput) -> Result<syn::Expr> {
    const EXAMPLE: &str = "`#[epilogue(relu(acc + bias[n]))]`";
    let mut attributes = input.attrs.iter().filter(|attr| attr.path().is_ident("epilogue"));
    let Some(attribute) = attributes.next() else {
        let message = format!("give the struct a formula, such as {EXAMPLE}");
        return Err(Error::new_spanned(&input.ident, message));
    };
    if let Some(second) = attributes.next() {
        return Err(Error::new_spanned(second, "an epilogue has one formula; merge the two"));
    }
    if let syn::Meta::List(_) = attribute.meta {
        check_size(attribute, "work a part of it out beforehand, and pass it as a field")?;
    }
    attribute
        .parse_args()
        .map_err(|error| Error::new(error.span(), format!("expected one formula, as in {EXAMPLE}")))
}

/// Fails with all of `errors`, if there are any.
fn report(errors: Vec<Error>) -> Result<()> {
    let combined = errors.into_iter().reduce(|mut all, next| {
        all.combine(next);
        all
    });
    combined.map_or(Ok(()), Err)
}
