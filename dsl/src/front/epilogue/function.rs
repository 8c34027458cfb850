//! The functions that an epilogue may call.

/// A function that every back end provides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// `max(x, 0)`
    Relu,
    /// `x * slope` below zero, and `x` otherwise.
    LeakyRelu,
    /// `min(max(x, lo), hi)`
    Clamp,
    /// `x * (clamp(x + 3, 0, 6) / 6)`
    Hardswish,
    /// `x * sigmoid(x)`
    Silu,
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `x * (1 + erf(x / sqrt(2))) / 2`
    Gelu,
    /// `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`
    GeluTanh,
    /// `e^x`
    Exp,
    /// The square root.
    Sqrt,
    /// The magnitude.
    Abs,
    /// The lesser; `a` if they are equal, and NaN if either is.
    Min,
    /// The greater; `a` if they are equal, and NaN if either is.
    Max,
}

/// Every spelling. A function's first is its name in generated code.
pub(super) const NAMES: &[(&str, Function)] = &[
    ("relu", Function::Relu),
    ("leaky_relu", Function::LeakyRelu),
    ("clamp", Function::Clamp),
    ("hardtanh", Function::Clamp),
    ("hardswish", Function::Hardswish),
    ("silu", Function::Silu),
    ("swish", Function::Silu),
    ("sigmoid", Function::Sigmoid),
    ("tanh", Function::Tanh),
    ("gelu", Function::Gelu),
    ("gelu_tanh", Function::GeluTanh),
    ("exp", Function::Exp),
    ("sqrt", Function::Sqrt),
    ("abs", Function::Abs),
    ("min", Function::Min),
    ("max", Function::Max),
];

impl Function {
    /// The name under which back ends define it.
    pub fn name(self) -> &'static str {
        NAMES.iter().find(|entry| entry.1 == self).expect("every function has a name").0
    }

    pub(super) fn parameters(self) -> &'static [&'static str] {
        match self {
            Self::LeakyRelu => &["x", "slope"],
            Self::Clamp => &["x", "lo", "hi"],
            Self::Min | Self::Max => &["a", "b"],
            _ => &["x"],
        }
    }
}
