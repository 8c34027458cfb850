//! What the threads cost, and what they gain.

use std::fmt::Write;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nibblesmith::formats::{Q4K, Q5_0, Q8_0};
use nibblesmith::{Context, Kernel, Packed, Scheme};

use crate::{Linear, ROUNDS, Result, blocks, floats, matrix, middle, race};

/// Far longer than workers spin.
const PAUSE: Duration = Duration::from_millis(2);
/// How long calls come in a row.
const STRETCH: Duration = Duration::from_millis(1);
/// Calls in a round of something that is too short to time once.
const CALLS: usize = 1000;

pub fn section() -> Result<String> {
    let mut contexts = [Context::with_threads(1)?, Context::with_threads(2)?];
    let (tiny, x, mut y) = (matrix::<Q5_0>(16, 32)?, floats(32), [0.0; 16]);
    let [hand_off, smallest] = race([
        &mut || {
            (0..CALLS).for_each(|_| meet(&contexts[1]));
            Ok(())
        },
        &mut || (0..CALLS).try_for_each(|_| tiny.matmul(&x, &mut y)),
    ])?
    .map(|seconds| seconds * 1e6 / CALLS as f64);
    let mut text = format!(
        "## Threads\n\n| cost | µs |\n|---|--:|\n\
         | handing two tasks to two threads, until both have run and returned | {hand_off:.2} |\n\
         | the smallest call, 1 x 16 x 32 | {smallest:.2} |\n"
    );
    if let Some(idle) = idle_microseconds(&contexts[1]) {
        writeln!(
            text,
            "| processor time of all workers in a pause of 200 ms after a call | {idle} |"
        )?;
    }
    text += "\nThe speed of two threads over that of one, with one thread's microseconds in brackets. Calls\n\
             come in a row on one matrix, or go round copies of it that fill 12 MiB, as a small model's\n\
             do, or 256 MiB. A pause is 2 ms, after which a worker has to be woken.\n\n\
             | product | one matrix | 12 MiB | 256 MiB | after a pause |\n|---|--:|--:|--:|--:|\n";
    row::<Q5_0>(&mut text, &mut contexts, [192, 576], &[1, 4, 16])?;
    row::<Q5_0>(&mut text, &mut contexts, [576, 576], &[1, 2, 4, 16, 64, 512])?;
    row::<Q8_0>(&mut text, &mut contexts, [576, 576], &[1])?;
    row::<Q5_0>(&mut text, &mut contexts, [1536, 576], &[1, 16, 64])?;
    row::<Q4K>(&mut text, &mut contexts, [576, 1536], &[1, 16, 64])?;
    row::<Q4K>(&mut text, &mut contexts, [2048, 2048], &[1, 16])?;
    row::<Q4K>(&mut text, &mut contexts, [4096, 4096], &[1, 64])?;
    Ok(text)
}

/// Adds a row to the table for each of `heights`.
fn row<S: Scheme>(
    text: &mut String,
    contexts: &mut [Context; 2],
    [n, k]: [usize; 2],
    heights: &[usize],
) -> Result<()> {
    let w = matrix::<S>(n, k)?;
    let counts = [0, 12 << 20, 256 << 20].map(|bytes| (bytes / w.size_in_bytes()).max(1));
    let blocks = blocks::<S>(n * k);
    let copies = (0..counts[2]).map(|_| Linear::pack_as(S::NAME, &blocks, [n, k]));
    let copies = copies.collect::<nibblesmith::Result<Vec<_>>>()?;
    for &m in heights {
        write!(text, "| {} {m} x {n} x {k} |", S::NAME)?;
        let ways = counts.map(|count| in_a_row(contexts, &copies[..count], m));
        for times in ways.into_iter().chain([after_pauses(contexts, &w, m)]) {
            let [one, two] = times?;
            write!(text, " {:.2} ({:.1}) |", one / two, one * 1e6)?;
        }
        writeln!(text)?;
    }
    Ok(())
}

/// Neither task ends before both have begun, so the worker must take one.
fn meet(context: &Context) {
    let begun = AtomicUsize::new(0);
    context.for_each(0..2, |_| {
        begun.fetch_add(1, Relaxed);
        let mut spins = 0;
        while begun.load(Relaxed) < 2 {
            // There may be only one processor.
            spins += 1;
            if spins > 10_000 { std::thread::yield_now() } else { std::hint::spin_loop() }
        }
    });
}

/// `None` where the system does not say.
fn idle_microseconds(context: &Context) -> Option<u64> {
    let workers_nanoseconds = || {
        let mut total = 0;
        for task in std::fs::read_dir("/proc/self/task").ok()?.flatten() {
            let read = |name| std::fs::read_to_string(task.path().join(name)).ok();
            if read("comm")?.starts_with("nibblesmith-") {
                total += read("schedstat")?.split(' ').next()?.parse::<u64>().ok()?;
            }
        }
        Some(total)
    };
    // The time of a running thread is not up to date.
    std::thread::sleep(PAUSE);
    let before = workers_nanoseconds()?;
    meet(context);
    std::thread::sleep(Duration::from_millis(200));
    Some((workers_nanoseconds()? - before) / 1000)
}

/// Each context calls for a while before it is timed, as it would in a model.
fn in_a_row(contexts: &mut [Context; 2], copies: &[Packed], m: usize) -> Result<[f64; 2]> {
    let [n, k] = copies[0].shape();
    let (x, mut y, mut times) = (floats(m * k), vec![0.0; m * n], [Vec::new(), Vec::new()]);
    let mut copies = copies.iter().cycle();
    for _ in 0..ROUNDS / 4 {
        for (context, times) in contexts.iter_mut().zip(&mut times) {
            for is_timed in [false, true] {
                let (start, mut calls) = (Instant::now(), 0);
                while start.elapsed() < STRETCH {
                    context.matmul(copies.next().expect("there are copies"), &x, &mut y)?;
                    calls += 1;
                }
                times.extend(is_timed.then(|| start.elapsed().as_secs_f64() / f64::from(calls)));
            }
        }
    }
    Ok(times.map(middle))
}

fn after_pauses(contexts: &mut [Context; 2], w: &Packed, m: usize) -> Result<[f64; 2]> {
    let [n, k] = w.shape();
    let (x, mut y, mut times) = (floats(m * k), vec![0.0; m * n], [Vec::new(), Vec::new()]);
    for _ in 0..ROUNDS / 2 {
        for (context, times) in contexts.iter_mut().zip(&mut times) {
            std::thread::sleep(PAUSE);
            let start = Instant::now();
            context.matmul(w, &x, &mut y)?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    Ok(times.map(middle))
}
