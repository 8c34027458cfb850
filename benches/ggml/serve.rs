//! A side's half of the protocol in `side.rs`, for the sides that are written in Rust.

use std::error::Error;
use std::time::Instant;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The outputs that are sent back to be checked.
const CHECKED: usize = 1024;

pub struct Job {
    pub format: String,
    /// Blocks, to be repeated until they fill a matrix.
    pub blocks: Vec<u8>,
    pub x: Vec<f32>,
    pub copies: usize,
    /// N and K.
    pub shapes: Vec<[usize; 2]>,
}

pub trait Library {
    /// Makes ready for products of `m` rows, outside the time.
    fn configure(&mut self, m: usize, threads: usize) -> Result<()>;

    /// Multiplies by the next copy of that shape's weights.
    fn multiply(&mut self, shape: usize) -> Result<()>;

    /// The outputs of the last product.
    fn outputs(&self) -> Result<Vec<f32>>;
}

impl Job {
    /// None without arguments, which is how Cargo runs a benchmark.
    pub fn from_arguments() -> Result<Option<Self>> {
        let arguments = Vec::from_iter(std::env::args().skip(1));
        let [format, blocks, x, copies, shapes @ ..] = &arguments[..] else { return Ok(None) };
        let shape = |text: &String| -> Result<[usize; 2]> {
            let (n, k) = text.split_once('x').ok_or("a shape is NxK")?;
            Ok([n.parse()?, k.parse()?])
        };
        Ok(Some(Self {
            format: format.clone(),
            blocks: std::fs::read(blocks)?,
            x: std::fs::read(x)?.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect(),
            copies: copies.parse()?,
            shapes: shapes.iter().map(shape).collect::<Result<_>>()?,
        }))
    }

    pub fn weights(&self, bytes: usize) -> Vec<u8> {
        let mut weights = self.blocks.repeat(bytes.div_ceil(self.blocks.len()));
        weights.truncate(bytes);
        weights
    }

    pub fn serve(&self, greeting: &str, library: &mut impl Library) -> Result<()> {
        println!("{greeting}");
        for line in std::io::stdin().lines() {
            let request = Vec::from_iter(line?.split(' ').flat_map(str::parse));
            let [m, threads, layers] = request[..] else {
                return Err("a request is M THREADS LAYERS".into());
            };
            library.configure(m, threads)?;
            library.multiply(self.shapes.len() - 1)?;
            let mut answer = Vec::new();
            if layers == 0 {
                answer.extend(library.outputs()?.into_iter().take(CHECKED));
            } else {
                for shape in 0..self.shapes.len() {
                    let start = Instant::now();
                    (0..layers).try_for_each(|_| library.multiply(shape))?;
                    answer.push(start.elapsed().as_secs_f32() * 1e6 / layers as f32);
                }
            }
            println!("{}", Vec::from_iter(answer.iter().map(f32::to_string)).join(" "));
        }
        Ok(())
    }
}
