//! Other machines: AArch64 and old x86-64 under QEMU, and WebAssembly under Node.js. On each, kernels
//! equal the reference, the right set is chosen, and a user's calls give the bits that they give on
//! every other machine that rounds alike.

mod build;
mod checks;
#[path = "../common/formats.rs"]
mod formats;
mod sample;

use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use build::{Target, output};
use nibblesmith_dsl::cpu::variant::Isa;
use sample::Sample;

const WASM: &str = "wasm32-unknown-unknown";

#[test]
fn aarch64() {
    let flags = "-C linker=aarch64-linux-gnu-gcc -C target-feature=+crt-static";
    let target = Target { name: "arm", triple: "aarch64-unknown-linux-gnu", flags };
    if !has(&["qemu-aarch64", "aarch64-linux-gnu-gcc"], Some(&target)) {
        return;
    }
    let sample = Sample::of(&[Isa::Neon, Isa::DotProd, Isa::I8mm]);
    let program = target.build(&sample.source());
    for (cpu, isa) in [("cortex-a72", Isa::Neon), ("neoverse-n1", Isa::DotProd), ("max", Isa::I8mm)]
    {
        let report = run(Command::new("qemu-aarch64").args(["-cpu", cpu]).arg(&program));
        check(&report, isa, true, sample.tiles_up_to(isa));
    }
}

#[test]
fn webassembly_with_simd128() {
    let target = Target { name: "simd128", triple: WASM, flags: "-C target-feature=+simd128" };
    if has(&["node"], Some(&target)) {
        let program = target.build(&Sample::EMPTY.source());
        check(&run(node(&[]).arg(program)), Isa::Simd128, false, 0);
    }
}

#[test]
fn webassembly_with_relaxed_simd() {
    let flags = "-C target-feature=+simd128,+relaxed-simd";
    let target = Target { name: "relaxed", triple: WASM, flags };
    if !has(&["node"], Some(&target)) {
        return;
    }
    let (isa, sample) = (Isa::RelaxedSimd, Sample::of(&[Isa::Simd128, Isa::RelaxedSimd]));
    let program = target.build(&sample.source());
    // V8 fuses on any processor that has AVX2 or NEON, unless it is told not to.
    check(&run(node(&[]).arg(&program)), isa, true, sample.tiles_up_to(isa));
    if cfg!(target_arch = "x86_64") {
        check(&run(node(&["--no-enable-fma3"]).arg(&program)), isa, false, sample.tiles_up_to(isa));
    }
}

#[test]
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
fn older_x86_64() {
    if !has(&["qemu-x86_64"], None) {
        return;
    }
    for (cpu, isa) in [("Nehalem", Isa::Portable), ("Haswell", Isa::Avx2)] {
        let mut qemu = Command::new("qemu-x86_64");
        qemu.args(["-cpu", cpu]).arg(std::env::current_exe().unwrap());
        let printed = run(qemu.args(["--exact", "this_machine", "--nocapture"]));
        check(printed.split('|').nth(1).unwrap(), isa, true, 0);
    }
}

static HERE: LazyLock<String> = LazyLock::new(checks::derived);

/// Prints what `older_x86_64` looks for.
#[test]
fn this_machine() {
    assert_eq!(HERE.split(' ').nth(1), Some("fused"));
    println!("|{} 0|", *HERE);
}

fn has(programs: &[&str], target: Option<&Target>) -> bool {
    let program =
        programs.iter().find(|name| Command::new(name).arg("--version").output().is_err());
    let missing = program.copied().or(target.filter(|it| !it.is_installed()).map(|it| it.triple));
    missing
        .inspect(|name| nibblesmith_check::skip(format_args!("{name} is not installed")))
        .is_none()
}

fn node(flags: &[&str]) -> Command {
    let mut node = Command::new("node");
    node.args(flags).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cross/run.mjs"));
    node
}

fn run(command: &mut Command) -> String {
    output(command.env_remove("NIBBLESMITH_ISA"))
}

/// `report` has the active set, its rounding, the hash of its results and the tiles that it compared.
fn check(report: &str, isa: Isa, fused: bool, tiles: usize) {
    static UNFUSED: OnceLock<String> = OnceLock::new();
    let hash_of = |report: &str| report.split_whitespace().nth(2).unwrap().to_owned();
    let (here, rounding) = (hash_of(&HERE), if fused { "fused" } else { "unfused" });
    let hash = if fused { &here } else { UNFUSED.get_or_init(|| hash_of(report)) };
    assert_eq!(report.trim(), format!("{isa} {rounding} {hash} {tiles}"));
    assert_eq!(*hash == here, fused, "the results must show the rounding");
}
