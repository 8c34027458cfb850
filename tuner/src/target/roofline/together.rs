//! Times work on several threads, without the time that it takes to start them.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

/// The seconds from the first start to the last end. `work` gets its thread's number.
pub fn seconds(threads: usize, work: impl Fn(usize) + Sync) -> f64 {
    let barrier = Barrier::new(threads);
    let interval = |index| {
        barrier.wait();
        let start = Instant::now();
        work(index);
        (start, Instant::now())
    };
    thread::scope(|scope| {
        let others = Vec::from_iter((1..threads).map(|index| scope.spawn(move || interval(index))));
        let own = interval(0);
        let intervals =
            others.into_iter().map(|other| other.join().expect("the work does not panic"));
        let (start, end) = intervals.fold(own, |a, b| (a.0.min(b.0), a.1.max(b.1)));
        (end - start).as_secs_f64()
    })
}
