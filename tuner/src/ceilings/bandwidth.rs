//! How fast this machine reads memory, which bounds a product with one row.

use std::hint::black_box;
use std::io;

use super::together;

/// GB/s with the best of several ways to read, so that the bound is not an easy one. Each way
/// counts with the median of `passes`, which is odd.
pub fn measure(bytes: usize, threads: usize, passes: usize) -> io::Result<f64> {
    let mut memory = memmap2::MmapMut::map_anon(bytes)?;
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage).ok();
    memory.fill(1);
    let share = bytes / threads;
    let median_seconds = |(streams, ahead)| {
        let read_share = |thread: usize| {
            black_box(read(&memory[thread * share..][..share], streams, ahead));
        };
        let mut seconds =
            Vec::from_iter((0..passes).map(|_| together::seconds(threads, read_share)));
        seconds.sort_by(f64::total_cmp);
        seconds[passes / 2]
    };
    let ways = [1, 2, 4]
        .into_iter()
        .flat_map(|streams| [0, 1024, 2048, 8192].map(|ahead| (streams, ahead)));
    Ok(bytes as f64 / ways.map(median_seconds).fold(f64::INFINITY, f64::min) / 1e9)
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
