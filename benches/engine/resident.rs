//! The resident set while a mapped file is packed.

use std::fmt::Write as _;
use std::io::Write as _;
use std::time::Instant;

use memmap2::MmapOptions;
use nibblesmith::formats::Q4K;
use nibblesmith::{Kernel, Packed};

use crate::{Linear, Result, blocks, mib};

const K: usize = 4096;
const ROWS: usize = 1 << 18;

pub fn section() -> Result<String> {
    let (bytes, mut file) = (blocks::<Q4K>(ROWS * K), tempfile::tempfile()?);
    file.write_all(&bytes)?;
    let mut text = format!(
        "## Packing a mapped file\n\nGrowth of the resident set, in MiB, from a file of {:.0} MiB of Q4_K that is in the page cache.\n\
         Each row is one run.\n\n\
         | mapping | tensors | packed weights | file pages afterwards | peak of all | seconds |\n|---|--:|--:|--:|--:|--:|\n",
        mib(bytes.len())
    );
    for (is_shared, tensors) in [(true, 1), (true, 64), (true, 2048), (false, 64)] {
        let options = MmapOptions::new();
        // SAFETY: nobody else has the file.
        let map = unsafe {
            if is_shared { options.map(&file) } else { options.map_copy_read_only(&file) }
        }?;
        // Memory that an earlier row has freed would hide some of the growth.
        #[cfg(target_env = "gnu")]
        // SAFETY: it has no conditions.
        unsafe {
            libc::malloc_trim(0)
        };
        // Starts the peak anew.
        std::fs::write("/proc/self/clear_refs", "5")?;
        let file_pages = || Result::Ok(status("RssFile")? + status("RssShmem")?);
        let (all_before, file_before, start) = (status("VmRSS")?, file_pages()?, Instant::now());
        let pack = |bytes| Linear::pack_as("q4_k", bytes, [ROWS / tensors, K]);
        let packed =
            map.chunks(map.len() / tensors).map(pack).collect::<nibblesmith::Result<Vec<_>>>()?;
        let seconds = start.elapsed().as_secs_f64();
        writeln!(
            text,
            "| {} | {tensors} | {:.0} | {:.0} | {:.0} | {seconds:.2} |",
            if is_shared { "shared" } else { "private" },
            mib(packed.iter().map(Packed::size_in_bytes).sum()),
            mib(file_pages()?.saturating_sub(file_before)),
            mib(status("VmHWM")?.saturating_sub(all_before)),
        )?;
    }
    Ok(text)
}

/// A size that the kernel reports for this process, in bytes.
fn status(name: &str) -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find(|line| line.starts_with(name));
    let kib = line.and_then(|line| line.split_whitespace().nth(1)).ok_or(format!("no {name}"))?;
    Ok(kib.parse::<usize>()? << 10)
}
