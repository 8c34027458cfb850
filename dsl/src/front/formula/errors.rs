//! Collects errors, so that one compilation reports them all.

#[derive(Default)]
pub(crate) struct Errors(Option<syn::Error>);

impl Errors {
    /// The value, or `None` after noting the error.
    pub fn keep<T>(&mut self, result: syn::Result<T>) -> Option<T> {
        match (result, &mut self.0) {
            (Ok(value), _) => return Some(value),
            (Err(error), Some(earlier)) => earlier.combine(error),
            (Err(error), None) => self.0 = Some(error),
        }
        None
    }

    pub fn finish(self) -> syn::Result<()> {
        self.0.map_or(Ok(()), Err)
    }

    /// Like `finish`, for a value that came from `keep`.
    pub fn finish_with<T>(self, kept: Option<T>) -> syn::Result<T> {
        self.finish().map(|()| kept.expect("a value is missing only after an error"))
    }
}

/// Returns an error that points at some tokens.
macro_rules! bail {
    ($tokens:expr, $($message:tt)+) => {
        return Err(syn::Error::new_spanned(&$tokens, format!($($message)+)))
    };
}
pub(crate) use bail;
