//! A clock that stands still while the tuner is stopped, as by Ctrl-Z, or the machine sleeps.
//!
//! No system has such a clock. So a thread looks at the time often, and a long gap between two
//! looks is a pause. The clock also holds the deadline, which every long wait observes.

use std::fmt::{self, Display};
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

/// How often the thread looks, and the longest that a timeout may wait before it looks itself.
pub const TICK: Duration = Duration::from_millis(100);
/// Even a busy machine wakes a sleeping thread sooner than this.
const PAUSE: Duration = Duration::from_millis(600);

static CLOCK: LazyLock<Mutex<(Instant, Reading)>> = LazyLock::new(|| {
    thread::spawn(|| {
        loop {
            thread::sleep(TICK);
            read();
        }
    });
    Mutex::new((Instant::now(), Reading::default()))
});

static DEADLINE: Mutex<Duration> = Mutex::new(Duration::MAX);

/// A step was given up at the deadline. It is nobody's fault.
#[derive(Debug)]
pub struct OutOfTime;

#[derive(Clone, Copy, Default)]
struct Reading {
    awake: Duration,
    pauses: u64,
}

/// The time for which the tuner has been awake, since this was first asked.
pub fn now() -> Duration {
    read().awake
}

/// How often the tuner has been paused.
pub fn pauses() -> u64 {
    read().pauses
}

/// Runs `work`, whose steps fail with [`OutOfTime`] once [`now`] has reached `deadline`.
pub fn until<T>(deadline: Duration, work: impl FnOnce() -> T) -> T {
    let swap = |new| std::mem::replace(&mut *DEADLINE.lock().expect("nothing panics with it"), new);
    let outer = swap(deadline);
    let value = work();
    swap(outer);
    value
}

pub fn time_left() -> Result<Duration, OutOfTime> {
    DEADLINE.lock().expect("nothing panics with it").checked_sub(now()).ok_or(OutOfTime)
}

impl Display for OutOfTime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the budget is spent")
    }
}

impl std::error::Error for OutOfTime {}

fn read() -> Reading {
    let (last_look, reading) = &mut *CLOCK.lock().expect("nothing panics with it");
    let look = Instant::now();
    match look - std::mem::replace(last_look, look) {
        gap if gap < PAUSE => reading.awake += gap,
        _ => reading.pauses += 1,
    }
    *reading
}
