//! The CUDA emulator's model of Hopper: a right pipeline gives exact products, and each mistake in
//! it is caught.

#[path = "cuda/emulator/mod.rs"]
mod emulator;

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use libloading::Library;

/// The sizes in `hopper_test.cu`: both blocks' rows of A, the rows of B, and K.
const M: usize = 128;
const N: usize = 24;
const K: usize = 384;
const STAGE_BYTES: usize = N * 128;

#[repr(C)]
struct Arguments {
    a: *const u16,
    b: *const Piece,
    d: *mut f32,
    descriptor: u64,
    offsets: [u32; 4],
    mistake: *const c_char,
}

/// Eight values of K.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
struct Piece([u16; 8]);

#[test]
fn every_swizzle_gives_the_exact_product() {
    let Some(driver) = open() else { return };
    let (a, b) = (integers(M, 1), integers(N, 2));
    let dot = |at: usize| (0..K).map(|k| a[at / N * K + k] * b[at % N * K + k]).sum();
    let expected: Vec<f32> = (0..M * N).map(dot).collect();
    for width in [16, 32, 64, 128] {
        assert_eq!(run(&driver, width, "").as_ref(), Ok(&expected), "rows of {width} bytes");
    }
}

#[test]
fn every_mistake_is_caught_and_named() {
    let Some(driver) = open() else { return };
    for (mistake, message) in [
        ("A written in flight", "registers of A were written while"),
        ("D scaled in flight", "registers of D were written while"),
        ("no fence", "no fence follows the last write"),
        ("fence before the writes", "no fence follows the last write to the registers of A"),
        ("stage released in flight", "a bulk copy overwrites what a wgmma in flight reads"),
        ("store under a wgmma", "a store changed what this wgmma in flight reads"),
        ("no wait for a full stage", "a wgmma reads what a bulk copy in flight writes"),
        ("two copies to one place", "a bulk copy overwrites what a copy in flight writes"),
        ("store under a copy", "a store changed what this bulk copy in flight writes"),
        ("too many bytes expected", "the wait for an mbarrier never ends"),
        ("wrong parity", "the wait for an mbarrier never ends"),
        ("named barrier for too many", "the wait for a named barrier never ends"),
        ("a warp skips the cluster barrier", "the wait for the cluster's barrier never ends"),
        ("too many arrivals", "more arrivals than"),
        ("no fence after initializing", "no fence follows the initialization"),
        ("no cluster barrier at the start", "the mbarrier is not initialized"),
        ("no cluster barrier at the end", "of the cluster has already ended"),
        ("stages not aligned", "not aligned to the 1024 bytes"),
        ("descriptor past the end", "B is outside dynamic shared memory"),
        ("misaligned copy", "a bulk copy of 1536 bytes from"),
        ("a warp skips a wgmma", "did not issue the same wgmmas"),
        ("no last wait", "ends while this wgmma is in flight"),
        ("no wait for a copy", "ends while this bulk copy is in flight"),
    ] {
        // Each launch has another order, and a race need not show in all of them.
        let failure = (0..8).find_map(|_| run(&driver, 128, mistake).err());
        assert!(failure.as_ref().is_some_and(|it| it.contains(message)), "{mistake}: {failure:?}");
    }
}

fn open() -> Option<Library> {
    let folder = emulator::folder().map_err(nibblesmith_check::skip).ok()?;
    // SAFETY: the emulator's initializers need nothing.
    Some(unsafe { Library::new(folder.join("libcuda.so")) }.unwrap())
}

/// Rows of K values that `bf16` holds, and whose sums `f32` does.
fn integers(rows: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..rows * K).map(|_| rng.i8(-99..99).into()).collect()
}

/// The product, with B in rows of `width` bytes, or why the launch failed. A width of 16 has no
/// swizzle.
fn run(driver: &Library, width: usize, mistake: &str) -> Result<Vec<f32>, String> {
    let narrow = |value: &f32| (value.to_bits() >> 16) as u16;
    let a = Vec::from_iter(integers(M, 1).iter().map(narrow));
    // A stage is slabs of `width` bytes of K. Within one, a row's pieces are permuted by its number.
    let slab = |byte: usize| byte / width * N * width;
    let mut b = vec![Piece::default(); N * K / 8];
    for (at, value) in integers(N, 2).iter().enumerate() {
        let (row, stage, byte) = (at / K, at % K / 64, at % 64 * 2);
        let piece = (byte % width / 16) ^ (row % 8 / (128 / width));
        b[(stage * STAGE_BYTES + slab(byte) + row * width) / 16 + piece].0[at % 8] = narrow(value);
    }
    let swizzle = [16, 128, 64, 32].iter().position(|known| *known == width).unwrap();
    let (leading, stride) = (if width == 16 { N * 16 } else { 16 }, 8 * width);
    let (mut d, mistake) = (vec![f32::NAN; M * N], CString::new(mistake).unwrap());
    let mut arguments = Arguments {
        a: a.as_ptr(),
        b: b.as_ptr(),
        d: d.as_mut_ptr(),
        descriptor: (swizzle << 62 | (stride / 16) << 32 | (leading / 16) << 16) as u64,
        offsets: [0, 32, 64, 96].map(|byte| (slab(byte) + byte % width) as u32),
        mistake: mistake.as_ptr(),
    };
    launch(driver, &mut arguments).map(|()| d)
}

fn launch(driver: &Library, arguments: &mut Arguments) -> Result<(), String> {
    type Handle = *mut c_void;
    macro_rules! call {
        ($name:ident($($value:expr => $type:ty),*) -> $result:ty) => {
            driver.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name)).unwrap()($($value),*)
        };
    }
    #[repr(C)]
    struct Config([u32; 3], [u32; 3], u32, Handle);

    // The emulator keeps one failure.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let source = CString::new(include_str!("cuda/emulator/hopper_test.cu")).unwrap();
    let config = Config([2, 1, 1], [160, 1, 1], 2 * STAGE_BYTES as u32 + 1056, null_mut());
    let [mut context, mut module, mut kernel]: [Handle; 3] = [null_mut(); 3];
    let mut pointers = [std::ptr::from_mut(arguments).cast()];
    // SAFETY: each function has its type in driver.cpp. An emulated kernel can use the host's
    // memory, and the buffers have the sizes that this one expects.
    unsafe {
        call!(cuDevicePrimaryCtxRetain(&mut context => *mut Handle, 0 => i32) -> i32);
        call!(cuCtxSetCurrent(context => Handle) -> i32);
        let loaded = call!(cuModuleLoadData(&mut module => *mut Handle, source.as_ptr() => *const c_char) -> i32);
        assert_eq!(loaded, 0);
        let found = call!(cuModuleGetFunction(&mut kernel => *mut Handle, module => Handle, c"pipeline".as_ptr() => *const c_char) -> i32);
        assert_eq!(found, 0);
        match call!(cuLaunchKernelEx(&config => *const Config, kernel => Handle, pointers.as_mut_ptr() => *mut Handle, null_mut() => *mut Handle) -> i32)
        {
            0 => Ok(()),
            _ => Err(CStr::from_ptr(call!(emulator_failure() -> *const c_char))
                .to_string_lossy()
                .into()),
        }
    }
}
