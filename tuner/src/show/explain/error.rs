//! How far a model's weights move when they are quantized.

use anyhow::{Result, ensure};
use nibblesmith::model::Model;
use serde::Serialize;

use crate::base::console;
use crate::scheme::Scheme;
use crate::source::checkpoint::{Checkpoint, Layer, LeftOut, names};

#[derive(Clone, Copy, Default)]
struct Sums {
    weights: u64,
    squares: f64,
    squared_errors: f64,
    max_error: f64,
}

#[derive(Serialize)]
pub struct Error {
    weights: u64,
    rmse: f64,
    /// Over the root mean square of the weights.
    relative_rmse: f64,
    max_error: f64,
}

#[derive(Serialize)]
pub struct Errors {
    #[serde(flatten)]
    pub total: Error,
    tensors: Vec<Tensor>,
}

#[derive(Serialize)]
struct Tensor {
    name: String,
    #[serde(flatten)]
    error: Error,
    #[serde(skip)]
    sums: Sums,
}

impl Errors {
    /// Over every weight of the matmuls that can be read, and that the scheme fits.
    pub fn measure(checkpoint: &Checkpoint, scheme: &Scheme) -> Result<Self> {
        let mut layers = Vec::from_iter(checkpoint.layers());
        if let Some(LeftOut { name, reason, .. }) = checkpoint.left_out.first() {
            let count = checkpoint.left_out.len();
            let reason =
                format!("{count} tensors are left out, such as {name:?}, because {reason}");
            ensure!(!layers.is_empty(), "{}: {reason}", checkpoint.path.display());
            console::note(format_args!("note: {reason}"));
        }
        let block = scheme.granule();
        checkpoint.note_misfits(&layers, &scheme.origin.label(), block)?;
        layers.retain(|layer| layer.shape[1].is_multiple_of(block));
        if layers.iter().any(|layer| !layer.is_float()) {
            console::note("note: weights that are quantized already count as they decode");
        }
        let bar = console::progress("quantizing", layers.len() as u64);
        let (mut tensors, mut failures) = (Vec::new(), Vec::new());
        for layer in layers {
            let name = layer.name().into();
            match Sums::of(&checkpoint.model, layer, scheme) {
                Ok(sums) => tensors.push(Tensor { name, error: sums.error(), sums }),
                Err(error) => {
                    failures.push(error.context(format!("cannot quantize the tensor {name:?}")))
                }
            }
            bar.inc(1);
        }
        bar.finish_and_clear();
        if tensors.is_empty() && !failures.is_empty() {
            return Err(failures.swap_remove(0));
        }
        failures
            .iter()
            .for_each(|error| console::note(format_args!("note: {error:#}; it is left out")));
        let total = tensors.iter().map(|tensor| tensor.sums).fold(Sums::default(), Sums::plus);
        Ok(Self { total: total.error(), tensors })
    }

    /// A row for each kind of tensor, and one for all.
    pub fn print(&self) -> Result<()> {
        let names = Vec::from_iter(self.tensors.iter().map(|tensor| &*tensor.name));
        let mut rows = Vec::from_iter(names::kinds(&names).into_iter().map(|(kind, places)| {
            let sums = places.into_iter().map(|at| self.tensors[at].sums);
            sums.fold(Sums::default(), Sums::plus).error().row(kind)
        }));
        rows.push(self.total.row("all".into()));
        console::print_table(&["tensors", "weights", "RMSE", "% of RMS", "greatest error"], &rows)
    }
}

impl Sums {
    fn of(model: &Model, layer: &Layer, scheme: &Scheme) -> Result<Self> {
        let mut sums = Self::default();
        for index in 0..layer.held {
            let values = layer.values(model, index)?;
            for (&value, rounded) in
                values.iter().zip(scheme.quantize(&values, layer.shape)?.values()?)
            {
                let (value, error) = (f64::from(value), f64::from(rounded) - f64::from(value));
                sums = sums.plus(Self {
                    weights: 1,
                    squares: value * value,
                    squared_errors: error * error,
                    max_error: error.abs(),
                });
            }
        }
        Ok(sums)
    }

    fn plus(self, other: Self) -> Self {
        Self {
            weights: self.weights + other.weights,
            squares: self.squares + other.squares,
            squared_errors: self.squared_errors + other.squared_errors,
            max_error: self.max_error.max(other.max_error),
        }
    }

    fn error(self) -> Error {
        Error {
            weights: self.weights,
            rmse: (self.squared_errors / self.weights as f64).sqrt(),
            relative_rmse: (self.squared_errors / self.squares.max(f64::MIN_POSITIVE)).sqrt(),
            max_error: self.max_error,
        }
    }
}

impl Error {
    fn row(&self, name: String) -> Vec<String> {
        vec![
            name,
            self.weights.to_string(),
            format!("{:.3e}", self.rmse),
            format!("{:.2}", 100.0 * self.relative_rmse),
            format!("{:.3e}", self.max_error),
        ]
    }
}
