//! Taking the pages of a mapped file out of the resident set once they are packed.
//!
//! They stay in the page cache while the system has room, and a later read maps them again. The
//! advice that does this would empty anonymous memory, and undo changes to a private mapping. So
//! it is given only for pages that the kernel says are a file's own, and that are wholly borrowed.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::iter::repeat_n;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::sys::huge_pages::page_size;
use crate::sys::memory;

/// Less is not worth asking the kernel about.
const LEAST_BYTES: usize = 32 << 10;
/// In an entry of `/proc/self/pagemap`: the page is present, and is not a private copy.
const PRESENT_FILE_PAGE: u64 = 1 << 63 | 1 << 61;

/// Bytes of a mapped file that are being packed. Dropping it releases them. No reader sees a byte
/// change, and whatever goes wrong only leaves pages resident.
pub(crate) struct Mapped<'a> {
    bytes: &'a [u8],
    /// The addresses of each mapping that they lie in, and whether it is shared.
    mappings: Vec<(Range<usize>, bool)>,
}

impl<'a> Mapped<'a> {
    /// `None` unless the bytes are those of a file.
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let mappings = (bytes.len() >= LEAST_BYTES).then(|| file_mappings(addresses(bytes)))??;
        let mapped = Self { bytes, mappings };
        // This also sets them apart from their neighbours, which a fault would map again by the
        // hundred.
        mapped.hint(libc::MADV_SEQUENTIAL);
        Some(mapped)
    }

    /// Releases the whole pages in a part of its bytes.
    pub fn release(&self, part: Range<usize>) {
        let (Range { start, end }, page) = (addresses(&self.bytes[part]), page_size());
        for (mapping, is_shared) in &self.mappings {
            let pages =
                mapping.start.max(start.next_multiple_of(page))..mapping.end.min(end / page * page);
            // SAFETY: a shared mapping holds only the file's own pages, and nobody writes to the
            // borrowed ones that a private mapping was just seen to share with its file.
            let release = |pages| unsafe { advise(pages, libc::MADV_DONTNEED) };
            if *is_shared {
                release(pages);
            } else {
                unchanged_runs(pages).unwrap_or_default().into_iter().for_each(release);
            }
        }
    }

    fn hint(&self, reading: libc::c_int) {
        let (Range { start, end }, page) = (addresses(self.bytes), page_size());
        // SAFETY: how pages will be read changes nothing in them.
        unsafe { advise(start / page * page..end, reading) };
    }
}

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        self.release(0..self.bytes.len());
        self.hint(libc::MADV_NORMAL);
    }
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    let start = bytes.as_ptr().expose_provenance();
    start..start + bytes.len()
}

/// The kernel may refuse, as it does for locked pages.
///
/// # Safety
/// `advice` changes no byte of `pages`.
unsafe fn advise(pages: Range<usize>, advice: libc::c_int) {
    // SAFETY: the caller's promise.
    unsafe {
        libc::madvise(std::ptr::with_exposed_provenance_mut(pages.start), pages.len(), advice)
    };
}

/// The mappings that hold the addresses `wanted`, if all of them map files.
fn file_mappings(wanted: Range<usize>) -> Option<Vec<(Range<usize>, bool)>> {
    let mut found = Vec::new();
    for line in BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        // start-end permissions offset device inode path
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let mapping = start?..end?;
        if mapping.end <= wanted.start {
            continue;
        }
        let (is_shared, is_last) = (fields.next()?.ends_with('s'), mapping.end >= wanted.end);
        is_regular_file(fields.nth(3)?.trim_start()).then(|| found.push((mapping, is_shared)))?;
        if is_last {
            return Some(found);
        }
    }
    None
}

/// A device may be unable to map its pages again.
fn is_regular_file(path: &str) -> bool {
    let is_unlinked = path.ends_with(" (deleted)") && !path.starts_with("/dev/");
    path.starts_with('/') && (is_unlinked || Path::new(path).is_file())
}

/// The runs among `pages` that are resident, and have not been written to.
fn unchanged_runs(pages: Range<usize>) -> io::Result<Vec<Range<usize>>> {
    let page = page_size();
    let entries = repeat_n([0; 8], pages.len() / page);
    let mut entries = memory::collect(entries, "a map of pages").map_err(io::Error::other)?;
    File::open("/proc/self/pagemap")?
        .read_exact_at(entries.as_flattened_mut(), (pages.start / page * 8) as u64)?;
    let is_unchanged =
        |entry: &[u8; 8]| u64::from_ne_bytes(*entry) & PRESENT_FILE_PAGE == PRESENT_FILE_PAGE;
    let (mut runs, mut start) = (Vec::new(), pages.start);
    for run in entries.chunk_by(|a, b| is_unchanged(a) == is_unchanged(b)) {
        let end = start + run.len() * page;
        runs.extend(is_unchanged(&run[0]).then_some(start..end));
        start = end;
    }
    Ok(runs)
}
