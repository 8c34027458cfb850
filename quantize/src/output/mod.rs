//! Writes a model in the container that it came in, one slab of rows at a time.

mod destination;
mod gguf;
mod safetensors;

use std::cell::Cell;
use std::collections::HashMap;
use std::io::Write;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use nibblesmith::model::internal::{self, Described};
use nibblesmith::model::{Matrix, Tensor};

pub use self::destination::Destination;
use crate::calibration::Calibration;
use crate::format::Format;
use crate::matrix::{Errors, measured};
use crate::source::Source;

const FLOATS: [&str; 3] = ["f16", "bf16", "f32"];

/// Hears of each piece of work: its tensor, and the weights that it quantized. An error stops the run.
pub type Progress<'a> = &'a dyn Fn(&str, u64) -> Result<()>;

/// A tensor of the output.
struct Entry<'a> {
    name: &'a str,
    /// In weights, unless it is `described`: then it is that of the bytes.
    shape: Vec<usize>,
    bytes: u64,
    /// Its type in each container, unless it is `described`.
    type_id: Option<u32>,
    dtype: &'a str,
    described: Option<Described>,
    content: Content<'a>,
}

enum Content<'a> {
    Copy,
    /// With its place among the source's matrices.
    Quantize(usize, &'a Matrix, &'a Format),
}

/// Writes `source` with one of `formats` for each of its matrices, and returns what each lost.
pub fn write(
    source: &Source,
    formats: &[Rc<Format>],
    calibration: &Calibration,
    destination: &Destination,
    progress: Progress,
) -> Result<Vec<Errors>> {
    let mut entries = entries(source, formats)?;
    let schemes = schemes(&entries)?;
    let (header, alignment) = match source.model.gguf() {
        Some(file) => gguf::header(source, file, &entries, schemes)?,
        None => (safetensors::header(source, &mut entries, schemes)?, 1),
    };
    let mut draft = destination.draft(source)?;
    let written = Cell::new(0);
    let mut put = |bytes: &[u8]| {
        written.set(written.get() + bytes.len() as u64);
        draft.write_all(bytes).with_context(|| destination.trouble())
    };
    put(&header)?;
    let mut errors = vec![Errors::default(); formats.len()];
    for Entry { name, bytes, content, .. } in &entries {
        written.set(0);
        match *content {
            Content::Copy => {
                put(&source.model.read_tensor(name)?).and_then(|()| progress(name, 0))?
            }
            Content::Quantize(index, matrix, format) => {
                let step = |weights: usize| progress(name, weights as u64);
                let done = quantize(source, matrix, format, calibration, &mut put, &step);
                errors[index] = done.with_context(|| format!("stopped at {name:?}"))?;
            }
        }
        ensure!(written.get() == *bytes, "{name:?} took {} bytes, not {bytes}", written.get());
        put(&vec![0; (bytes.next_multiple_of(alignment) - bytes) as usize])?;
    }
    draft.publish().with_context(|| destination.trouble())?;
    Ok(errors)
}

/// Gives `put` the bytes of a matrix, and `progress` the weights of each piece that is done.
fn quantize(
    source: &Source,
    matrix: &Matrix,
    format: &Format,
    calibration: &Calibration,
    put: &mut dyn FnMut(&[u8]) -> Result<()>,
    progress: &dyn Fn(usize) -> Result<()>,
) -> Result<Errors> {
    let (mut errors, mut experts, k) = (Errors::default(), Vec::new(), matrix.shape()[1]);
    for expert in 0..matrix.experts().unwrap_or(1) {
        let hessian = calibration.hessian(matrix, expert)?;
        let mut quantize = |rows: &[f32]| {
            let (bytes, own) = measured(&format.scheme, rows, [rows.len() / k, k], &hessian)?;
            errors += own;
            progress(rows.len()).map(|()| bytes)
        };
        if format.block().is_some() {
            source.for_slabs(matrix, expert, |_, slab| put(&quantize(slab)?[0]))?;
            continue;
        }
        // The rows of a tensor scheme may share scales and words, so it takes the whole matrix.
        let mut weights = Vec::new();
        weights.try_reserve_exact(matrix.shape()[0] * k)?;
        source.for_slabs(matrix, expert, |_, slab| {
            weights.extend(slab);
            Ok(())
        })?;
        experts.push(quantize(&weights)?);
    }
    for field in 0..experts.first().map_or(0, Vec::len) {
        experts.iter().try_for_each(|fields| put(&fields[field]))?;
    }
    Ok(errors)
}

/// In the order of the source. A matrix takes the place of its first tensor.
fn entries<'a>(source: &'a Source, formats: &'a [Rc<Format>]) -> Result<Vec<Entry<'a>>> {
    let model = &source.model;
    let copies = source.others().map(|tensor| (tensor.name(), Entry::copy(tensor)));
    let mut found = HashMap::<&str, Entry>::from_iter(copies);
    for (index, (matrix, format)) in source.matrices().zip(formats).enumerate() {
        ensure!(format.fits(matrix), "the rows of {:?} are not whole blocks", matrix.name());
        ensure!(
            model.gguf().is_none() || !["q8_1", "q8_k"].contains(&format.name()),
            "llama.cpp has {} only for activations, and could not run this file; take q8_0",
            format.name()
        );
        let entry = match source.lone_tensor(matrix) {
            Some(tensor) if is_stored_as(tensor, format)? => Entry::copy(tensor),
            _ => Entry::quantized(source, index, matrix, format)?,
        };
        found.insert(&internal::members(model, matrix)[0], entry);
    }
    Ok(model.tensors().iter().filter_map(|tensor| found.remove(tensor.name())).collect())
}

fn is_stored_as(tensor: &Tensor, format: &Format) -> Result<bool> {
    Ok(match internal::stored(tensor).described {
        Some(own) => *own == format.describe(tensor.shape())?,
        None => format.is_built_in() && tensor.dtype() == format.name(),
    })
}

impl<'a> Entry<'a> {
    fn copy(tensor: &'a Tensor) -> Self {
        let internal::Stored { bytes, type_id, described } = internal::stored(tensor);
        let (name, shape, dtype) = (tensor.name(), tensor.shape().into(), tensor.dtype());
        let described = described.cloned();
        Self { name, shape, bytes, type_id, dtype, described, content: Content::Copy }.in_bytes()
    }

    fn quantized(
        source: &'a Source,
        index: usize,
        matrix: &'a Matrix,
        format: &'a Format,
    ) -> Result<Self> {
        // GGUF may count experts in two dimensions.
        let in_gguf = source.model.gguf().and(source.model.tensor(matrix.name()));
        let stack = in_gguf.map(|tensor| tensor.shape()[..tensor.shape().len() - 2].to_vec());
        let stack = stack.unwrap_or_else(|| Vec::from_iter(matrix.experts()));
        let type_id = format.type_id.filter(|_| source.model.gguf().is_some());
        let shape = [&stack[..], &matrix.shape()].concat();
        let entry = Self {
            name: matrix.name(),
            bytes: format.bytes(matrix),
            type_id,
            dtype: format.name(),
            described: type_id.is_none().then(|| format.describe(&shape)).transpose()?,
            shape,
            content: Content::Quantize(index, matrix, format),
        };
        Ok(entry.in_bytes())
    }

    fn in_bytes(mut self) -> Self {
        match (&self.described, self.shape.split_last_mut()) {
            (Some(Described { fields: Some(_), .. }), _) => self.shape = vec![self.bytes as usize],
            (Some(_), Some((last, rows))) => {
                *last = self.bytes as usize / rows.iter().product::<usize>()
            }
            _ => {}
        }
        self
    }
}

/// The metadata that describes tensors, if any needs it.
fn schemes(entries: &[Entry]) -> Result<Option<String>> {
    let described =
        || entries.iter().filter_map(|entry| Some((entry.name, entry.described.as_ref()?)));
    let mut named = HashMap::new();
    for (_, Described { name, declared, .. }) in described() {
        let is_the_same = *named.entry(name).or_insert(declared) == declared;
        ensure!(is_the_same, "the file would have two schemes named {name:?}; rename one");
    }
    Ok((!named.is_empty()).then(|| internal::metadata(described())))
}
