//! Gives an error, not an abort, where the system refuses memory.

use anyhow::{Result, anyhow};

/// Like `collect`, but an error where that would abort.
pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let (mut list, mib) =
        (Vec::new(), items.len().saturating_mul(size_of::<T>()).div_ceil(1 << 20));
    list.try_reserve_exact(items.len())
        .map_err(|_| anyhow!("the system refused {mib} MiB of memory"))?;
    list.extend(items);
    Ok(list)
}

pub fn zeros<T: Clone + Default>(length: usize) -> Result<Vec<T>> {
    collect(std::iter::repeat_n(T::default(), length))
}
