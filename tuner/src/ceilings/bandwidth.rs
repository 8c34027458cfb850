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

/// Touches every cache line, in `streams` places at once, prefetching `ahead` bytes. It is
/// assembly, so that a debug build finds the same bound.
#[cfg(target_arch = "x86_64")]
fn read(bytes: &[u8], streams: usize, ahead: usize) -> u8 {
    let (len, mut sum) = (bytes.len() / streams, 0);
    if len == 0 {
        return sum;
    }
    // SAFETY: it reads at `stream * len + at` for `stream < streams` and `at < len`, which is
    // within `bytes`. A prefetch never faults.
    unsafe {
        std::arch::asm!(
            "2:",
            "lea {byte}, [{start} + {at}]",
            "mov {left}, {streams}",
            "3:",
            "prefetcht0 [{byte} + {ahead}]",
            "xor {sum}, [{byte}]",
            "add {byte}, {len}",
            "dec {left}",
            "jnz 3b",
            "add {at}, 64",
            "cmp {at}, {len}",
            "jb 2b",
            start = in(reg) bytes.as_ptr(),
            len = in(reg) len,
            streams = in(reg) streams,
            ahead = in(reg) ahead,
            at = inout(reg) 0usize => _,
            byte = out(reg) _,
            left = out(reg) _,
            sum = inout(reg_byte) sum,
            options(readonly, nostack),
        );
    }
    sum
}

#[cfg(not(target_arch = "x86_64"))]
fn read(bytes: &[u8], streams: usize, _ahead: usize) -> u8 {
    let len = bytes.len() / streams;
    let lines =
        (0..len).step_by(64).flat_map(|at| (0..streams).map(move |stream| stream * len + at));
    lines.fold(0, |sum, at| sum ^ bytes[at])
}

#[cfg(test)]
#[test]
fn every_line_is_read_once() {
    for (streams, line) in
        [1, 2, 4].into_iter().flat_map(|streams| (0..8).map(move |line| (streams, line)))
    {
        let mut bytes = [0; 8 * 64];
        bytes[64 * line] = 7;
        assert_eq!(read(&bytes, streams, 1024), 7);
    }
}
