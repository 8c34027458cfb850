//! What a bare `verify` checks on the CPU. Every kernel with every tile would take hours to compile,
//! so each instruction set gets a few kernels that have all features, and they share out its tiles.

use fastrand::Rng;
use nibblesmith_dsl::cpu::variant::{Isa, Tile};
use nibblesmith_dsl::ir::signature::Op;

use super::kernels::{self, Subject};
use crate::problem::convolution::Convolution;
use crate::problem::kernel::Kernel;
use crate::problem::selection::Activations;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::target::backend::Backend;
use crate::tune::candidates::CandidatePool;

/// These geometries run every method of each mode and set, in both layouts and all ranks.
const CONVOLUTIONS: [&str; 7] = [
    // Without a byte dot product, quantized activations take Winograd's method here.
    "1x19x7x9,21x19x3x3,padding=1",
    "2x19x9x7,19x1x3x3,stride=2,padding=1",
    "1x35x6x5,35x1x3x3,padding=1,channels_last",
    "1x7x4x5,18x7x3x2,stride=2,output_padding=1,transposed",
    "2x37x5x3,19x37x1x1,channels_last",
    "2x12x23,38x6x3,dilation=2,padding=2+1",
    "1x35x3x4x5,17x35x2x2x2,padding=1,channels_last",
];

/// The pools of one set. On the set that programs would use here, `is_best`, each built-in scheme
/// also has its usual kernel, with the default tiles.
pub fn pools<'a>(subjects: &[&'a Subject], isa: Isa, is_best: bool) -> Vec<CandidatePool<'a>> {
    let keeps_defaults = |subject: &Subject| is_best && subject.is_usual;
    let chosen = kernels::covering(subjects, keeps_defaults);
    let (mut tiles, mut random) = (vec![Vec::new(); chosen.len()], Rng::with_seed(0));
    // A direct tile decodes for itself, and an expanded one has an expander, so each gets both.
    for (expanded, rows) in [(false, 1), (true, usize::MAX)] {
        let default = |subject: &Subject| subject.kernel.space(isa).default_for(rows).tile;
        for mode in Activations::ALL {
            let (convolutions, matmuls): (Vec<usize>, Vec<usize>) = (0..chosen.len())
                .filter(|&index| chosen[index].kernel.activations() == mode)
                .partition(|&index| chosen[index].kernel.op == Op::Conv);
            convolutions.into_iter().for_each(|index| tiles[index].push(default(chosen[index])));
            let Some(&first) = matmuls.first() else { continue };
            let mut waiting = Vec::from(chosen[first].kernel.space(isa).tiles());
            waiting.retain(|tile| tile.expanded == expanded);
            random.shuffle(&mut waiting);
            for &index in &matmuls {
                let dealt = waiting.last().filter(|_| !keeps_defaults(chosen[index]));
                let tile = dealt.copied().unwrap_or_else(|| default(chosen[index]));
                waiting.retain(|other| *other != tile);
                tiles[index].push(tile);
            }
            for (tile, &index) in waiting.into_iter().zip(matmuls.iter().cycle()) {
                tiles[index].push(tile);
            }
        }
    }
    let of_subject =
        |(subject, tiles): (&'a Subject, Vec<Tile>)| pool(&subject.kernel, isa, &tiles);
    chosen.into_iter().zip(tiles).map(of_subject).collect()
}

/// With `tiles` at each of their depths.
pub fn pool<'a>(kernel: &'a Kernel, isa: Isa, tiles: &[Tile]) -> CandidatePool<'a> {
    let variants = kernel.space(isa).variants().into_iter();
    let wanted = variants.filter(|variant| tiles.contains(&variant.tile)).map(Variant::Cpu);
    let sizes = match kernel.op {
        Op::Matmul => Vec::new(),
        Op::Conv => convolutions().map(Size::Conv).collect(),
    };
    CandidatePool { sizes, ..CandidatePool::new(kernel, Backend::Cpu(isa), wanted) }
}

fn convolutions() -> impl Iterator<Item = Convolution> {
    CONVOLUTIONS.into_iter().map(|text| text.parse().expect("they are valid"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::ptr;
    use std::sync::LazyLock;

    use nibblesmith::internal::conv::Weights;

    use super::*;
    use crate::base::machine;
    use nibblesmith_check::weights::ordered_matrix;

    static ALL: LazyLock<Vec<Subject>> = LazyLock::new(|| kernels::all().unwrap());

    /// Kinds of kernel that must be checked in each of these modes. They are spelled out here, so
    /// that one which the design's own features overlook is noticed.
    const KINDS: [(&str, &[&str]); 18] = [
        ("stored codes", &["i8", "i16", "f32", "quantized"]),
        ("linear levels", &["i8", "i16", "f32", "quantized"]),
        ("linear levels in two digits", &["i8", "i16", "f32", "quantized"]),
        ("tables of integers", &["i8", "i16", "f32"]),
        ("tables of integers in two digits", &["i8", "i16", "f32", "quantized"]),
        ("tables of floats", &["f32"]),
        ("tables given at run time", &["f32"]),
        ("compact codebooks", &["i8", "i16", "f32"]),
        ("wide codebooks", &["i8", "i16", "f32"]),
        ("plain f16", &["f32"]),
        ("plain bf16", &["f32"]),
        ("plain f32", &["f32"]),
        ("sub-scales", &["i8", "i16", "f32"]),
        ("sub-offsets", &["i8", "i16", "f32"]),
        ("zero points", &["i8", "i16", "f32"]),
        ("float zeros", &["i8", "i16", "f32"]),
        ("groups of tensor schemes", &["i8", "i16", "f32", "quantized"]),
        ("row scales", &["i8", "i16", "f32", "quantized"]),
    ];

    fn assert_covered(chosen: &[&Subject]) {
        let features = Vec::from_iter(chosen.iter().flat_map(|subject| &subject.features));
        for (name, modes) in KINDS {
            for &mode in modes {
                let is_there = features.iter().any(|it| it.name == name && it.mode == Some(mode));
                assert!(is_there, "{name} in {mode}");
            }
        }
        let matmuls = ALL.iter().filter(|subject| subject.kernel.op == Op::Matmul);
        for feature in matmuls.flat_map(|subject| &subject.features) {
            assert!(features.contains(&feature), "{feature:?}");
        }
    }

    fn tiles_of(pool: &CandidatePool) -> BTreeSet<Tile> {
        pool.wanted.iter().map(|variant| variant.cpu().unwrap().tile).collect()
    }

    #[test]
    fn each_set_has_every_kind_of_kernel_and_in_each_mode_every_tile() {
        let subjects = Vec::from_iter(ALL.iter());
        for (isa, is_best) in [(Isa::Avx512Vbmi, true), (Isa::Avx2, false), (Isa::I8mm, false)] {
            let pools = pools(&subjects, isa, is_best);
            let subject =
                |pool: &CandidatePool| ALL.iter().find(|it| ptr::eq(&it.kernel, pool.kernel));
            assert_covered(&Vec::from_iter(pools.iter().filter_map(subject)));
            for pool in &pools {
                let kinds = BTreeSet::from_iter(tiles_of(pool).iter().map(|tile| tile.expanded));
                assert_eq!(kinds.len(), 2, "{} on {isa}", pool.kernel.scheme);
            }
            for mode in Activations::ALL {
                let own = || pools.iter().filter(|pool| pool.kernel.activations() == mode);
                let tiles = BTreeSet::from_iter(own().flat_map(tiles_of));
                assert_eq!(tiles.len(), pools[0].kernel.space(isa).tiles().len());
                let convolves = matches!(mode, Activations::F32 | Activations::Quantized);
                assert_eq!(own().any(|pool| pool.kernel.op == Op::Conv), convolves);
            }
            let has = |name: &String| {
                pools.iter().any(|pool| pool.kernel.scheme.split(':').next() == Some(name))
            };
            assert_eq!(crate::scheme::built_in_names().iter().all(has), is_best);
            // Compiling tiles takes most of the time of `verify`. The best set has two for each built-in scheme.
            let tiles: usize = pools.iter().map(|pool| tiles_of(pool).len()).sum();
            assert!(tiles <= if is_best { 280 } else { 140 }, "{tiles} tiles on {isa}");
        }
    }

    #[test]
    fn a_gpu_has_every_kind_of_matmul() {
        assert_covered(&kernels::for_gpu(ALL.iter()));
    }

    #[test]
    fn the_convolutions_run_every_method() {
        for isa in Isa::native().filter(|isa| machine::obstacle(*isa).is_none()) {
            let mut methods = BTreeSet::new();
            for Subject { kernel, .. } in ALL.iter().filter(|subject| subject.kernel.op == Op::Conv)
            {
                let (signature, mode) = (&kernel.signature, kernel.activations().name());
                for Convolution(geometry) in convolutions() {
                    let matrix = ordered_matrix(signature.numerics(), geometry.filter.matrix(), 1);
                    let packed =
                        Weights::pack(signature, isa, geometry.filter, matrix, |_, _, _, _| ());
                    methods.insert((mode, packed.unwrap().fixed_method().unwrap_or("matmul")));
                }
            }
            let common = ["f32", "quantized"].map(|mode| [(mode, "direct"), (mode, "depthwise")]);
            let mut expected = BTreeSet::from_iter(common.concat());
            expected.insert(("f32", "matmul"));
            if !isa.has_byte_dot() {
                expected.extend([("quantized", "matmul"), ("quantized", "winograd")]);
            }
            assert_eq!(methods, expected, "on {isa}");
        }
    }
}
