//! The generated inner loops, and what they are told.

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::types::Type;

use crate::values::affine::internal::Direction;
use crate::values::affine::{Precision, Real, Rounding};

nibblesmith_macros::affine_kernels!();

/// The elements of one iteration of an inner loop.
pub(super) const STEP: usize = 32;

/// Converts `steps` steps from the first pointer to the second.
///
/// # Safety
/// The processor has the kernel's instruction set, and the job has the types that it was picked
/// for. The pointers are valid for that many steps of
/// the job's types, and the parameters for each of their elements. If the job streams, the second
/// pointer is aligned to 16 bytes, and [`fence`] is called before what it points to is used.
pub(super) type Kernel<T> = unsafe fn(&Job<T>, Parameters<T>, *const u8, *mut u8, steps: usize);

/// What is the same for all elements.
#[derive(Clone, Copy)]
pub(crate) struct Job<T> {
    pub real: Precision,
    pub encoding: Type,
    pub arithmetic: Precision,
    pub divides: bool,
    /// Whether the zero point is added before rounding.
    pub adds_first: bool,
    /// `None` leaves the rounding to the conversion to FP8.
    pub rounding: Option<Rounding>,
    /// The least and the greatest code.
    pub limits: [i64; 2],
    /// The least `T` within the limits.
    pub low: T,
    /// The greatest `T` within the limits.
    pub high: T,
    /// Whether to write past the caches.
    pub streams: bool,
}

/// The first `left` elements have the first scale and zero point, and each `block` more the next.
/// `block` is at least [`STEP`], and `left` from 1 to that; or both are 1, 8 or 16.
#[derive(Clone, Copy)]
pub(super) struct Parameters<T> {
    pub scales: *const T,
    pub zeros: *const T,
    pub block: usize,
    pub left: usize,
}

/// Picks a loop for the job that a processor with the instruction set can run.
pub(super) type Pick<T> = fn(Isa, &Job<T>) -> Kernel<T>;

/// A direction and a type of real values, with their loops for both kinds of arithmetic. The loops
/// take long to compile, so a program gets only those of the conversions that it makes.
#[derive(Clone, Copy)]
pub(super) struct Conversion {
    pub direction: Direction,
    pub real: Precision,
    pub single: Pick<f32>,
    pub double: Pick<f64>,
}

impl Conversion {
    pub fn quantize<X: Real>() -> Self {
        let (direction, real) = (Direction::Quantize, X::PRECISION);
        Self { direction, real, single: single::<X, true>, double: double::<X, true> }
    }

    pub fn dequantize<Y: Real>() -> Self {
        let (direction, real) = (Direction::Dequantize, Y::PRECISION);
        Self { direction, real, single: single::<Y, false>, double: double::<Y, false> }
    }
}

/// The [`Pick`] for arithmetic in `f32` or less.
pub(super) fn single<R: Real, const QUANTIZES: bool>(isa: Isa, job: &Job<f32>) -> Kernel<f32> {
    match isa {
        #[cfg(target_arch = "x86_64")]
        _ if isa.is_avx512() => avx512_f32::kernel::<R, QUANTIZES>(job),
        #[cfg(target_arch = "x86_64")]
        _ if isa.features().contains(&"avx2") => avx2_f32::kernel::<R, QUANTIZES>(job),
        _ => portable_f32::kernel::<R, QUANTIZES>(job),
    }
}

fn double<R: Real, const QUANTIZES: bool>(isa: Isa, job: &Job<f64>) -> Kernel<f64> {
    match isa {
        #[cfg(target_arch = "x86_64")]
        _ if isa.features().contains(&"avx2") => avx2_f64::kernel::<R, QUANTIZES>(job),
        _ => portable_f64::kernel::<R, QUANTIZES>(job),
    }
}

/// Orders this thread's streamed writes before whatever it does next.
pub(super) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}
