//! Our side of the comparison, as a user's program: it has the arguments, the method and the
//! rounds of `ggml_bench.c`.

#[path = "../../tests/common/formats.rs"]
mod formats;

use std::error::Error;
use std::time::{Duration, Instant};

use nibblesmith::formats::MatMulNBits;
use nibblesmith::{Context, Kernel, Packed};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUND: Duration = Duration::from_millis(50);
const DISTINCT_ROWS: usize = 64;

#[derive(Kernel)]
#[kernel(weights = [ggml], activations = i8)]
struct Ggml;

#[derive(Kernel)]
#[kernel(weights = MatMulNBits, activations = i8)]
#[only(width = 4)]
struct GroupedI8;

#[derive(Kernel)]
#[kernel(weights = MatMulNBits, activations = f32)]
#[only(width = 4)]
struct GroupedF32;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // Cargo runs this as a benchmark of its own too, without sizes.
    let [n, k, mib] = numbers(&arguments.join(" "))[..] else { return Ok(()) };
    let weights = pack(&arguments[0], [n, k])?;
    let copies = vec![weights.clone(); 1 + (mib << 20) / weights.size_in_bytes()];
    let mut copies = copies.iter().cycle();
    let (mut context, mut x, mut y) = (Context::with_threads(1)?, Vec::new(), Vec::new());
    println!("{}", if context.variant(&weights, 1).is_tuned() { "tuned" } else { "default" });
    for line in std::io::stdin().lines() {
        let [m, threads] = numbers(&line?)[..] else { return Err("expected M THREADS".into()) };
        if context.threads() != threads {
            context = Context::with_threads(threads)?;
        }
        x.resize_with(m * k, gaussian);
        y.resize(m * n, 1.0_f32);
        let (round, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || round.elapsed() < ROUND {
            let (w, start) = (copies.next().ok_or("no weights")?, Instant::now());
            context.matmul(w, &x, &mut y)?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
        times.sort_by(f64::total_cmp);
        println!("{:.1}", (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0);
    }
    Ok(())
}

fn numbers(text: &str) -> Vec<usize> {
    text.split(' ').filter_map(|word| word.parse().ok()).collect()
}

fn gaussian() -> f32 {
    (-2.0 * (1.0 - fastrand::f32()).ln()).sqrt() * (std::f32::consts::TAU * fastrand::f32()).cos()
}

/// `name` is one of ggml's formats, or `nbits_GROUP_ACTIVATIONS`.
fn pack(name: &str, [n, k]: [usize; 2]) -> Result<Packed> {
    if let ["nbits", group, activations] = name.split('_').collect::<Vec<_>>()[..] {
        let group = group.parse()?;
        let b: Vec<u8> = (0..n * k / 2).map(|_| fastrand::u8(..)).collect();
        let scales: Vec<f32> = (0..n * k / group).map(|_| 0.01 + 0.01 * fastrand::f32()).collect();
        let scales = scales[..].into();
        let weights = MatMulNBits { width: 4, group, b: &b, scales, zero_points: None };
        return Ok(match activations {
            "i8" => GroupedI8::pack(weights, [n, k])?,
            _ => GroupedF32::pack(weights, [n, k])?,
        });
    }
    let format = formats::FORMATS.iter().find(|format| format.name == name);
    let quantize = format.ok_or_else(|| format!("no format is named {name}"))?.quantize;
    let values: Vec<f32> = (0..DISTINCT_ROWS * k).map(|_| gaussian()).collect();
    let bytes = quantize(&values, [DISTINCT_ROWS, k])?.repeat(n / DISTINCT_ROWS);
    Ok(Ggml::pack_as(name, &bytes, [n, k])?)
}
