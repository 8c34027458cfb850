//! The program that is built for other machines. The crate `sample` is generated.

mod checks;

fn main() {
    #[cfg(target_family = "wasm")]
    std::panic::set_hook(Box::new(|panic| print(&panic.to_string())));
    let mut compared = 0;
    for (seed, (signature, tiles)) in (0..).zip(sample::KERNELS) {
        let tiles: Vec<_> = tiles.iter().map(|(name, code)| (name.parse().unwrap(), *code)).collect();
        // SAFETY: the sample lists each signature with its own routines.
        compared += unsafe { checks::compare(signature, &tiles, &mut fastrand::Rng::with_seed(seed)) };
    }
    print(&format!("{} {compared}", checks::derived()));
}

#[cfg(not(target_family = "wasm"))]
fn print(line: &str) {
    println!("{line}");
}

#[cfg(target_family = "wasm")]
fn print(line: &str) {
    #[link(wasm_import_module = "host")]
    unsafe extern "C" {
        fn print(text: *const u8, len: usize);
    }
    // SAFETY: `run.mjs` only reads these bytes.
    unsafe { print(line.as_ptr(), line.len()) };
}
