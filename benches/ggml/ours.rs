//! Our side of the comparison, as a user's program: it has the arguments, the method and the
//! rounds of `ggml_bench.c`, and names its variant before the first round.

use std::error::Error;
use std::time::{Duration, Instant};

use nibblesmith::{Context, Kernel, Packed, Scheme, formats};

const ROUND: Duration = Duration::from_millis(250);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let sizes: Vec<usize> = arguments.iter().filter_map(|size| size.parse().ok()).collect();
    // Cargo runs this as a benchmark of its own too, without sizes.
    let [m, n, k, threads, mib] = sizes[..] else { return Ok(()) };
    macro_rules! copies {
        ($($name:literal => $scheme:ident),*) => {
            match arguments[0].as_str() {
                $($name => {
                    #[derive(Kernel)]
                    #[kernel(weights = formats::$scheme, activations = i8)]
                    struct Linear;
                    copies::<formats::$scheme, Linear>([n, k], mib)?
                })*
                other => return Err(format!("no format is named {other}").into()),
            }
        };
    }
    let copies =
        copies!("q4_0" => Q4_0, "q8_0" => Q8_0, "q4_k" => Q4K, "q6_k" => Q6K, "iq4_nl" => Iq4Nl);
    let x: Vec<f32> = (0..m * k).map(|_| fastrand::f32() - 0.5).collect();
    let (mut y, mut context) = (vec![0.0; m * n], Context::with_threads(threads)?);
    let variant = context.variant(&copies[0], m);
    if !variant.is_tuned() {
        return Err("this build has not seen the lock file".into());
    }
    let mut pass = || -> nibblesmith::Result<f64> {
        let start = Instant::now();
        copies.iter().try_for_each(|w| context.matmul(w, &x, &mut y))?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / copies.len() as f64)
    };
    pass()?;
    println!("{variant}");
    for _ in std::io::stdin().lines() {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < ROUND {
            times.push(pass()?);
        }
        times.sort_by(f64::total_cmp);
        println!("{:.1}", (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0);
    }
    Ok(())
}

fn copies<S: Scheme, K: Kernel>(
    [n, k]: [usize; 2],
    mib: usize,
) -> nibblesmith::Result<Vec<Packed>> {
    // Every `f16`, wherever it lies, is finite and normal.
    let byte =
        |at: usize| if at % 2 == 1 { fastrand::u8(..) & 0x8f | 0x20 } else { fastrand::u8(..) };
    let bytes: Vec<u8> = (0..n * k / S::BLOCK * S::BLOCK_BYTES).map(byte).collect();
    Ok(vec![K::pack_as(S::NAME, &bytes, [n, k])?; 1 + (mib << 20) / bytes.len()])
}
