//! The templates across the whole space of numerics: each case is rendered, compiled with
//! `rustc`, loaded, and compared with the reference bit for bit, between guard pages.
//!
//! Instruction sets that this processor lacks run with emulated intrinsics where it has AVX2.
//! `NIBBLESMITH_TEST_SEEDS=100..400` tries other random numerics.

mod conv;
#[path = "../common/formats.rs"]
mod formats;
#[path = "../common/guard.rs"]
mod guard;

use std::path::Path;
use std::process::Command;

use fastrand::Rng;
use guard::guarded;
use nibblesmith::internal::{Routines, missing_features};
use nibblesmith_check::cpu::Problem;
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::weights::random_matrix;
use nibblesmith_check::{report_skip, seeds, signatures};
use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::{Isa, Tile, Variant};
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

#[test]
fn the_built_in_numerics_and_the_edges_of_every_range() {
    check_all(signatures::edges());
}

#[test]
fn small_floats_of_every_kind_are_converted_rather_than_looked_up() {
    for signature in signatures::small_floats() {
        let rng = &mut Rng::with_seed(signature.numerics().code_bits.into());
        let tiles = some_tiles(&signature, rng);
        assert!(!nibblesmith_templates::library(&signature, &tiles).contains("LEVELS"));
        check_tiles(&signature, &tiles, 0, rng);
    }
}

/// Unoptimized and on this processor's sets only, since there are many. The tests around this one
/// cover the optimizer and the other sets.
#[test]
#[ignore = "long"]
fn every_built_in_format_in_every_mode() {
    let mut seen = Vec::new();
    for format in formats::sample() {
        let numerics: Numerics = format.numerics.parse().unwrap();
        if seen.contains(&numerics) {
            continue;
        }
        let sets = Isa::native().filter(|isa| missing_features(*isa).is_empty());
        let integer = (!format.is_plain()).then_some(Mode::I8 { group: format.block });
        for mode in integer.into_iter().chain([Mode::F32]) {
            let signature = Signature::new(numerics.clone(), mode).unwrap();
            let defaults = |isa| Space::new(&signature, isa, &Tiling::default()).default_tiles();
            // The tile for one row, and the one for the most.
            let ends = |tiles: Vec<Tile>| [tiles[0], tiles[tiles.len() - 1]];
            let mut tiles: Vec<Tile> = sets.clone().map(defaults).flat_map(ends).collect();
            tiles.dedup();
            check_tiles(&signature, &tiles, 0, &mut Rng::with_seed(seen.len() as u64));
        }
        seen.push(numerics);
    }
}

#[test]
fn a_table_for_each_row() {
    let signature = |bits| {
        let text = format!("block=32 bits={bits} map=rows scale=given/32 offset=given/32 repeats");
        Signature::new(text.parse().unwrap(), Mode::F32).unwrap()
    };
    check_all([1, 3, 4].map(signature).into());
}

#[test]
fn random_numerics() {
    for seed in seeds(0..16) {
        let rng = &mut Rng::with_seed(seed);
        check(&signatures::random(seed, rng), rng);
    }
}

#[test]
fn random_computed_codes_and_levels() {
    for seed in seeds(0..7) {
        let rng = &mut Rng::with_seed(seed);
        check(&signatures::random_computed(seed, rng), rng);
    }
}

#[test]
fn pairs_of_16_bits_at_the_edges_of_every_range() {
    check_all(signatures::edges_of_pairs());
}

fn check_all(signatures: Vec<Signature>) {
    for (seed, signature) in (0..).zip(signatures) {
        check(&signature, &mut Rng::with_seed(seed));
    }
}

fn check(signature: &Signature, rng: &mut Rng) {
    let tiles = some_tiles(signature, rng);
    check_tiles(signature, &tiles, 3, rng);
}

/// One direct and one expanded tile of every instruction set of this architecture.
fn some_tiles(signature: &Signature, rng: &mut Rng) -> Vec<Tile> {
    let mut tiles = Vec::new();
    for isa in Isa::native() {
        if !missing_features(isa).is_empty() {
            let emulated = missing_features(Isa::Avx2).is_empty();
            report_skip(isa, if emulated { "; its intrinsics are emulated instead" } else { "" });
            if !emulated {
                continue;
            }
        }
        let space = Space::new(signature, isa, &Tiling::default());
        for expanded in [false, true] {
            let kind: Vec<&Tile> =
                space.tiles().iter().filter(|tile| tile.expanded == expanded).collect();
            tiles.push(**rng.choice(&kind).unwrap());
        }
    }
    tiles
}

fn check_tiles(signature: &Signature, tiles: &[Tile], opt_level: u8, rng: &mut Rng) {
    let folder = tempfile::tempdir().unwrap();
    let library = compile(signature, tiles, opt_level, folder.path());
    let block = signature.numerics().block;
    let blocks = if signature.numerics().repeats { 7 } else { 3 };
    for (case, fill) in Fill::ALL.into_iter().enumerate() {
        let matrix = random_matrix(signature.numerics(), [rng.usize(1..90), blocks], rng);
        let inputs = Inputs::of(signature, rng.usize(1..15), matrix, fill, rng);
        let problem = guarded(case, || Problem::matmul(&inputs).unwrap());
        for &tile in tiles {
            // SAFETY: the library exports this type under the tile's name, generated for this
            // signature, with intrinsics that are either present or emulated.
            guarded(case, || unsafe {
                let routines = **library.get::<*const Routines>(tile.to_string().as_str()).unwrap();
                problem.assert(
                    Variant { tile, depth: rng.usize(1..=blocks) * block },
                    &routines,
                    rng.usize(1..4),
                );
            });
        }
    }
}

fn compile(
    signature: &Signature,
    tiles: &[Tile],
    opt_level: u8,
    folder: &Path,
) -> libloading::Library {
    load(
        &signature.to_string(),
        &nibblesmith_templates::library(signature, tiles),
        opt_level,
        folder,
    )
}

/// Compiles and loads a crate with a module for each of some sets. Errors call it `name`.
fn load(name: &str, original: &str, opt_level: u8, folder: &Path) -> libloading::Library {
    let mut source = original.to_owned();
    let lacking = Isa::native().filter(|isa| !missing_features(*isa).is_empty());
    let heads = |isa| [(isa, format!("mod {isa} {{")), (isa, format!("mod {isa}_0 {{"))];
    for (isa, head) in lacking.flat_map(heads) {
        let Some((before, module)) = source.split_once(&head) else { continue };
        let intrinsics = format!(
            "use emulated::*; #[allow(warnings)] mod emulated {{ {} }}",
            // Inlined, the emulated intrinsics would take most of the time that these tests need.
            include_str!("emulated.rs").replace("pub fn", "#[inline(never)] pub fn")
        );
        let features = |isa: Isa| format!("\"{}\"", isa.features().join(","));
        let module = module
            .replacen("use core::arch::x86_64::*;", &intrinsics, 1)
            .replace(&features(isa), &features(Isa::Avx2))
            .replace("inout(zmm_reg) v", "in(reg) &raw mut v");
        source = format!("{before}{head}{module}");
    }
    let output = folder.join(libloading::library_filename("kernels"));
    // Debug assertions check alignment and overflow; the optimizer is what users run.
    rustc(name, &source, &format!("-C opt-level={opt_level} -C debug-assertions"), &output);
    if source != original {
        // Emulation would hide a call that the real intrinsics do not accept.
        rustc(name, original, "--emit metadata", &folder.join("real.rmeta"));
    }
    // SAFETY: generated code runs nothing when it is loaded.
    unsafe { libloading::Library::new(&output) }.unwrap()
}

fn rustc(name: &str, source: &str, flags: &str, output: &Path) {
    let input = output.with_file_name("kernels.rs");
    std::fs::write(&input, source).unwrap();
    let result = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition", "2024", "--crate-type", "cdylib", "-D", "warnings"])
        .args(flags.split(' '))
        .arg(&input)
        .arg("-o")
        .arg(output)
        .output()
        .unwrap();
    assert!(result.status.success(), "{name}\n{}", String::from_utf8_lossy(&result.stderr));
}
