//! The quantizers and decoders of ggml, or of its fork in ik_llama.cpp, loaded from its library.

use std::ffi::{CStr, c_char, c_int};
use std::path::Path;
use std::ptr::null;

use libloading::Library;

use crate::Result;
use crate::formats::Format;

/// One more than the greatest type id, in ggml and in ik_llama.cpp.
const TYPES: [c_int; 2] = [44, 400];

/// ik_llama.cpp's kernels, which we follow, decode these otherwise than its dequantizer.
const DISPUTED: [&str; 3] = ["iq6_k", "iq2_kt", "iq3_kt"];

#[repr(C)]
struct InitParams {
    size: usize,
    buffer: *const u8,
    no_alloc: bool,
}

type Chunk = unsafe extern "C" fn(c_int, *const f32, *mut u8, i64, i64, i64, *const f32) -> usize;
type Encode = unsafe extern "C" fn(*const f32, *mut u8, i64);
type Decode = unsafe extern "C" fn(*const u8, *mut f32, i64);

/// The library, and whether it is ik_llama.cpp's.
pub struct Ggml(Library, bool);

/// ggml's functions for one format.
pub struct Codec<'a> {
    format: &'a Format,
    quantizer: Quantizer,
    decode: Option<Decode>,
    /// Whether ggml aborts without an importance.
    pub needs_importance: bool,
    pub is_ik: bool,
}

enum Quantizer {
    /// What `llama-quantize` calls, with a type id.
    Chunk(Chunk, c_int),
    /// For the formats of activations, which that does not take.
    Row(Encode),
}

impl Ggml {
    pub fn load(path: &Path, is_ik: bool) -> Result<Self> {
        // SAFETY: loading ggml runs nothing that has a requirement, and this is the type in `ggml.h`.
        unsafe {
            let library = Library::new(path)?;
            // The first context fills the table of `f16`.
            let init = library.get::<unsafe extern "C" fn(InitParams) -> *const u8>("ggml_init")?;
            init(InitParams { size: 1024, buffer: null(), no_alloc: true });
            Ok(Self(library, is_ik))
        }
    }

    pub fn codec<'a>(&'a self, format: &'a Format) -> Result<Codec<'a>> {
        // SAFETY: these are the types in `ggml.h` and `ggml-quants.h` of the pinned version.
        unsafe {
            let type_name =
                self.0.get::<unsafe extern "C" fn(c_int) -> *const c_char>("ggml_type_name")?;
            let mut types = (0..TYPES[usize::from(self.1)])
                .filter(|&id| !type_name(id).is_null())
                .map(|id| (id, CStr::from_ptr(type_name(id)).to_string_lossy()));
            let (id, name) = types
                .find(|(_, name)| name.eq_ignore_ascii_case(format.name))
                .ok_or_else(|| format!("ggml has no {}", format.name))?;
            let quantizer = match format.name {
                "q8_1" | "q8_k" => {
                    Quantizer::Row(*self.0.get(&*format!("quantize_row_{name}_ref"))?)
                }
                _ => Quantizer::Chunk(*self.0.get("ggml_quantize_chunk")?, id),
            };
            let decoder = match format.name {
                "f16" => "ggml_fp16_to_fp32_row".to_owned(),
                "bf16" => "ggml_bf16_to_fp32_row".to_owned(),
                _ => format!("dequantize_row_{name}"),
            };
            let decode = self.0.get(&*decoder).ok().map(|found| *found);
            let decode = decode.filter(|_| !DISPUTED.contains(&format.name));
            let needs = self
                .0
                .get::<unsafe extern "C" fn(c_int) -> bool>("ggml_quantize_requires_imatrix")?;
            Ok(Codec { format, quantizer, decode, needs_importance: needs(id), is_ik: self.1 })
        }
    }
}

impl Codec<'_> {
    /// Shares the rows out among `threads`, as `llama-quantize` does.
    pub fn quantize(
        &self,
        values: &[f32],
        [n, k]: [usize; 2],
        importance: Option<&[f32]>,
        threads: usize,
    ) -> Vec<u8> {
        assert!(values.len() == n * k && importance.is_none_or(|all| all.len() == k));
        let (rows, row_bytes) = (n.div_ceil(threads), self.format.row_bytes(k));
        let mut bytes = vec![0; n * row_bytes];
        let run = |(values, bytes): (&[f32], &mut [u8])| {
            let (count, importance) =
                (values.len() as i64, importance.map_or(null(), <[_]>::as_ptr));
            let (from, to, k) = (values.as_ptr(), bytes.as_mut_ptr(), k as i64);
            // SAFETY: both slices hold the same whole rows, and the importance holds one.
            unsafe {
                match self.quantizer {
                    Quantizer::Chunk(chunk, id) => {
                        _ = chunk(id, from, to, 0, count / k, k, importance)
                    }
                    Quantizer::Row(encode) => encode(from, to, count),
                }
            }
        };
        let mut parts = values.chunks(rows * k).zip(bytes.chunks_mut(rows * row_bytes));
        std::thread::scope(|scope| {
            let own = parts.next();
            parts.for_each(|part| _ = scope.spawn(|| run(part)));
            own.map(run);
        });
        bytes
    }

    /// `None` if ggml has no decoder for the format.
    pub fn dequantize(&self, bytes: &[u8], k: usize) -> Option<Vec<f32>> {
        let rows = bytes.chunks_exact(self.format.row_bytes(k));
        let mut values = vec![0.0; rows.len() * k];
        for (row, values) in rows.zip(values.chunks_mut(k)) {
            // SAFETY: both slices hold the same row, and the allocator aligns it for any field.
            unsafe { self.decode?(row.as_ptr(), values.as_mut_ptr(), k as i64) };
        }
        Some(values)
    }
}
