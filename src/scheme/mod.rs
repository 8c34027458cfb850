//! Schemes of both kinds: reading their weights, and quantizing to them.
//!
//! | stage | modules |
//! |---|---|
//! | find a block scheme's blocks, and read them | `blocks`; `reader`, with its `calculation` |
//! | tell block schemes apart, whatever their names | `layout` |
//! | read a tensor scheme | `tensor` |
//! | hand either kind to a packer | `records`, `packing`, and the look-ups of `codebooks` |
//! | move bits for 16 rows at once, in readers and packers | `moves` |

pub(crate) mod blocks;
pub(crate) mod calculation;
pub(crate) mod codebooks;
pub mod formats;
mod layout;
pub(crate) mod moves;
pub(crate) mod packing;
pub(crate) mod quantize;
pub(crate) mod reader;
pub(crate) mod records;
pub(crate) mod states;
pub(crate) mod tensor;

use crate::{Result, Transform};
use blocks::BlockFormat;
use quantize::Quantizer;
use reader::BlockReader;

/// A quantization format: the struct of one block as it lies in a file, and what its bits mean.
///
/// Derive it. [`formats`](crate::formats) has ready-made ones, and `docs/schemes.md` describes
/// the language.
///
/// ```
/// use nibblesmith::{Scheme, f16};
///
/// #[derive(Scheme, Clone, Copy)]
/// #[scheme(block = 4, value = d * (q[i] - 8))]
/// #[unpack(q: [u4; 4] = |i| bits(qs, 4 * i))]
/// #[repr(C)]
/// pub struct Tiny { d: f16, qs: [u8; 2] }
///
/// let bytes = [0x00, 0x38, 0x80, 0xf9]; // d = 0.5, then the codes 0, 8, 9 and 15
/// assert_eq!(Tiny::dequantize(&bytes, [1, 4])?, [-4.0, 0.0, 0.5, 3.5]);
/// # Ok::<(), nibblesmith::Error>(())
/// ```
#[diagnostic::on_unimplemented(note = "add `#[derive(Scheme)]` to `{Self}`")]
pub trait Scheme {
    /// The weights in a block.
    const BLOCK: usize;

    /// The bytes in a block.
    const BLOCK_BYTES: usize;

    /// The bytes before the blocks of each row: those of `#[row]`, or none.
    const HEADER_BYTES: usize = 0;

    /// The GGUF type id that it claims with `#[scheme(gguf = ...)]`. Built-in formats claim none,
    /// and go by their names.
    const GGUF_TYPE: Option<u32> = None;

    /// The struct's name.
    #[doc(hidden)]
    const NAME: &'static str;

    /// The text of the scheme's [`Numerics`](nibblesmith_dsl::ir::numerics::Numerics).
    #[doc(hidden)]
    const NUMERICS: &'static str;

    /// A hash of its name and numerics.
    #[doc(hidden)]
    const IDENTITY: u64;

    /// The bytes of the scheme's [`Encoding`](nibblesmith_dsl::ir::encoding::Encoding).
    #[doc(hidden)]
    const ENCODING: &'static [u8];

    /// Fills in the derived fields of a block, if it has any.
    #[doc(hidden)]
    const DERIVE: Option<fn(&mut [u8])> = None;

    /// What turns its blocks into records.
    #[doc(hidden)]
    fn reader() -> &'static BlockReader;

    /// Decodes a matrix of `[n, k]` weights, stored row by row in `bytes` of any alignment.
    ///
    /// Each weight is `scale * (level - zero) + offset`, with every operation rounded to `f32`.
    /// The scale and the offset are each a float times a small integer.
    ///
    /// # Errors
    ///
    /// If `k` is not a multiple of [`BLOCK`](Self::BLOCK), `bytes` is not exactly the matrix, or
    /// memory is refused.
    fn dequantize(bytes: &[u8], shape: [usize; 2]) -> Result<Vec<f32>> {
        BlockFormat::of::<Self>().open(bytes, shape)?.records().dequantize()
    }

    /// Encodes a matrix of `[n, k]` weights, given row by row, with a small squared error.
    ///
    /// It runs on the threads of [`Context::new`](crate::Context::new), and gives the same bytes
    /// on every processor and any number of threads.
    ///
    /// ```
    /// use nibblesmith::{Scheme, formats::Q4_0};
    ///
    /// let values: Vec<f32> = (0..64).map(|i| (i % 16 - 8) as f32 * 0.25).collect();
    /// let bytes = Q4_0::quantize(&values, [2, 32])?;
    /// assert_eq!(Q4_0::dequantize(&bytes, [2, 32])?, values);
    /// # Ok::<(), nibblesmith::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `k` is not a multiple of [`BLOCK`](Self::BLOCK), `values` is not exactly the matrix, or
    /// memory is refused. Also if the scheme cannot hold the weights:
    ///
    /// - One is NaN, infinite, or beyond twice the largest magnitude that the scheme has. Up to
    ///   there, weights saturate.
    /// - Their RMS is 1e-6 or more, and that of their errors would be over 0.9 times as much.
    fn quantize(values: &[f32], shape: [usize; 2]) -> Result<Vec<u8>> {
        Quantizer::new(Self::NAME, Self::ENCODING, Self::DERIVE)?.quantize(values, shape, None)
    }

    /// Like [`quantize`](Self::quantize), but the squared error in each of the `k` columns counts
    /// as much as its `importance` says.
    ///
    /// The usual importance is the mean square of the column's activations, as in ggml's importance
    /// matrix. Only ratios matter. Where all weights that share a scale have none, they count alike.
    ///
    /// # Errors
    ///
    /// As `quantize` does, and unless `importance` is `k` finite numbers, none of them negative.
    /// The errors are too large only if they are so both with and without the importance.
    fn quantize_weighted(values: &[f32], shape: [usize; 2], importance: &[f32]) -> Result<Vec<u8>> {
        let quantizer = Quantizer::new(Self::NAME, Self::ENCODING, Self::DERIVE)?;
        quantizer.quantize(values, shape, Some(importance))
    }

    /// Encodes the weights that give `values` with `transform` around them, for
    /// [`Kernel::pack_transformed`](crate::Kernel::pack_transformed). An `importance` is that of
    /// the columns of `values`.
    ///
    /// # Errors
    ///
    /// As [`Transform::fold`] and [`quantize_weighted`](Self::quantize_weighted).
    fn quantize_transformed(
        values: &[f32],
        shape: [usize; 2],
        transform: &Transform,
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        let folded = transform.fold(values, shape)?;
        match importance {
            Some(it) => Self::quantize_weighted(&folded, shape, &transform.fold_importance(it)?),
            None => Self::quantize(&folded, shape),
        }
    }
}

/// The little-endian word at byte `at`. In the code of a derived field the bounds check folds away.
#[inline(always)]
pub fn load_u32(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*block[at..].first_chunk().expect("a load within the block"))
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/schemes.md")]
struct LanguageReference;
