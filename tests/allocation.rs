//! A call allocates only when a shape grows. Alone in its file, since it replaces the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nibblesmith::{Context, Kernel, f16, formats::Q4_0};

thread_local!(static ALLOCATIONS: AtomicUsize = const { AtomicUsize::new(0) });

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.with(|count| count.fetch_add(1, Relaxed));
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = i8)]
struct Linear;

fn allocations(call: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.with(|count| count.load(Relaxed));
    call();
    ALLOCATIONS.with(|count| count.load(Relaxed)) - before
}

/// M blocks, K blocks and passes are cut evenly, so each is longest just before one more is needed.
#[test]
fn a_smaller_shape_with_longer_parts_allocates_nothing() {
    for (larger, smaller) in [([260, 16, 32], [250, 16, 32]), ([30, 16, 544], [30, 16, 512])] {
        let mut context = Context::with_threads(1).unwrap();
        let mut call = |[m, n, k]: [usize; 3]| {
            let w = Linear::pack(&vec![0; n * k / 32 * 18], [n, k]).unwrap();
            let (x, mut y) = (vec![1.0; m * k], vec![0.0; m * n]);
            allocations(|| context.matmul(&w, &x, &mut y).unwrap())
        };
        assert!(call(larger) > 0);
        assert_eq!(call(smaller), 0, "{smaller:?} after {larger:?}");
    }
}

#[test]
fn shapes_seen_before_allocate_nothing() {
    let w = Linear::pack(&[0; 96 * 8 * 18], [96, 256]).unwrap();
    let (x, mut y) = (vec![1.0; 40 * 256], vec![0.0; 40 * 96]);
    let (narrow_x, mut narrow_y) = (vec![f16::ONE; 40 * 256], vec![f16::ZERO; 40 * 96]);
    // On one thread every task runs where it is counted.
    let mut single = Context::with_threads(1).unwrap();
    let mut call = |m: usize| {
        w.matmul(&x[..m * 256], &mut y[..m * 96]).unwrap();
        single.matmul(&w, &x[..m * 256], &mut y[..m * 96]).unwrap();
        single.matmul(&w, &narrow_x[..m * 256], &mut narrow_y[..m * 96]).unwrap();
    };
    assert!(allocations(|| call(40)) > 0);
    assert_eq!(allocations(|| [40, 1, 2, 5, 16, 17, 39].into_iter().for_each(call)), 0);
}

#[test]
fn only_the_first_row_that_is_read_back_allocates() {
    let (w, mut out) = (Linear::pack(&[0; 96 * 8 * 18], [96, 256]).unwrap(), [0.0; 256]);
    let mut read = |row| w.dequantize_row(row, &mut out).unwrap();
    read(0);
    assert_eq!(allocations(|| (0..96).for_each(read)), 0);
}

#[test]
fn several_matrices_and_any_routing_to_experts_allocate_once() {
    let experts = Linear::pack_experts("q4_0", &[0; 40 * 16 * 2 * 18], [40, 16, 64]).unwrap();
    let (x, mut y, mut z) = (vec![1.0; 40 * 64], vec![0.0; 80 * 16], vec![0.0; 40 * 16]);
    let mut context = Context::with_threads(1).unwrap();
    let mut each = |m: usize| {
        let products = [(&experts[0], &mut y[..m * 16]), (&experts[1], &mut z[..m * 16])];
        allocations(|| context.matmul_each(&x[..m * 64], products).unwrap())
    };
    assert!(each(40) > 0);
    assert_eq!([40, 1, 7, 39].map(each), [0; 4]);

    let mut context = Context::with_threads(1).unwrap();
    let mut route = |(m, chosen): (usize, u32)| {
        let choices = Vec::from_iter((0..2 * m as u32).map(|row| row % chosen));
        let (x, y) = (&x[..m * 64], &mut y[..2 * m * 16]);
        allocations(|| context.matmul_experts(&experts, &choices, x, y).unwrap())
    };
    assert!(route((40, 40)) > 0);
    assert_eq!([(40, 1), (40, 3), (40, 13), (1, 2), (9, 40)].map(route), [0; 5]);
}
