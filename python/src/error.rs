//! Errors as Python's exceptions.

use std::io;

use nibblesmith::ErrorKind;
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};

pub type Result<T> = std::result::Result<T, Error>;

pub struct Error(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

/// The input is right, but the machine lacks something for it.
#[derive(Debug)]
pub struct Lack(pub String);

impl std::fmt::Display for Lack {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Lack {}

impl From<Error> for PyErr {
    fn from(Error(error): Error) -> Self {
        let error = match error.downcast::<PyErr>() {
            Ok(raised) => return raised,
            Err(error) => error,
        };
        let message = format!("{error:#}");
        if let Some(cause) = error.downcast_ref::<io::Error>() {
            return io::Error::new(cause.kind(), message).into();
        }
        match error.downcast_ref().map(nibblesmith::Error::kind) {
            Some(ErrorKind::OutOfMemory) => PyMemoryError::new_err(message),
            Some(ErrorKind::Io) => PyOSError::new_err(message),
            Some(ErrorKind::Device | ErrorKind::Unsupported) => PyRuntimeError::new_err(message),
            None if error.is::<Lack>() => PyRuntimeError::new_err(message),
            _ => PyValueError::new_err(message),
        }
    }
}
