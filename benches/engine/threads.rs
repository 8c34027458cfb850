//! What the threads cost, and what they gain.

use std::fmt::Write;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nibblesmith::formats::{Q4K, Q5_0};
use nibblesmith::{Context, Packed};

use crate::{ROUNDS, Result, floats, matrix, middle, race};

/// Far longer than workers spin.
const PAUSE: Duration = Duration::from_millis(5);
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
    text += "\nWeights stay in the caches here. After a pause of 5 ms the worker has to be woken.\n\n\
             | product | calls come | one thread, µs | two threads, µs | speed-up |\n|---|---|--:|--:|--:|\n";
    let products = [
        ("Q5_0", matrix::<Q5_0>(192, 576)?, &[1][..]),
        ("Q5_0", matrix::<Q5_0>(576, 576)?, &[1, 64, 512]),
        ("Q4_K", matrix::<Q4K>(4096, 4096)?, &[512]),
    ];
    for (format, w, rows) in &products {
        for &m in *rows {
            let ([n, k], mut ways) =
                (w.shape(), vec![("in a row", in_a_row(&mut contexts, w, m)?)]);
            if m > 1 {
                ways.push(("after a pause", after_pauses(&mut contexts, w, m)?));
            }
            for (way, times) in ways {
                let [one, two] = times.map(|seconds| seconds * 1e6);
                writeln!(
                    text,
                    "| {format} {m} x {n} x {k} | {way} | {one:.1} | {two:.1} | {:.2} |",
                    one / two
                )?;
            }
        }
    }
    Ok(text)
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

fn in_a_row(contexts: &mut [Context; 2], w: &Packed, m: usize) -> Result<[f64; 2]> {
    let [n, k] = w.shape();
    let (x, calls) = (&floats(m * k), (1_usize << 28).div_ceil(m * n * k));
    let [mut one, mut two] = contexts.each_mut().map(|context| {
        let mut y = vec![0.0; m * n];
        move || (0..calls).try_for_each(|_| context.matmul(w, x, &mut y))
    });
    Ok(race([&mut one, &mut two])?.map(|seconds| seconds / calls as f64))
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
