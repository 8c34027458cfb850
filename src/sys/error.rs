//! The error of every call that can be refused.

use std::fmt;

/// The result of a call that can be given bad input.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. Its message names the cause, with the numbers.
///
/// ```
/// use nibblesmith::{ErrorKind, Kernel, formats::Q8_0};
///
/// #[derive(Kernel)]
/// #[kernel(weights = Q8_0)]
/// struct Linear;
///
/// let kind = |format| Linear::pack_as(format, &[0; 18], [1, 32]).unwrap_err().kind();
/// assert_eq!(kind("q4_0"), ErrorKind::Unsupported);
/// assert_eq!(kind("q8_0"), ErrorKind::InvalidInput);
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The class of an [`Error`], by which a program can decide what to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong: a length, a shape, an index, a value.
    InvalidInput,
    /// The input may be right, but this kernel, processor, device or release cannot take it: a
    /// format that the kernel lacks, a missing back end or driver, a scheme that is read-only.
    Unsupported,
    /// A size passes a limit of the kernels, of the device or of the address space.
    TooLarge,
    /// The host or the device refused memory, or the system refused threads.
    OutOfMemory,
    /// A model file or a lock file is damaged, or is not what it should be.
    InvalidFile,
    /// The system could not open or read a file.
    Io,
    /// A GPU's driver or compiler failed, or the device is lost.
    Device,
}

impl Error {
    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// One of the kind `InvalidInput`.
    pub(crate) fn new(message: impl Into<String>) -> Self {
        ErrorKind::InvalidInput.error(message)
    }

    /// The same error, with what it is about in front of its message.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        self.kind.error(format!("{subject}: {self}"))
    }
}

impl ErrorKind {
    pub(crate) fn error(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` and `unwrap` print errors with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Returns an [`Error`] with a formatted message unless the condition holds. A kind may come before
/// the message; the default is `InvalidInput`.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::ErrorKind::$kind.error(format!($($message)+)));
        }
    };
    ($condition:expr, $($message:tt)+) => {
        ensure!($condition, InvalidInput, $($message)+)
    };
}
pub(crate) use ensure;
