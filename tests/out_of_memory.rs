//! Memory that is refused is an error, and never aborts. Alone in its file, since it replaces the
//! allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::Cursor;
use std::sync::Once;

use nibblesmith::affine::{Affine, Granularity, Method};
use nibblesmith::conv::{Conv, ConvKernel};
use nibblesmith::formats::{F32, Grouped, Int8, Q4_0};
use nibblesmith::gguf::Gguf;
use nibblesmith::{Context, Kernel, Result, Scheme, TensorScheme};

/// A smaller allocation is bookkeeping, and is neither counted nor refused.
const LARGE: usize = 16 << 10;

thread_local! {
    /// The bytes that this thread may still take, if it has a limit.
    static LEFT: Cell<Option<usize>> = const { Cell::new(None) };
    /// How many more bytes the first request that was refused would have needed.
    static LACKING: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Limited;

// SAFETY: it refuses a request, or passes it on to the system's allocator.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let (Some(left), size @ LARGE..) = (LEFT.get(), layout.size()) {
            if size > left {
                LACKING.set(LACKING.get().or(Some(size - left)));
                return std::ptr::null_mut();
            }
            LEFT.set(Some(left - size));
        }
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if layout.size() >= LARGE {
            LEFT.set(LEFT.get().map(|left| left + layout.size()));
        }
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Limited = Limited;

/// Raises the limit from nothing until `call` succeeds, so that each allocation that sets a new
/// peak is refused once. One that cannot be refused aborts the test.
#[track_caller]
fn survives<T>(mut call: impl FnMut() -> Result<T>) -> T {
    // Every task then runs on the thread that has the limit.
    static POOL: Once = Once::new();
    POOL.call_once(|| nibblesmith::use_pool(1, |_, job| job()).unwrap());
    let mut limit = 0;
    loop {
        LEFT.set(Some(limit));
        let result = call();
        LEFT.set(None);
        match (result, LACKING.take()) {
            (Ok(value), None) if limit > 0 => return value,
            (Ok(_), _) => panic!("it succeeded with {limit} bytes, which tests nothing"),
            (Err(error), Some(lacking)) if error.kind() == nibblesmith::ErrorKind::OutOfMemory => {
                limit += lacking
            }
            (Err(error), _) => panic!("{error}"),
        }
    }
}

fn weights(count: usize) -> Vec<f32> {
    (0..count).map(|at| (at % 13) as f32 - 6.0).collect()
}

#[derive(Kernel)]
#[kernel(weights = Q4_0)]
#[tiling(m = 1, n = 16)]
struct Linear;

#[derive(Kernel)]
#[kernel(weights = Q4_0, op = conv)]
#[tiling(m = 1, n = 16)]
struct Convolution;

#[test]
fn block_schemes() {
    #[derive(Scheme, Clone, Copy)]
    #[scheme(block = 4, value = d * qs[i])]
    #[row(d: f16)]
    #[repr(C)]
    struct RowScale {
        qs: [i8; 4],
    }

    let (values, shape) = (weights(1 << 15), [4, 1 << 13]);
    let bytes = survives(|| Q4_0::quantize(&values, shape));
    survives(|| Q4_0::dequantize(&bytes, shape));
    survives(|| F32::quantize(&values, shape));
    survives(|| Q4_0::quantize_weighted(&values[..4096], [1, 4096], &[1.0; 4096]));
    survives(|| RowScale::quantize(&values[..1024], [1, 1024]));
}

#[test]
fn tensor_schemes() {
    let (values, shape) = (weights(1 << 14), [32, 1 << 9]);
    let tensors = survives(|| Int8::default().quantize(&values, shape));
    survives(|| tensors.lend().dequantize(shape));
    // Many rows, many columns, and many groups with much padding.
    for (shape @ [n, k], group) in [([4096, 4], 4), ([1, 4096], 32), ([16, 1024], 2)] {
        let settings = Grouped { width: 4, group, ..Default::default() };
        let tensors = survives(|| settings.quantize(&values[..n * k], shape));
        survives(|| tensors.lend().dequantize(shape));
    }

    let bytes = vec![0; LARGE + 4];
    let misaligned = &bytes[1 - bytes.as_ptr().addr() % 2..][..LARGE];
    let codes = Int8 { scales: &[], ..tensors.lend() };
    survives(|| codes.load(|_| Some(("F32", misaligned))));
}

#[test]
fn packing_and_multiplying() {
    const K: usize = 4096;
    let (bytes, x) = (vec![0; K / 32 * 18], weights(2 * K));
    let (w, mut y) = (survives(|| Linear::pack(&bytes, [1, K])), vec![0.0; K]);
    survives(|| Context::new().matmul(&w, &x, &mut y[..2]));
    survives(|| Context::new().matmul_each(&x, [(&w, &mut y[..2])]));
    survives(|| w.dequantize_row(0, &mut y));

    let (experts, choices) =
        (Linear::pack_experts(2, &bytes[..18], [1, 1, 32]).unwrap(), [0; 1024]);
    survives(|| Context::new().matmul_experts(&experts, &choices, &x[..32], &mut y[..1024]));
}

#[test]
fn convolutions() {
    let (conv, values) = (Conv::new([2, 512, 4, 2]).transposed(), weights(1 << 13));
    survives(|| conv.outputs_first(&values));
    survives(|| Convolution::pack(&[0; 256 * 18], conv.clone()));
}

#[test]
fn affine_quantization() {
    let (values, mut codes) = (weights(1 << 13), vec![0; 1 << 13]);
    let (blank, shape) = (|| Affine::<i8>::new(Granularity::Channel { axis: 0 }), [1 << 13]);
    let affine = survives(|| blank().choose(Method::MinMax, &values, &shape));
    survives(|| affine.quantize(&values, &shape, &mut codes));
    survives(|| blank().with_scales(affine.scales()).quantize(&values, &shape, &mut codes));
}

#[test]
fn gguf_files() {
    let [none, one, many] = [0, 1, LARGE as u64].map(u64::to_le_bytes);
    let file = |value: &[&[u8]]| {
        let start: [&[u8]; 5] = [b"GGUF\x03\0\0\0", &none, &one, &one, b"k"];
        [&start.concat()[..], &value.concat()].concat()
    };
    let wrong_text = file(&[b"\x08\0\0\0", &many, &[0xff; LARGE]]);
    let list_of_texts = file(&[b"\x09\0\0\0\x08\0\0\0", &many, &vec![0; 8 * LARGE]]);
    // One byte of data each, under names of two letters.
    let mut tensors = [&b"GGUF\x03\0\0\0"[..], &676_u64.to_le_bytes(), &none].concat();
    for index in 0..676_u64 {
        let name = [index / 26, index % 26].map(|letter| b'a' + letter as u8);
        let scalar_i8 = b"\0\0\0\0\x18\0\0\0";
        tensors.extend(
            [&2_u64.to_le_bytes()[..], &name, scalar_i8, &(32 * index).to_le_bytes()].concat(),
        );
    }
    tensors.resize(tensors.len() + 677 * 32, 0);
    for bytes in [wrong_text, list_of_texts, tensors] {
        survives(|| Gguf::read(Cursor::new(&bytes)));
    }
}
