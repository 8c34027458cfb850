//! Numbers as bytes, and bytes as numbers.

use half::{bf16, f16};

/// A type that may be viewed as bytes. It also seals the public traits of number types.
///
/// # Safety
/// The type has no padding, and any bytes are a value of it.
pub unsafe trait Plain: Copy + Default + Send + Sync + 'static {}

pub(crate) fn bytes<T: Plain>(slice: &[T]) -> &[u8] {
    // SAFETY: a `Plain` has no padding.
    unsafe { std::slice::from_raw_parts(slice.as_ptr().cast(), size_of_val(slice)) }
}

pub(crate) fn bytes_mut<T: Plain>(slice: &mut [T]) -> &mut [u8] {
    // SAFETY: a `Plain` has no padding, and any bytes are one.
    unsafe { std::slice::from_raw_parts_mut(slice.as_mut_ptr().cast(), size_of_val(slice)) }
}

/// `bytes`, which are aligned for `T`, as that type.
pub(crate) fn cast<T: Plain>(bytes: &[u8]) -> &[T] {
    assert!(bytes.as_ptr().cast::<T>().is_aligned());
    // SAFETY: the alignment was just checked, and any bytes are a `Plain`.
    unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len() / size_of::<T>()) }
}

/// Like [`cast`].
pub(crate) fn cast_mut<T: Plain>(bytes: &mut [u8]) -> &mut [T] {
    assert!(bytes.as_ptr().cast::<T>().is_aligned());
    // SAFETY: the alignment was just checked, and any bytes are a `Plain`.
    unsafe {
        std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len() / size_of::<T>())
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: it is a number, with a value for every pattern of bits.
        unsafe impl Plain for $type {}
    )*};
}

plain!(u8, i8, u16, i16, u32, i32, u64, i64, usize, f64, f32, f16, bf16);
