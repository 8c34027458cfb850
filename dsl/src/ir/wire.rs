//! Values as bytes, in which they travel from a derive to the library.

use super::numerics::FloatFormat;

/// A value that can travel so.
pub trait Wire: Sized {
    /// Appends it.
    fn put(&self, bytes: &mut Vec<u8>);
    /// Reads one from the front, and moves `bytes` past it.
    fn take(bytes: &mut &[u8]) -> Option<Self>;

    /// What [`from_bytes`](Self::from_bytes) reads.
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes
    }

    /// `None` if the bytes end early.
    fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes)
    }
}

impl Wire for u32 {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_le_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (word, rest) = bytes.split_first_chunk()?;
        *bytes = rest;
        Some(Self::from_le_bytes(*word))
    }
}

impl Wire for u8 {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.push(*self);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off_first().copied()
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.len().put(bytes);
        self.iter().for_each(|item| item.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..usize::take(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.0.put(bytes);
        self.1.put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::take(bytes)?, B::take(bytes)?))
    }
}

/// Types that travel as a `u32`, with the conversions to it and from it.
macro_rules! words {
    ($($ty:ty: $to:expr, $from:expr;)*) => {$(
        impl Wire for $ty {
            fn put(&self, bytes: &mut Vec<u8>) {
                u32::put(&$to(*self), bytes);
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                u32::take(bytes).map($from)
            }
        }
    )*};
}

words! {
    f32: f32::to_bits, f32::from_bits;
    i32: i32::cast_unsigned, u32::cast_signed;
    usize: |index| index as u32, |word| word as usize;
    Option<usize>: |index: Self| index.map_or(0, |index| index as u32 + 1), |word| (word as usize).checked_sub(1);
    FloatFormat: |format| format as u32, |word| [Self::F16, Self::Bf16, Self::F32][word as usize % 3];
}

/// Types that travel field by field.
macro_rules! structs {
    ($($ty:ident { $($field:ident),* })*) => {$(
        impl Wire for $ty {
            fn put(&self, bytes: &mut Vec<u8>) {
                $(self.$field.put(bytes);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::take(bytes)?),* })
            }
        }
    )*};
}
pub(super) use structs;
