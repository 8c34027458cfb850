//! The templates across the whole space of numerics: each case is rendered, compiled with
//! `rustc`, loaded, and compared with the reference bit for bit.
//!
//! Instruction sets that this processor lacks run with emulated intrinsics where it has AVX2.
//! `NIBBLESMITH_TEST_SEEDS=100..400` tries other random numerics.

#[path = "../common/mod.rs"]
mod common;
mod conv;
#[path = "../common/formats.rs"]
mod formats;

use std::path::Path;
use std::process::Command;

use common::inputs::{Inputs, random_matrix, random_rich_signature, random_signature};
use common::{Fill, Problem, report_skip};
use fastrand::Rng;
use nibblesmith::internal::{Routines, missing_features};
use nibblesmith_dsl::numerics::{FloatFormat, Map, Numerics};
use nibblesmith_dsl::signature::{Mode, Signature};
use nibblesmith_dsl::space::{Space, Tiling};
use nibblesmith_dsl::variant::{Isa, Tile, Variant};

#[test]
fn the_built_in_numerics_and_the_edges_of_every_range() {
    let q4_k = "block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32";
    let iq4_nl = "block=32 bits=4 map=integers:-127,-104,-83,-65,-49,-35,-22,-10,1,13,25,38,53,69,89,113 scale=f16/32";
    let cases = [
        ("block=32 bits=4 map=linear:-8 scale=f16/32", "i8/32"),
        ("block=32 bits=8 map=linear:-128 scale=f16/32", "i8/96"),
        ("block=256 bits=6 map=linear:-32 scale=f16/256*-128..127/16", "i8/256"),
        (q4_k, "i8/256"),
        (q4_k, "f32"),
        ("block=256 bits=2 map=linear:0 scale=f16/256*0..15/16 offset=f16/256*0..15/16", "i8/256"),
        ("block=64 bits=4 map=linear:0 zero=0..15/32 scale=f16/64 offset=f16/32*0..15/32", "i8/64"),
        (iq4_nl, "i8/32"),
        (iq4_nl, "f32"),
        ("block=32 bits=5 map=linear:-16 scale=f16/32 offset=f16/32", "i8/32"),
        ("block=64 bits=7 map=linear:0 scale=f32/64*0..255/16", "i8/64"),
        (
            "block=512 bits=8 map=linear:0 zero=-128..127/64 scale=f32/512*0..255/256 offset=bf16/512*-128..127/256",
            "i8/512",
        ),
        ("block=8 bits=2 map=floats:-1,-0,0.3,1 zero=0..3/4 scale=bf16/8 offset=f32/4", "f32"),
        ("block=32 bits=4 map=linear:0 zero=0..16/32 scale=given/32 repeats", "i8/32"),
        ("block=32 bits=4 map=linear:-8 float_zero=given/32 scale=given/32 repeats", "i8/64"),
        ("block=32 bits=4 map=given scale=e4m3/16 gain=given", "f32"),
        ("block=32 bits=16 map=plain:f16 scale=f32/32", "f32"),
    ];
    for (seed, (numerics, mode)) in (0..).zip(cases) {
        check(
            &format!("{numerics} activations={mode}").parse().unwrap(),
            &mut Rng::with_seed(seed),
        );
    }
}

#[test]
fn small_floats_of_every_kind_are_converted_rather_than_looked_up() {
    let (e4m3, e5m2) = (FloatFormat::E4m3, FloatFormat::F16);
    let finite = |code| if code & 0x7f == 0x7f { f32::NAN } else { e4m3.value(code) };
    let six_bits = |code: u32| 4096.0 * e5m2.value((code & 0x20) << 10 | (code & 0x1f) << 8);
    let kinds: [(u32, &dyn Fn(u32) -> f32); 3] =
        [(8, &finite), (8, &|code| e5m2.value(code << 8)), (6, &six_bits)];
    for (bits, level) in kinds {
        // Short rows, so that most have no NaN.
        let mut numerics: Numerics = "block=8 bits=1 map=given scale=f16/8".parse().unwrap();
        (numerics.code_bits, numerics.map) =
            (bits, Map::Floats((0..1 << bits).map(level).collect()));
        let signature = Signature::new(numerics, Mode::F32).unwrap();
        let rng = &mut Rng::with_seed(bits.into());
        let tiles = some_tiles(&signature, rng);
        assert!(!nibblesmith_templates::library(&signature, &tiles).contains("LEVELS"));
        check_tiles(&signature, &tiles, 0, rng);
    }
}

/// Unoptimized and on this processor's sets only, since there are many. The tests around this one
/// cover the optimizer and the other sets.
#[test]
fn every_built_in_format_in_every_mode() {
    let mut seen = Vec::new();
    for format in formats::FORMATS {
        let numerics: Numerics = format.numerics.parse().unwrap();
        if seen.contains(&numerics) {
            continue;
        }
        let sets = Isa::ALL.into_iter().filter(|isa| missing_features(*isa).is_empty());
        let integer = (!format.is_plain()).then_some(Mode::I8 { group: format.block });
        for mode in integer.into_iter().chain([Mode::F32]) {
            let signature = Signature::new(numerics.clone(), mode).unwrap();
            let menu = |isa| Space::new(&signature, isa, &Tiling::default()).menu();
            // The tile for one row, and the one for the most.
            let ends = |menu: Vec<Tile>| [menu[0], menu[menu.len() - 1]];
            let mut tiles: Vec<Tile> = sets.clone().map(menu).flat_map(ends).collect();
            tiles.dedup();
            check_tiles(&signature, &tiles, 0, &mut Rng::with_seed(seen.len() as u64));
        }
        seen.push(numerics);
    }
}

#[test]
fn random_numerics() {
    let seeds = std::env::var("NIBBLESMITH_TEST_SEEDS").unwrap_or("0..16".into());
    let (first, end) = seeds.split_once("..").expect("a range of seeds");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let mut rng = Rng::with_seed(seed);
        let random = if seed % 16 < 6 { random_signature } else { random_rich_signature };
        let mut signature = random(seed as u32 % 8 + 1, &mut rng);
        if let (Mode::I8 { group }, 0) = (signature.mode(), seed % 3) {
            signature = Signature::new(signature.numerics().clone(), Mode::I16 { group }).unwrap();
        }
        check(&signature, &mut rng);
    }
}

#[test]
fn pairs_of_16_bits_at_the_edges_of_every_range() {
    let cases = [
        ("block=32 bits=8 map=linear:-128 scale=given/32 repeats", "quantized"),
        ("block=64 bits=2 map=integers:-128,127,3,-1 scale=f16/16 gain=0.3", "quantized"),
        ("block=32 bits=4 map=linear:0 float_zero=given/32 scale=given/32 repeats", "i16/32"),
        ("block=256 bits=8 map=linear:-255 scale=f32/256", "i16/256"),
        ("block=256 bits=8 map=linear:0 zero=-128..127/256 scale=f32/256", "i16/512"),
        (
            "block=64 bits=6 map=linear:-32 scale=f16/64*-128..127/16 offset=f16/64*0..63/32",
            "i16/64",
        ),
    ];
    for (seed, (numerics, mode)) in (0..).zip(cases) {
        let signature = format!("{numerics} activations={mode}").parse().unwrap();
        check(&signature, &mut Rng::with_seed(seed));
    }
}

fn check(signature: &Signature, rng: &mut Rng) {
    let tiles = some_tiles(signature, rng);
    check_tiles(signature, &tiles, 3, rng);
}

/// One direct and one expanded tile of every instruction set.
fn some_tiles(signature: &Signature, rng: &mut Rng) -> Vec<Tile> {
    let mut tiles = Vec::new();
    for isa in Isa::ALL {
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
    for fill in Fill::ALL {
        let matrix = random_matrix(signature.numerics(), [rng.usize(1..90), blocks], rng);
        let problem = Problem::of(Inputs::of(signature, rng.usize(1..15), matrix, fill, rng));
        for &tile in tiles {
            // SAFETY: the library exports this type under the tile's name, generated for this
            // signature, with intrinsics that are either present or emulated.
            unsafe {
                let routines = **library.get::<*const Routines>(tile.to_string().as_str()).unwrap();
                problem.check(
                    Variant { tile, depth: rng.usize(1..=blocks) * block },
                    &routines,
                    rng.usize(1..4),
                );
            }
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
    let lacking = Isa::ALL.into_iter().filter(|isa| !missing_features(*isa).is_empty());
    for isa in lacking.filter(|isa| original.contains(&format!("mod {isa} {{"))) {
        let (before, module) = source.split_once(&format!("mod {isa} {{")).unwrap();
        let intrinsics = format!(
            "use emulated::*; #[allow(warnings)] mod emulated {{ {} }}",
            // Inlined, they would take most of the time that these tests need.
            include_str!("emulated.rs").replace("pub fn", "#[inline(never)] pub fn")
        );
        let features = |isa: Isa| format!("\"{}\"", isa.features().join(","));
        let module = module
            .replacen("use core::arch::x86_64::*;", &intrinsics, 1)
            .replace(&features(isa), &features(Isa::Avx2));
        source = format!("{before}mod {isa} {{{module}");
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
