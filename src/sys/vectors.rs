//! Plain Rust, vectorized for the instruction set of a call.

use nibblesmith_dsl::cpu::variant::Isa;

/// The widest vectors that a set has, of those that this processor has too: tests emulate the others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Vectors {
    /// Only the vectors that the compiler's target always has.
    Plain,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Vectors {
    #[inline]
    pub fn of(isa: Isa) -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;

            if isa.is_avx512() && has!("avx512f") && has!("avx512bw") && has!("avx512vl") {
                return Self::Avx512;
            } else if isa != Isa::Portable && has!("avx2") && has!("f16c") {
                return Self::Avx2;
            }
        }
        let _ = isa;
        Self::Plain
    }

    /// Calls `work`, which must be inlined, with these vectors. Its arithmetic is the same with all.
    #[inline(always)]
    pub fn run(self, work: impl FnOnce()) {
        match self {
            Self::Plain => work(),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `of` detected the features.
            Self::Avx2 => unsafe { with_avx2(work) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: likewise.
            Self::Avx512 => unsafe { with_avx512(work) },
        }
    }

    /// Like [`run`](Self::run), for work that is too long to compile for AVX-512 as well.
    #[inline(always)]
    pub fn run_up_to_avx2<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn portably<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        #[cfg(target_arch = "x86_64")]
        if self != Self::Plain {
            // SAFETY: `of` detected AVX2 and F16C, or AVX-512, which implies them.
            return unsafe { with_avx2(work) };
        }
        portably(work)
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
fn with_avx512(work: impl FnOnce()) {
    work();
}
