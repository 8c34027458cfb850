//! Running on rayon. Alone in its file, since the choice holds for the whole process.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nibblesmith::{Context, Kernel, Scheme, formats::Q8_0, use_pool};
use rayon::prelude::*;

#[derive(Kernel)]
#[kernel(weights = Q8_0, activations = i8)]
struct Linear;

/// Enough that four rows are worth two of the pool's threads.
const N: usize = if cfg!(debug_assertions) { 256 } else { 16384 };
const K: usize = 512;

/// How the hook answers the next requests: 0 properly, 1 with no copy, 2 with too many.
static MANNER: AtomicUsize = AtomicUsize::new(0);
static REQUESTS: AtomicUsize = AtomicUsize::new(0);

fn on_the_pool<T>(work: impl FnOnce() -> T) -> T {
    let before = REQUESTS.load(Relaxed);
    let result = work();
    assert!(REQUESTS.load(Relaxed) > before, "the pool was not asked");
    result
}

#[test]
fn everything_runs_on_the_users_pool_also_from_inside_its_tasks() {
    assert!(use_pool(0, |_, _| ()).is_err_and(|error| error.to_string().contains("not 0")));
    use_pool(3, |copies, job| {
        REQUESTS.fetch_add(1, Relaxed);
        (0..[copies, 0, 9][MANNER.load(Relaxed)]).into_par_iter().for_each(|_| job());
    })
    .unwrap();
    assert!(use_pool(3, |_, _| ()).is_err_and(|error| error.to_string().contains("already")));

    let mut rng = fastrand::Rng::with_seed(0);
    let mut floats = |len| Vec::from_iter((0..len).map(|_| rng.f32() - 0.5));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    on_the_pool(|| Linear::pack(&vec![0; 16384 * 34], [16384, 32]).unwrap());
    let w = Linear::pack(&Q8_0::quantize(&floats(N * K), [N, K]).unwrap(), [N, K]).unwrap();

    let (x, mut expected) = (floats(48 * K), vec![0.0; 48 * N]);
    Context::with_threads(1).unwrap().matmul(&w, &x, &mut expected).unwrap();
    for manner in 0..3 {
        MANNER.store(manner, Relaxed);
        let mut y = vec![f32::NAN; 48 * N];
        let calls = x.par_chunks(4 * K).zip(y.par_chunks_mut(4 * N)).with_max_len(1);
        on_the_pool(|| pool.install(|| calls.try_for_each(|(x, y)| w.matmul(x, y)).unwrap()));
        assert!(y == expected, "manner {manner}");
    }

    #[cfg(target_os = "linux")]
    for task in std::fs::read_dir("/proc/self/task").unwrap() {
        let name = std::fs::read_to_string(task.unwrap().path().join("comm")).unwrap();
        assert!(!name.starts_with("nibblesmith"), "{name} was started");
    }
}
