//! Tiles that our side's build lacks, compiled with `rustc` and run under the usual driver.

use std::collections::VecDeque;
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{fs, thread};

use libloading::Library;
use nibblesmith::Context;
use nibblesmith::internal::{Panels, Routines, run};
use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::{Isa, Tile, Variant};
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::stable_hash;

use super::layer::Shape;
use super::subject::{Subject, Weights};
use super::{Result, SCRATCH, output};

const FLAGS: &str = "--edition 2024 --crate-type cdylib --crate-name tiles -C opt-level=3 \
                     -C panic=abort -C strip=symbols --cap-lints allow";

/// Copies of matrices, packed for one signature.
pub struct Matrices<'a> {
    signature: Signature,
    /// For each shape, the copies in the order of their turns.
    weights: Vec<(Shape, VecDeque<Panels>)>,
    x: &'a [f32],
    pub y: Vec<f32>,
}

/// A variant and its code.
#[derive(Clone)]
pub struct Kernel {
    signature: Signature,
    pub variant: Variant,
    pub routines: Routines,
}

pub fn space(signature: &Signature, isa: Isa) -> Space {
    Space::new(signature, isa, &Tiling::default())
}

/// Compiles `source` unless that was done before, and keeps it loaded.
pub fn library(source: &str) -> Result<&'static Library> {
    let (folder, compiler) =
        (Path::new(SCRATCH).join("ggml-tiles"), output(Command::new("rustc").arg("-V"))?);
    let stem = folder.join(format!("{:016x}", stable_hash(&format!("{compiler}{FLAGS}{source}"))));
    let library = stem.with_extension(std::env::consts::DLL_EXTENSION);
    if !library.is_file() {
        // Built aside and renamed, so that an interrupted run leaves no half of a library.
        fs::create_dir_all(&stem)?;
        let (input, built) = (stem.join("tiles.rs"), stem.join("tiles"));
        fs::write(&input, source)?;
        output(Command::new("rustc").arg(input).arg("-o").arg(&built).args(FLAGS.split(' ')))?;
        fs::rename(built, &library)?;
        fs::remove_dir_all(stem)?;
    }
    // SAFETY: it was compiled from generated source, which has no initializers.
    Ok(Box::leak(Box::new(unsafe { Library::new(library) }?)))
}

/// Compiles lists of tiles on every core, so that measuring need not wait for them.
pub fn compile_ahead(lists: &[(Signature, Vec<Tile>)], threads: usize) -> Result<()> {
    let source =
        |(signature, tiles): &(_, Vec<_>)| nibblesmith_templates::library(signature, tiles);
    let mut sources = Vec::from_iter(lists.iter().map(source));
    sources.sort();
    sources.dedup();
    let share = |first| {
        let mut own = sources.iter().skip(first).step_by(threads);
        own.try_for_each(|source| library(source).map(drop).map_err(|error| error.to_string()))
    };
    Ok(thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first))));
        workers.into_iter().try_for_each(|worker| worker.join().expect("it does not panic"))
    })?)
}

impl Kernel {
    /// `variants` have only `tiles`, which are of a set that this processor has.
    pub fn load(signature: &Signature, tiles: &[Tile], variants: &[Variant]) -> Result<Vec<Self>> {
        let library = library(&nibblesmith_templates::library(signature, tiles))?;
        let kernel = |&variant: &Variant| {
            // SAFETY: generated libraries export a static `Routines` under each tile's name.
            let routines = unsafe { **library.get::<*const Routines>(&*variant.tile.to_string())? };
            Ok(Self { signature: signature.clone(), variant, routines })
        };
        variants.iter().map(kernel).collect()
    }

    pub fn default_for(signature: &Signature, isa: Isa, m: usize) -> Result<Self> {
        let variant = space(signature, isa).default_for(m);
        Ok(Self::load(signature, &[variant.tile], &[variant])?.remove(0))
    }
}

impl<'a> Matrices<'a> {
    pub fn new(
        (subject, weights, x): (&Subject, &Weights, &'a [f32]),
        kernel: &Kernel,
        shapes: &[Shape],
        copies: usize,
    ) -> Result<Self> {
        let format = subject.format.ok_or("it is no block scheme")?;
        let signature = kernel.signature.clone();
        let pack = |&shape: &Shape| -> Result<_> {
            let size = [shape.n, shape.k];
            let bytes = format.repeated(&weights.blocks, size);
            let blocks = format.reader.open(&bytes, size)?;
            let panels = Panels::pack(&signature, size, |row, block, lane, words| {
                blocks.read(row, block, lane, words)
            })?;
            Ok((shape, vec![panels; copies].into()))
        };
        let weights = shapes.iter().map(pack).collect::<Result<_>>()?;
        Ok(Self { signature, weights, x, y: Vec::new() })
    }

    /// For each shape, the mean microseconds of `layers` products.
    pub fn time(
        &mut self,
        context: &mut Context,
        kernel: &Kernel,
        m: usize,
        layers: usize,
    ) -> Result<Vec<f64>> {
        let mut times = Vec::new();
        self.make_room(m);
        for shape in 0..self.weights.len() {
            let start = Instant::now();
            (0..layers).try_for_each(|_| self.multiply(context, kernel, m, shape))?;
            times.push(start.elapsed().as_secs_f64() * 1e6 / layers as f64);
        }
        Ok(times)
    }

    /// Multiplies by the last shape, as the sides that are programs do before a round.
    pub fn warm_up(&mut self, context: &mut Context, kernel: &Kernel, m: usize) -> Result<()> {
        self.make_room(m);
        self.multiply(context, kernel, m, self.weights.len() - 1)
    }

    /// Not with zeros, whose pages would be mapped within the time.
    fn make_room(&mut self, m: usize) {
        let widest = self.weights.iter().map(|(shape, _)| shape.n).max().unwrap_or(0);
        self.y.resize(m * widest, 1.0);
    }

    fn multiply(
        &mut self,
        context: &mut Context,
        kernel: &Kernel,
        m: usize,
        shape: usize,
    ) -> Result<()> {
        assert!(kernel.signature == self.signature);
        let (Shape { n, k, .. }, copies) = &mut self.weights[shape];
        copies.rotate_left(1);
        let (x, y) = (&self.x[..m * *k], &mut self.y[..m * *n]);
        // SAFETY: the routines are for the signature of the weights, as was just checked, and for
        // the variant's tile, which this processor can run.
        Ok(unsafe { run(context, &copies[0], kernel.variant, &kernel.routines, x, y) }?)
    }
}
