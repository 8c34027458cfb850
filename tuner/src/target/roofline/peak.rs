//! How fast an x86-64 processor multiplies and adds when nothing has to be loaded. The loops are
//! assembly, so that no compiler or profile changes what is counted.

use std::arch::asm;

use nibblesmith::internal::missing_features;
use nibblesmith_dsl::cpu::variant::Isa;

use super::together;

/// Independent sums, enough to hide the latency of two or three units.
const SUMS: usize = 12;
/// About 2 ms.
const TURNS: usize = 1 << 20;
const PASSES: usize = 5;

/// A loop that this processor can run, and the products that one step of it adds up.
#[derive(Clone, Copy)]
pub struct Peak(unsafe fn(), usize);

/// Declares a function that runs a step on each of the registers 0 to 11, `TURNS` times.
macro_rules! multiply_adds {
    ($name:ident: $($step:literal),+) => {
        /// # Safety
        /// The processor has AVX and the step's instructions.
        unsafe fn $name() {
            // SAFETY: the caller vouches for the instructions. They touch no memory, and only
            // registers that are declared clobbered.
            unsafe {
                asm!(
                    "vzeroall",
                    "2:",
                    ".irp sum,0,1,2,3,4,5,6,7,8,9,10,11",
                    $($step,)+
                    ".endr",
                    "dec rcx",
                    "jnz 2b",
                    "vzeroupper",
                    inout("rcx") TURNS => _,
                    clobber_abi("sysv64"),
                    options(nomem, nostack),
                );
            }
        }
    };
}

// Narrow codes let several products be added as i16 before they are widened, so this is the bound.
multiply_adds!(avx2_i8: "vpmaddubsw ymm13, ymm14, ymm15", r"vpaddw ymm\sum, ymm\sum, ymm13");
multiply_adds!(avx2_f32: r"vfmadd231ps ymm\sum, ymm14, ymm15");
multiply_adds!(avxvnni_i8: r"{{vex}} vpdpbusd ymm\sum, ymm14, ymm15");
multiply_adds!(avx512_i8: "vpmaddubsw zmm13, zmm14, zmm15", r"vpaddw zmm\sum, zmm\sum, zmm13");
multiply_adds!(avx512vnni_i8: r"vpdpbusd zmm\sum, zmm14, zmm15");
multiply_adds!(avx512_f32: r"vfmadd231ps zmm\sum, zmm14, zmm15");

impl Peak {
    /// For `i8` and for `f32` activations. A set without loops of its own, such as `portable`, is
    /// held to the best that has them.
    pub fn of(isa: Isa) -> Option<[Self; 2]> {
        let sets = [
            (Isa::Avx2, [Self(avx2_i8, 32), Self(avx2_f32, 8)]),
            (Isa::AvxVnni, [Self(avxvnni_i8, 32), Self(avx2_f32, 8)]),
            (Isa::Avx512, [Self(avx512_i8, 64), Self(avx512_f32, 16)]),
            (Isa::Avx512Vnni, [Self(avx512vnni_i8, 64), Self(avx512_f32, 16)]),
        ];
        let usable = sets.into_iter().filter(|(set, _)| missing_features(*set).is_empty());
        Some(usable.max_by_key(|(set, _)| (*set == isa, *set))?.1)
    }

    pub fn gflops(self, threads: usize) -> f64 {
        let Self(run, products) = self;
        // SAFETY: `of` detected the set's features.
        let passes = (0..PASSES).map(|_| together::seconds(threads, |_| unsafe { run() }));
        2e-9 * (threads * TURNS * SUMS) as f64 * products as f64
            / passes.fold(f64::INFINITY, f64::min)
    }
}
