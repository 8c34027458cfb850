//! Packing takes a mapped file out of the resident set, and changes no byte of any memory.
#![cfg(target_os = "linux")]

use std::fs::File;
use std::io::Write;

use memmap2::{Mmap, MmapMut, MmapOptions};
use nibblesmith::Kernel;
use nibblesmith::formats::{Int8, Q8_0};

#[derive(Kernel)]
#[kernel(weights = Q8_0)]
struct Blocks;

#[derive(Kernel)]
#[kernel(weights = Int8)]
struct Tensors;

/// A tensor, which is no whole number of pages.
const SHAPE: [usize; 2] = [100, 1024];
const BYTES: usize = SHAPE[0] * SHAPE[1] / 32 * 34;
const TENSORS: usize = 8;

fn page() -> usize {
    // SAFETY: it has no conditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Each tensor shares a page with the next.
fn edges() -> usize {
    (TENSORS + 1) * page()
}

fn contents() -> Vec<u8> {
    (0..TENSORS * BYTES).map(|at| (at % 59) as u8 + 1).collect()
}

fn file() -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&contents()).unwrap();
    file
}

fn pack_all(bytes: &[u8]) {
    bytes.chunks(BYTES).for_each(|tensor| drop(Blocks::pack(tensor, SHAPE).unwrap()));
}

/// The bytes of a whole mapping that are in the resident set.
fn resident(map: &[u8]) -> usize {
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = smaps
        .lines()
        .skip_while(|line| !line.starts_with(&format!("{:08x}-", map.as_ptr().addr())));
    let mut field = |name| {
        let kib = lines.find_map(|line| line.strip_prefix(name)).unwrap();
        kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    };
    assert!(field("Size:") >= map.len(), "the mapping was left in pieces");
    field("Rss:")
}

#[test]
fn a_packed_file_is_no_longer_resident_and_stays_readable() {
    let (file, named) = (file(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&named, contents()).unwrap();
    // SAFETY: nobody else has the files.
    let maps =
        unsafe { [Mmap::map(&file), MmapOptions::new().map_copy_read_only(named.as_file())] };
    for map in maps.map(Result::unwrap) {
        // First untouched, then read.
        for _ in 0..2 {
            pack_all(&map);
            assert!(resident(&map) <= edges(), "{} bytes", resident(&map));
            assert!(map[..] == contents() && resident(&map) >= map.len());
        }
    }
}

#[test]
fn so_are_the_tensors_of_a_tensor_scheme() {
    // SAFETY: nobody else has the file.
    let map = unsafe { Mmap::map(&file()) }.unwrap();
    // SAFETY: any byte is an `i8`.
    let codes = unsafe { map.align_to().1 };
    Tensors::pack(Int8 { codes, scales: &[1.0] }, [map.len() / 64, 64]).unwrap();
    assert!(resident(&map) <= page(), "{} bytes", resident(&map));
}

#[test]
fn changes_to_a_mapping_survive() {
    let (private, shared) = (file(), file());
    // SAFETY: nobody else has the files.
    let maps = unsafe { [MmapOptions::new().map_copy(&private), MmapMut::map_mut(&shared)] };
    for mut map in maps.map(Result::unwrap) {
        let mut expected = contents();
        for at in (5..map.len()).step_by(5 * page()) {
            (map[at], expected[at]) = (0, 0);
        }
        pack_all(&map);
        assert!(resident(&map) <= map.len() / 5 + edges(), "{} bytes", resident(&map));
        assert!(map[..] == expected);
    }
}

#[test]
fn anonymous_memory_survives() {
    let (heap, mut map) = (contents(), MmapMut::map_anon(TENSORS * BYTES).unwrap());
    map.copy_from_slice(&heap);
    pack_all(&heap);
    pack_all(&map);
    assert!(heap == contents() && map[..] == contents());
}
