//! Tensors, and reading their bytes from any thread.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::types::Type;

use super::described::Described;
use super::gguf::{io_error, quoted};
use crate::scheme::tensor::from_dtype;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::pool::Pool;
use crate::{Error, Result};

/// About how much one thread reads at a time.
const TASK_BYTES: usize = 1 << 20;

/// A tensor as a model's file has it.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(super) name: String,
    pub(super) dtype: String,
    pub(super) shape: Vec<usize>,
    /// Its type's number in a GGUF file.
    pub(super) type_id: Option<u32>,
    /// An index into [`Storage::Files`].
    pub(super) file: usize,
    pub(super) bytes: Range<u64>,
    /// How many of the last bytes may be padding, as they are where GGUF's type is unknown.
    pub(super) most_padding: u64,
    /// Its scheme, if the file has it as bytes and names that in its metadata.
    pub(super) described: Option<Arc<Described>>,
}

impl Tensor {
    /// Its name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The name of its type in lower case, such as `bf16`, `i32`, `f8_e4m3` or `q4_k`. A GGUF type
    /// that ggml lacks is `type 900` or the like, and a scheme that the file declares is `scheme NAME`.
    pub fn dtype(&self) -> &str {
        &self.dtype
    }

    pub(super) fn len(&self) -> usize {
        usize::try_from(self.bytes.end - self.bytes.start).unwrap_or(usize::MAX)
    }

    pub(super) fn element(&self) -> Option<Type> {
        from_dtype(&self.dtype)
    }

    /// `f16`, `bf16` or `f32`.
    pub(super) fn float_format(&self) -> Option<FloatFormat> {
        if let Type::Float(format) = self.element()? { Some(format) } else { None }
    }

    /// With one of `count` equal parts of its bytes.
    pub(super) fn part(&self, index: usize, count: usize) -> Self {
        let length = (self.bytes.end - self.bytes.start) / count as u64;
        let start = self.bytes.start + index as u64 * length;
        Self { bytes: start..start + length, ..self.clone() }
    }
}

/// Where tensors' bytes lie.
pub(super) enum Storage {
    /// They are opened for each read, since a model may have more parts than a process may hold open.
    Files(Vec<KnownFile>),
    Memory(Vec<u8>),
}

pub(super) struct KnownFile {
    /// Absolute, since the working folder may change.
    pub path: PathBuf,
    version: (u64, Option<SystemTime>),
}

impl KnownFile {
    pub fn new(path: &Path) -> Result<Self> {
        let known =
            || Ok(Self { path: std::path::absolute(path)?, version: version(&path.metadata()?) });
        known().map_err(|error| io_error(error).about(path.display()))
    }

    fn read(&self, start: u64, spans: Spans) -> io::Result<()> {
        // Asked before opening, because opening a named pipe blocks.
        if version(&self.path.metadata()?) != self.version {
            return Err(io::Error::other("it has changed since the model was opened"));
        }
        let mut file = File::open(&self.path)?;
        for (at, out) in spans {
            file.seek(SeekFrom::Start(start + at as u64))?;
            file.read_exact(out)?;
        }
        Ok(())
    }
}

fn version(metadata: &Metadata) -> (u64, Option<SystemTime>) {
    (metadata.len(), metadata.modified().ok())
}

/// Places in a tensor, each with the room for the bytes from there on.
type Spans<'s, 'o> = &'s mut dyn Iterator<Item = (usize, &'o mut [u8])>;

impl Storage {
    /// Reads on this thread. The spans lie within `tensor`.
    pub fn read_spans(&self, tensor: &Tensor, spans: Spans) -> Result<()> {
        let start = tensor.bytes.start;
        match self {
            Self::Files(files) => {
                let file = &files[tensor.file];
                file.read(start, spans).map_err(|error| io_error(error).about(file.path.display()))
            }
            Self::Memory(bytes) => {
                for (at, out) in spans {
                    out.copy_from_slice(&bytes[start as usize + at..][..out.len()]);
                }
                Ok(())
            }
        }
    }

    pub fn read(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        let mut bytes = blank(tensor)?;
        self.read_into(tensor, &[Range { start: 0, end: tensor.len() }], &mut bytes)?;
        Ok(bytes)
    }

    /// Copies `ranges` of the tensor, which are in order and apart, to the same places of `out`, on
    /// all threads.
    pub fn read_into(
        &self,
        tensor: &Tensor,
        ranges: &[Range<usize>],
        out: &mut [u8],
    ) -> Result<()> {
        let failure = OnceLock::<Error>::new();
        let chunks = memory::collect(out.chunks_mut(TASK_BYTES).map(Mutex::new), "reading")?;
        Pool::global().for_each(chunks.len(), &|_, task| {
            let mut chunk = chunks[task].lock().expect("each chunk is taken once");
            let (mut rest, mut at) = (&mut chunk[..], task * TASK_BYTES);
            let (first, end) = (ranges.partition_point(|range| range.end <= at), at + rest.len());
            let mut spans = ranges[first..].iter().take_while(|it| it.start < end).map(|range| {
                let (start, stop) = (range.start.max(at), range.end.min(end));
                let taken = rest.split_off_mut(..stop - at).expect("the ranges are in order");
                let span = &mut taken[start - at..];
                at = stop;
                (start, span)
            });
            if let Err(error) = self.read_spans(tensor, &mut spans) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// The values of a tensor of `f16`, `bf16` or `f32`.
    pub fn floats(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        let (name, dtype) = (quoted(&tensor.name), &tensor.dtype);
        let format = tensor.float_format();
        ensure!(format.is_some(), InvalidFile, "{name} is {dtype:?}, not f16, bf16 or f32");
        let bytes = self.read(tensor)?;
        widen(Type::Float(format.unwrap_or(FloatFormat::F32)), &bytes)
    }
}

/// Zeros in place of a tensor. Pages that nothing is read into take no memory.
pub(super) fn blank(tensor: &Tensor) -> Result<Vec<u8>> {
    memory::zeroed(tensor.len(), &format!("the tensor {}", quoted(&tensor.name)))
}

/// The little-endian numbers of `size` bytes each.
pub(super) fn numbers(bytes: &[u8], size: usize) -> impl ExactSizeIterator<Item = u64> {
    bytes.chunks(size).map(|bytes| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)))
}

pub(super) fn widen(ty: Type, bytes: &[u8]) -> Result<Vec<f32>> {
    let all = numbers(bytes, ty.width() as usize / 8);
    memory::collect(all.map(|bits| ty.value(bits).to_f32()), "the decoded values")
}
