//! The generated inner loops, and what they are told.

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::types::Type;

use crate::values::affine::internal::{Direction, Float};
use crate::values::affine::{Precision, Rounding};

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

/// The kernels of a [`Float`].
pub(super) trait Kernels: Float {
    /// One that a processor with `isa` can run.
    fn kernel(isa: Isa, job: &Job<Self>, direction: Direction) -> Kernel<Self>;
}

macro_rules! float {
    ($type:ty, $portable:ident, $avx2:ident, $avx512:ident) => {
        impl Kernels for $type {
            fn kernel(isa: Isa, job: &Job<Self>, direction: Direction) -> Kernel<Self> {
                match isa {
                    #[cfg(target_arch = "x86_64")]
                    _ if isa.is_avx512() => $avx512::kernel(job, direction),
                    #[cfg(target_arch = "x86_64")]
                    _ if isa.features().contains(&"avx2") => $avx2::kernel(job, direction),
                    _ => $portable::kernel(job, direction),
                }
            }
        }
    };
}

float!(f32, portable_f32, avx2_f32, avx512_f32);
float!(f64, portable_f64, avx2_f64, avx2_f64);

/// Orders this thread's streamed writes before whatever it does next.
pub(super) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}
