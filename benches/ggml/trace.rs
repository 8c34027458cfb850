//! The instructions that a function executes, found by single-stepping it on x86-64 Linux.

use std::arch::asm;
use std::collections::HashMap;
use std::ffi::c_int;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Result, SCRATCH, output};

const SIGTRAP: c_int = 5;
const SA_SIGINFO: c_int = 4;
/// The words of a `ucontext_t` that hold these registers.
const RSP: usize = 20;
const RIP: usize = 21;
const TRAP_FLAG: i32 = 0x100;
const LONGEST_INSTRUCTION: usize = 15;

static ENTRY: AtomicUsize = AtomicUsize::new(0);
/// The stack pointer on entry, while the function runs, and otherwise 0.
static FRAME: AtomicUsize = AtomicUsize::new(0);
/// How often each byte from the entry on began an instruction. The last counts all other addresses.
static COUNTS: [AtomicUsize; 1 << 18] = [const { AtomicUsize::new(0) }; _];

#[repr(C)]
struct Action {
    handler: extern "C" fn(c_int, *const u8, &[usize; RIP + 1]),
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

unsafe extern "C" {
    fn sigaction(signal: c_int, action: &Action, old: *mut Action) -> c_int;
}

extern "C" fn on_step(_: c_int, _: *const u8, context: &[usize; RIP + 1]) {
    let offset = context[RIP].wrapping_sub(ENTRY.load(Relaxed));
    if offset == 0 {
        FRAME.store(context[RSP], Relaxed);
    } else if context[RSP] > FRAME.load(Relaxed) {
        return FRAME.store(0, Relaxed);
    }
    COUNTS[offset.min(COUNTS.len() - 1)].fetch_add(1, Relaxed);
}

/// Each instruction of the function at `entry`, as `objdump` spells it, with the times that it ran
/// on this thread during `work`.
pub fn instructions(
    entry: usize,
    work: impl FnOnce() -> Result<()>,
) -> Result<Vec<(String, usize)>> {
    ENTRY.store(entry, Relaxed);
    let action = Action { handler: on_step, mask: [0; _], flags: SA_SIGINFO, restorer: 0 };
    // SAFETY: `Action` is the C library's struct, and the handler touches only atomics.
    if unsafe { sigaction(SIGTRAP, &action, std::ptr::null_mut()) } != 0 {
        return Err(std::io::Error::last_os_error().into());
    }
    // SAFETY: while this flag is set, each instruction raises the signal that is now handled.
    let toggle = || unsafe { asm!("pushfq", "xor qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
    toggle();
    let outcome = work();
    toggle();
    outcome?;

    let counts = Vec::from_iter(COUNTS.iter().map(|count| count.swap(0, Relaxed)));
    let last = counts.iter().rposition(|&count| count > 0).ok_or("the tile did not run")?;
    if last == counts.len() - 1 {
        return Err("the tile calls another function".into());
    }
    let (mut code, file) =
        (vec![0; last + LONGEST_INSTRUCTION], Path::new(SCRATCH).join("ggml-tile.bin"));
    File::open("/proc/self/mem")?.read_exact_at(&mut code, entry as u64)?;
    fs::write(&file, code)?;
    let flags = "-D -b binary -m i386:x86-64 -M intel --no-show-raw-insn".split(' ');
    let listing = output(Command::new("objdump").args(flags).arg(file))?;
    let texts = HashMap::<_, _>::from_iter(listing.lines().filter_map(|line| {
        let (offset, text) = line.trim().split_once(":\t")?;
        Some((usize::from_str_radix(offset, 16).ok()?, text))
    }));
    let executed = counts.into_iter().enumerate().filter(|(_, count)| *count > 0);
    let spell = |(offset, count)| {
        Ok((texts.get(&offset).ok_or("objdump lost an instruction")?.to_string(), count))
    };
    executed.map(spell).collect()
}
