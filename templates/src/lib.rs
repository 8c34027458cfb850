//! Tera templates for micro-kernels, and the code that fills them. Not a stable interface.
