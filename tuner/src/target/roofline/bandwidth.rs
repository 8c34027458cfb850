//! How fast this machine reads memory, which bounds a product with one row.

use std::hint::black_box;
use std::io;

use super::together;

pub struct Memory(memmap2::MmapMut);

/// The places that a loop reads at once, and the bytes that it prefetches ahead.
pub type Way = (usize, usize);

impl Memory {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let mut memory = memmap2::MmapMut::map_anon(bytes)?;
        #[cfg(target_os = "linux")]
        memory.advise(memmap2::Advice::HugePage).ok();
        memory.fill(1);
        Ok(Self(memory))
    }

    /// The best of several ways to read, so that the bound is not an easy one, and its GB/s. Each
    /// way counts with the median of `passes`, which is odd.
    pub fn fastest(&self, threads: usize, passes: usize) -> (Way, f64) {
        let median = |way| {
            let mut speeds = Vec::from_iter((0..passes).map(|_| self.gb_per_s(way, threads)));
            speeds.sort_by(f64::total_cmp);
            (way, speeds[passes / 2])
        };
        let ways = [1, 2, 4]
            .into_iter()
            .flat_map(|streams| [0, 1024, 2048, 8192].map(|ahead| (streams, ahead)));
        ways.map(median).max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are ways")
    }

    pub fn gb_per_s(&self, (streams, ahead): Way, threads: usize) -> f64 {
        let share = self.0.len() / threads;
        let read_share = |thread: usize| {
            black_box(read(&self.0[thread * share..][..share], streams, ahead));
        };
        self.0.len() as f64 / together::seconds(threads, read_share) / 1e9
    }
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
