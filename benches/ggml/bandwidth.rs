//! How fast this machine reads memory, which bounds a product with one row.

use std::hint::black_box;
use std::time::Instant;

/// GB/s with the best of several ways to read, so that the bound is not an easy one.
pub fn measure(bytes: usize, threads: usize) -> f64 {
    let mut memory = memmap2::MmapMut::map_anon(bytes).expect("memory to read");
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage).ok();
    memory.fill(1);
    let pass = |(streams, ahead)| {
        let start = Instant::now();
        std::thread::scope(|scope| {
            for share in memory.chunks(bytes.div_ceil(threads)) {
                scope.spawn(move || black_box(read(share, streams, ahead)));
            }
        });
        bytes as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    let ways = [1, 2, 4]
        .into_iter()
        .flat_map(|streams| [0, 1024, 2048, 8192].map(|ahead| (streams, ahead)));
    ways.map(|way| super::median(&[way; 3].map(pass))).fold(0.0, f64::max)
}

/// Touches every cache line, in `streams` places at once, prefetching `ahead` bytes.
fn read(bytes: &[u8], streams: usize, ahead: usize) -> u8 {
    let (len, mut sum) = (bytes.len() / streams, 0);
    for at in (0..len).step_by(64) {
        for stream in 0..streams {
            let byte = &bytes[stream * len + at];
            if ahead > 0 {
                prefetch(std::ptr::from_ref(byte).wrapping_add(ahead));
            }
            sum ^= byte;
        }
    }
    sum
}

#[cfg(target_arch = "x86_64")]
fn prefetch(at: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: *const u8) {}
