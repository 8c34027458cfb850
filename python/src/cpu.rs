//! Products on the CPU, on PyTorch's own threads.
//!
//! After each of PyTorch's operators its OpenMP threads spin for a while. A second pool would have
//! to share the processors with them, so our tasks go to those threads.

use std::cell::RefCell;
use std::ffi::{c_uint, c_void};
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::OnceLock;

use anyhow::anyhow;
use nibblesmith::internal::context_on;
use nibblesmith::{Context, Element, Epilogue, Float, Operand, bf16, f16};
use pyo3::prelude::*;

use crate::error::Result;
use crate::kernels;
use crate::matrix::Matrix;

/// `GOMP_parallel(task, data, threads, flags)`, which LLVM's and Intel's runtimes also have.
type Parallel =
    unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

static PARALLEL: OnceLock<Parallel> = OnceLock::new();

#[derive(Epilogue)]
#[epilogue(acc + bias[n])]
pub struct Bias<'a> {
    bias: Operand<'a>,
}

/// `address` is that of `GOMP_parallel`, in a library that stays loaded.
#[pyfunction]
pub fn use_openmp(address: usize) {
    // SAFETY: the caller's promise.
    PARALLEL.get_or_init(|| unsafe { std::mem::transmute::<usize, Parallel>(address) });
}

fn new_context(threads: usize) -> nibblesmith::Result<Context> {
    unsafe extern "C" fn run(job: *mut c_void) {
        // SAFETY: it is the pointer below, whose job outlives the parallel region.
        unsafe { (*job.cast::<&(dyn Fn() + Sync)>())() }
    }
    let Some(&parallel) = PARALLEL.get() else { return Context::with_threads(threads) };
    // Always the whole team, since libgomp ends the threads that a smaller one leaves out.
    let pool = move |_, job: &(dyn Fn() + Sync)| {
        // SAFETY: the call returns when every thread has left `run`.
        unsafe { parallel(run, (&raw const job).cast_mut().cast(), threads as c_uint, 0) }
    };
    Ok(context_on(threads, Box::new(pool)))
}

fn with_context(
    threads: usize,
    call: impl FnOnce(&mut Context) -> nibblesmith::Result<()>,
) -> Result<()> {
    thread_local!(static LAST: RefCell<Option<Context>> = const { RefCell::new(None) });
    LAST.with_borrow_mut(|last| match last {
        Some(context) if context.threads() == threads => Ok(call(context)?),
        _ => Ok(call(last.insert(new_context(threads)?))?),
    })
}

/// Calls the generic `function` with the type that `_tensors.py` gives this number.
macro_rules! typed {
    ($dtype:expr, $this:ident.$function:ident($($argument:expr),*)) => {
        match $dtype {
            0 => $this.$function::<f32>($($argument),*),
            1 => $this.$function::<f16>($($argument),*),
            2 => $this.$function::<bf16>($($argument),*),
            other => Err(anyhow!("{other} is no type of float").into()),
        }
    };
}

#[pyclass(frozen, weakref)]
pub struct Packed {
    inner: nibblesmith::Packed,
    /// Its matrix, if its outputs are rotated. Each row then takes many to decode, so
    /// [`Matrix::dequantize`] is far quicker.
    #[pyo3(get)]
    rotated: Option<Py<Matrix>>,
}

#[pymethods]
impl Packed {
    #[new]
    fn new(py: Python, source: Py<Matrix>, activations: &str) -> Result<Self> {
        let matrix = source.get();
        let (inner, is_rotated) = py.detach(|| {
            let records = matrix.records()?;
            let signature = kernels::signature(records.numerics(), activations)?;
            let packed = kernels::find(&signature, matrix.scheme_name())?.pack(&records)?;
            anyhow::Ok((packed, records.matrix.transform.output.block > 1))
        })?;
        Ok(Self { inner, rotated: is_rotated.then_some(source) })
    }

    /// The addresses are those of `[m, k]`, `[n]` or nothing, and `[m, n]` values.
    #[allow(clippy::too_many_arguments, reason = "a tuple would cost time in every call")]
    fn matmul(
        &self,
        py: Python,
        x: usize,
        bias: usize,
        y: usize,
        m: usize,
        n: usize,
        k: usize,
        dtype: u8,
        threads: usize,
    ) -> Result<()> {
        self.require_shape([n, k])?;
        // SAFETY: the caller's promise, for the shape that was just checked.
        py.detach(|| unsafe { typed!(dtype, self.multiply([x, bias, y], m, threads)) })
    }

    /// The address is that of `[n, k]` values.
    fn dequantize(
        &self,
        py: Python,
        y: usize,
        shape: [usize; 2],
        dtype: u8,
        threads: usize,
    ) -> Result<()> {
        self.require_shape(shape)?;
        // SAFETY: the caller's promise, for the shape that was just checked.
        py.detach(|| unsafe { typed!(dtype, self.decode(y, threads)) })
    }
}

impl Packed {
    fn require_shape(&self, [n, k]: [usize; 2]) -> anyhow::Result<()> {
        let shape @ [own_n, own_k] = self.inner.shape();
        anyhow::ensure!(shape == [n, k], "the weights are {own_n} x {own_k}, not {n} x {k}");
        Ok(())
    }

    /// # Safety
    /// As for `matmul`. The values are `T`, and nothing else uses those of `y`.
    unsafe fn multiply<T: Float + Element>(
        &self,
        [x, bias, y]: [usize; 3],
        m: usize,
        threads: usize,
    ) -> Result<()> {
        let (w, [n, k]) = (&self.inner, self.inner.shape());
        if m == 0 {
            return Ok(());
        } else if [x, bias, y].iter().any(|address| !address.is_multiple_of(align_of::<T>())) {
            return Err(
                anyhow!("a tensor does not start at a multiple of its elements' size").into()
            );
        }
        // SAFETY: the caller's promise.
        let (x, bias, y) = unsafe {
            let bias = (bias != 0).then(|| from_raw_parts(bias as *const T, n));
            (from_raw_parts(x as *const T, m * k), bias, from_raw_parts_mut(y as *mut T, m * n))
        };
        with_context(threads, |context| match bias {
            None => context.matmul(w, x, y),
            Some(bias) => context.matmul_with(w, x, Bias { bias: bias.into() }, y),
        })
    }

    /// # Safety
    /// As for `dequantize`. The values are `T`, and nothing else uses them.
    unsafe fn decode<T: Float + Send>(&self, y: usize, threads: usize) -> Result<()> {
        /// A panel's rows lie together.
        const ROWS: usize = 16;
        let ([n, k], failure) = (self.inner.shape(), OnceLock::new());
        // SAFETY: the caller's promise.
        let y = unsafe { from_raw_parts_mut(y as *mut T, n * k) };
        with_context(threads, |context| {
            context.for_each(y.chunks_mut(ROWS * k).enumerate(), |(panel, rows)| {
                let mut rows = (panel * ROWS..).zip(rows.chunks_mut(k));
                if let Err(error) =
                    rows.try_for_each(|(row, out)| self.inner.dequantize_row(row, out))
                {
                    failure.get_or_init(|| error);
                }
            });
            failure.into_inner().map_or(Ok(()), Err)
        })
    }
}
