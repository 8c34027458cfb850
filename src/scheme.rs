use nibblesmith_dsl::numerics::Numerics;
use nibblesmith_dsl::record::{RecordLayout, Words};

use crate::error::ensure;
use crate::{Error, Result};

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

    /// The struct's name.
    #[doc(hidden)]
    const NAME: &'static str;

    /// The text of the scheme's [`Numerics`].
    #[doc(hidden)]
    const NUMERICS: &'static str;

    /// Writes every word of the record of the block at the start of `block` into `lane`.
    #[doc(hidden)]
    fn read(block: &[u8], lane: usize, words: &mut [Words]);

    /// Decodes a matrix of `[n, k]` weights, stored row by row in `bytes` of any alignment.
    ///
    /// Each weight is `scale * (level - zero) + offset`, with every operation rounded to `f32`.
    /// The scale and the offset are each a float times a small integer.
    ///
    /// # Errors
    ///
    /// If `k` is not a multiple of [`BLOCK`](Self::BLOCK), or `bytes` is not exactly the matrix.
    fn dequantize(bytes: &[u8], shape: [usize; 2]) -> Result<Vec<f32>> {
        check_matrix(Self::NAME, Self::BLOCK, Self::BLOCK_BYTES, bytes.len(), shape)?;
        let layout = RecordLayout::new(&Self::NUMERICS.parse::<Numerics>().map_err(Error::new)?);
        let (mut words, mut weights) = (layout.storage(), vec![0.0; shape[0] * shape[1]]);
        let blocks = bytes.chunks_exact(Self::BLOCK_BYTES);
        for (block, weights) in blocks.zip(weights.chunks_exact_mut(Self::BLOCK)) {
            Self::read(block, 0, &mut words);
            layout.record(&words, 0).decode(weights);
        }
        Ok(weights)
    }
}

/// Checks that `bytes_len` bytes are an `[n, k]` matrix of whole blocks, and that `n * k` values
/// of `f32` can be addressed.
pub(crate) fn check_matrix(
    name: &str,
    block: usize,
    block_bytes: usize,
    bytes_len: usize,
    [n, k]: [usize; 2],
) -> Result<()> {
    ensure!(k.is_multiple_of(block), "k = {k} is not a multiple of {name}'s block length {block}");
    let weights = n.checked_mul(k).filter(|&count| count <= isize::MAX as usize / size_of::<f32>());
    let Some(needed) = weights.and_then(|weights| (weights / block).checked_mul(block_bytes))
    else {
        return Err(Error::new(format!("a {n} x {k} matrix of {name} is too large to address")));
    };
    ensure!(
        bytes_len == needed,
        "a {n} x {k} matrix of {name} takes {needed} bytes, but {bytes_len} were given"
    );
    Ok(())
}

/// The little-endian word at byte `at`. In a derived reader the bounds check folds away.
#[inline(always)]
pub fn load_u32(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*block[at..].first_chunk().expect("a load within the block"))
}

#[cfg(doctest)]
#[doc = include_str!("../docs/schemes.md")]
struct LanguageReference;
