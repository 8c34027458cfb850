//! Tensor schemes: formats whose codes and scales lie in separate tensors.
//!
//! | stage | modules |
//! |---|---|
//! | take the struct's fields, or tensors by name | `value`, `tensors` |
//! | check them against the declaration | `bound`, and a file's `shapes` |
//! | keep some rows and columns | `window` |
//! | evaluate formulas for many weights at once | `evaluate`, on a `grid` |
//! | lay groups out in whole blocks | `groups` |
//! | read records | `reader`, from `codes`, which are loaded as `lines`, or the `rings` of a trellis, and from `tables` and what else is `stored` beforehand |
//! | or choose and write them | `quantize` |
//! | tell in a file which scheme it is | `layout` |

mod bound;
mod codes;
mod evaluate;
mod floats;
mod grid;
mod groups;
mod layout;
mod lines;
mod quantize;
mod reader;
mod rings;
pub(crate) mod shapes;
mod stored;
mod tables;
mod tensors;
mod value;
mod window;

use nibblesmith_dsl::ir::tensor::Declaration;

use crate::{Result, Transform};
pub use floats::{Floats, e4m3, e5m2, e8m0};
pub(crate) use reader::{ANY_CASE, Compiled, cases, open_for};
pub use tensors::Tensors;
use value::Value;
pub(crate) use value::from_dtype;
pub use window::Window;

/// A quantization format whose codes and scales lie in separate tensors: a struct that borrows
/// them, and what they mean.
///
/// `#[derive(Scheme)]` implements it for a struct with a lifetime. [`formats`](crate::formats) has
/// ready-made ones, and `docs/tensor-schemes.md` describes the language.
///
/// ```
/// use nibblesmith::{Scheme, TensorScheme};
///
/// #[derive(Scheme)]
/// #[scheme(g = k / group, value = scales[n][g] * (q - 8))]
/// #[unpack(q: u4 = bits(codes[n], 4 * k))]
/// struct Nibbles<'a> {
///     group: usize,
///     #[shape(N, K / 2)] codes: &'a [u8],
///     #[shape(N, G)] scales: &'a [f32],
/// }
///
/// let weights = Nibbles { group: 2, codes: &[0x80, 0x09], scales: &[0.5, 3.0] };
/// assert_eq!(weights.dequantize([1, 3])?, [-4.0, 0.0, 3.0]);
/// # Ok::<(), nibblesmith::Error>(())
/// ```
pub trait TensorScheme<'a>: Sized {
    /// The same struct, with another lifetime.
    type Lent<'b>: TensorScheme<'b>;

    /// What the derive read.
    #[doc(hidden)]
    fn declaration() -> &'static Declaration;

    /// Its fields, in order.
    #[doc(hidden)]
    fn values(&self) -> Vec<Value<'a>>;

    /// From values that have the fields' types and alignments.
    #[doc(hidden)]
    fn from_values(values: &[Value<'a>]) -> Self;

    /// Decodes a matrix of `[n, k]` weights, row by row.
    ///
    /// # Errors
    /// If a tensor has another length than the shape needs, an index that it holds is out of
    /// range, a field has a value that the scheme does not allow, or memory is refused.
    fn dequantize(&self, shape: [usize; 2]) -> Result<Vec<f32>> {
        reader::dequantize(Self::declaration(), &self.values(), shape)
    }

    /// Encodes a matrix of `[n, k]` weights, given row by row, with a small squared error.
    ///
    /// `self` has the settings. The tensors of codes, scales, zero points and offsets are made
    /// anew, so they may be empty: they say only which float type to use, and whether an optional
    /// one is wanted. Other tensors, such as `g_idx`, are copied. A float field that multiplies or
    /// divides every scale is chosen too, if it is 0.
    ///
    /// ```
    /// use nibblesmith::{TensorScheme, formats::Awq};
    ///
    /// let values: Vec<f32> = (0..8 * 64).map(|i| (i % 16 - 3) as f32 * 0.25).collect();
    /// let tensors = Awq { group: 32, ..Default::default() }.quantize(&values, [8, 64])?;
    /// assert_eq!(tensors.lend().dequantize([8, 64])?, values);
    /// # Ok::<(), nibblesmith::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `values` is not exactly the matrix, one of them is NaN or infinite, a setting is wrong,
    /// the scheme's scales are quantized themselves, or memory is refused. Also if the scheme cannot
    /// hold the weights, as [`Scheme::quantize`](crate::Scheme::quantize) defines it.
    fn quantize(
        &self,
        values: &[f32],
        shape: [usize; 2],
    ) -> Result<Tensors<'static, Self::Lent<'static>>> {
        quantize::quantize(Self::declaration(), &self.values(), values, shape, None)
            .map(Tensors::new)
    }

    /// Like [`quantize`](Self::quantize), with an importance for each of the `k` columns, as in
    /// [`Scheme::quantize_weighted`](crate::Scheme::quantize_weighted).
    fn quantize_weighted(
        &self,
        values: &[f32],
        shape: [usize; 2],
        importance: &[f32],
    ) -> Result<Tensors<'static, Self::Lent<'static>>> {
        let held = quantize::quantize(
            Self::declaration(),
            &self.values(),
            values,
            shape,
            Some(importance),
        );
        held.map(Tensors::new)
    }

    /// Like [`quantize`](Self::quantize), for weights with `transform` around them, as in
    /// [`Scheme::quantize_transformed`](crate::Scheme::quantize_transformed).
    fn quantize_transformed(
        &self,
        values: &[f32],
        shape: [usize; 2],
        transform: &Transform,
        importance: Option<&[f32]>,
    ) -> Result<Tensors<'static, Self::Lent<'static>>> {
        let folded = transform.fold(values, shape)?;
        match importance {
            Some(it) => self.quantize_weighted(&folded, shape, &transform.fold_importance(it)?),
            None => self.quantize(&folded, shape),
        }
    }

    /// Fills in each tensor that is empty or `None` from a file. `find` takes a field's name, and
    /// gives the type as safetensors spells it (`"I32"`, `"BF16"`) and the bytes.
    ///
    /// Integers may have either sign, and a byte-sized float may come as `U8`. Bytes may have any
    /// alignment: those that lack their type's are copied.
    ///
    /// # Errors
    /// If a tensor that is not optional is missing, or one has another type.
    fn load<T: AsRef<str>>(
        &self,
        find: impl FnMut(&str) -> Option<(T, &'a [u8])>,
    ) -> Result<Tensors<'a, Self::Lent<'static>>> {
        tensors::load(Self::declaration(), &self.values(), find).map(Tensors::new)
    }
}

/// What generated code and the tuner use.
pub mod internal {
    pub use nibblesmith_dsl::ir::formula::{Kind, Op, Table, Variable};
    pub use nibblesmith_dsl::ir::tensor::{
        Checkpoint, Declaration, Dimension, Expr, Member, Origin, Unpacked,
    };
    pub use nibblesmith_dsl::ir::types::{Number, Type};

    pub use super::layout::layout;
    pub use super::quantize::{Steps, quantize, saturate, span, steered};
    pub use super::reader::{dequantize, open, open_window};
    pub use super::tensors::{Held, lengths};
    pub use super::value::{FieldType, Value};
    pub use super::window::Window;
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/tensor-schemes.md")]
struct Manual;
