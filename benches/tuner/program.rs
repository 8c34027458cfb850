//! A user's program. Its arguments are `MIB N K`. For each line `SCHEME M` of its input, it
//! times some calls and prints `VARIANT MICROSECONDS`.

use std::time::{Duration, Instant};

use nibblesmith::formats::{Q4_0, Q4K, Q8_0};
use nibblesmith::{Kernel, Result};

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q8_0, Q4K], activations = i8)]
struct Linear;

/// A name, and the bytes of 256 weights.
const SCHEMES: [(&str, usize); 3] = [("q4_0", 144), ("q8_0", 272), ("q4_k", 144)];
const SAMPLE: Duration = Duration::from_millis(20);

fn main() -> Result<()> {
    let numbers = Vec::from_iter(std::env::args().skip(1).map(|it| it.parse::<usize>().unwrap()));
    let [mib, n, k] = numbers[..] else { panic!("give MIB N K") };
    let mut models = Vec::new();
    for (scheme, bytes) in SCHEMES {
        let bytes = Vec::from_iter((0..n * k / 256 * bytes).map(|i| (i * 7 % 59) as u8));
        let layers =
            (0..=(mib << 20) / bytes.len()).map(|_| Linear::pack_as(scheme, &bytes, [n, k]));
        models.push((scheme, layers.collect::<Result<Vec<_>>>()?));
    }
    let mut turn = 0;
    for line in std::io::stdin().lines().map(|line| line.unwrap()) {
        let (scheme, m) = line.split_once(' ').unwrap();
        let m: usize = m.parse().unwrap();
        let (_, layers) = models.iter().find(|(name, _)| *name == scheme).unwrap();
        let x = Vec::from_iter((0..m * k).map(|i| (i % 13) as f32 - 6.0));
        let mut y = vec![0.0; m * n];
        let mut call = || {
            turn += 1;
            layers[turn % layers.len()].matmul(&x, &mut y)
        };
        call()?;
        let (start, mut calls) = (Instant::now(), 0.0);
        while start.elapsed() < SAMPLE {
            call()?;
            calls += 1.0;
        }
        println!("{} {}", layers[0].variant(m), start.elapsed().as_secs_f64() * 1e6 / calls);
    }
    Ok(())
}
